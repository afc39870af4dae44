"""ResNet's two blocks, with the peer's attribute names."""

import operator
from typing import Any

from torch import nn

from ...._pending import current_recorder
from ....engine import recorder as kinds
from ....engine.recorder import Interface
from .._rowwise import MinkowskiBatchNorm, MinkowskiReLU
from .._tensors import SparseTensor
from .._windows import MinkowskiConvolution

__all__ = ["BasicBlock", "Bottleneck"]


class _Residual(nn.Module):
    """`conv1`, `norm1`, `conv2`, `norm2` and so on, beside a shortcut."""

    expansion: int
    _KERNELS: tuple[int, ...]

    def __init__(
        self,
        inplanes: int,
        planes: int,
        stride: int = 1,
        dilation: int = 1,
        downsample: nn.Module | None = None,
        bn_momentum: float = 0.1,
        dimension: int | None = None,
    ) -> None:
        super().__init__()
        widths = [inplanes, *[planes] * (len(self._KERNELS) - 1), planes * self.expansion]
        for i, size in enumerate(self._KERNELS):
            step, spacing = (
                stride if i == self._KERNELS.index(3) else 1,
                dilation if size > 1 else 1,
            )
            conv = MinkowskiConvolution(
                widths[i], widths[i + 1], size, step, spacing, dimension=dimension
            )
            self.add_module(f"conv{i + 1}", conv)
            self.add_module(f"norm{i + 1}", MinkowskiBatchNorm(widths[i + 1], momentum=bn_momentum))
        self.relu = MinkowskiReLU(inplace=True)
        self.downsample = downsample

    def forward(self, x: SparseTensor) -> SparseTensor:
        layers: Any = self._modules
        relu, downsample = layers.get("relu") or self.relu, self.downsample
        body = [layers["conv1"], layers["norm1"], relu, layers["conv2"], layers["norm2"]]
        if len(self._KERNELS) == 3:
            body += [relu, layers["conv3"], layers["norm3"]]
        if recorder := current_recorder():  # calling the layers takes longer than a GPU needs
            branch = [] if downsample is None else [downsample]
            parts = {"shortcut": branch, "body": body, "relu": relu}
            return recorder.add_container(parts, kinds.RESIDUAL_PARTS, x, _INTERFACE)
        out, shortcut = x, x if downsample is None else downsample(x)
        for layer in body:
            out = layer(out)
        out += shortcut
        return relu(out)


_INTERFACE = Interface(
    {
        MinkowskiConvolution: kinds.MATRIX_CONV,
        MinkowskiBatchNorm: kinds.HOLDER,
        MinkowskiReLU: kinds.HOLDER,
        nn.Sequential: kinds.SEQUENCE,
    },
    split=lambda x: (x._F, x, None) if type(x) is SparseTensor else None,
    join=lambda feats, x: x._with(feats),
    apply=lambda layer, x, _: (layer(x), False),
    add=operator.iadd,
)


class BasicBlock(_Residual):
    expansion, _KERNELS = 1, (3, 3)


class Bottleneck(_Residual):
    expansion, _KERNELS = 4, (1, 3, 1)
