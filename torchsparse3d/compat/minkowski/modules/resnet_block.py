"""ResNet's two blocks, with the peer's attribute names."""

from typing import Any

from torch import nn

from ...._pending import current_recorder
from ....engine.recorder import HOLDER, NORM, RELU, Recorder
from .._rowwise import MinkowskiBatchNorm, MinkowskiReLU
from .._tensors import SparseTensor
from .._windows import MinkowskiConvolution

__all__ = ["BasicBlock", "Bottleneck"]

_PLAIN = (SparseTensor, MinkowskiConvolution, MinkowskiBatchNorm)
_KINDS = {MinkowskiBatchNorm: HOLDER, MinkowskiReLU: HOLDER, nn.BatchNorm1d: NORM, nn.ReLU: RELU}
_NAMES = [(f"conv{i}", f"norm{i}") for i in (1, 2, 3)]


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
        recorder, downsample, last = current_recorder(), self.downsample, len(self._KERNELS) - 1
        # The shortcut comes first, so that in a program the sum joins the last convolution.
        out, shortcut = x, x if downsample is None else downsample(x)
        for i, (conv, norm) in enumerate(_NAMES[: last + 1]):
            out = _conv_and_norm(layers[conv], layers[norm], out, recorder)
            if i == last:
                out += shortcut
            out = _rectified(layers.get("relu") or self.relu, out, recorder)
        return out


def _conv_and_norm(conv: Any, norm: Any, x: SparseTensor, recorder: Recorder | None) -> Any:
    """Records the two without calling them, which would take longer than a GPU needs for them."""
    if recorder and (type(x), type(conv), type(norm)) == _PLAIN and recorder.may_skip(conv):
        feats = conv._record_in_block(x._F, x._level(), recorder)
        if feats is not None:
            out = recorder.add_layer(norm, feats, None, _KINDS, True)
            return norm(x._with(feats)) if out is None else x._with(out)
    return norm(conv(x))


def _rectified(relu: Any, x: SparseTensor, recorder: Recorder | None) -> Any:
    if recorder and type(relu) is MinkowskiReLU:
        out = recorder.add_layer(relu, x._F, None, _KINDS, False)
        if out is not None:
            return x._with(out)
    return relu(x)


class BasicBlock(_Residual):
    expansion, _KERNELS = 1, (3, 3)


class Bottleneck(_Residual):
    expansion, _KERNELS = 4, (1, 3, 1)
