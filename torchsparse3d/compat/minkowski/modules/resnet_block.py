"""ResNet's two blocks, with the peer's attribute names."""

from torch import nn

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
        # The shortcut comes first, so that in a program the sum joins the last convolution.
        out, shortcut = x, x if self.downsample is None else self.downsample(x)
        for i in range(1, len(self._KERNELS) + 1):
            conv, norm = getattr(self, f"conv{i}"), getattr(self, f"norm{i}")
            out = norm(conv(out if i == 1 else self.relu(out)))
        out += shortcut
        return self.relu(out)


class BasicBlock(_Residual):
    expansion, _KERNELS = 1, (3, 3)


class Bottleneck(_Residual):
    expansion, _KERNELS = 4, (1, 3, 1)
