"""Pooling and resampling layers."""

from collections.abc import Callable

from torch import Tensor, nn

from ..._checks import Size3, as_triple, check_choice
from ...geometry import Window
from ...tensor import SparseTensor
from .. import functional as F


class _WindowPool(nn.Module):
    _default: Window | None = None  # the layer's window, if it was made with the default padding

    def __init__(
        self,
        kernel_size: Size3,
        stride: Size3 | None = None,
        *,
        padding: Size3 | None = None,
        dilation: Size3 = 1,
    ) -> None:
        super().__init__()
        window = Window.checked(
            kernel_size, kernel_size if stride is None else stride, padding, dilation
        )
        self.kernel_size, self.stride, self.padding, self.dilation = window
        self._default = window if padding is None else None

    def _pool(self, pool: Callable[..., SparseTensor], x: SparseTensor) -> SparseTensor:
        is_default = self._default == (self.kernel_size, self.stride, self.padding, self.dilation)
        padding = None if is_default else self.padding
        return pool(x, self.kernel_size, self.stride, padding=padding, dilation=self.dilation)

    def extra_repr(self) -> str:
        names = ("kernel_size", "stride", "padding", "dilation")
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)


class MaxPool3d(_WindowPool):
    """The maximum of each window's voxels.

    Args:
        kernel_size, stride, padding, dilation: as for `functional.max_pool3d`.
    """

    def forward(self, x: SparseTensor) -> SparseTensor:
        """`[M, C]` features on the voxels that `Conv3d` would give."""
        return self._pool(F.max_pool3d, x)


class AvgPool3d(_WindowPool):
    """The mean of each window's voxels.

    Args:
        kernel_size, stride, padding, dilation: as for `functional.avg_pool3d`.
    """

    def forward(self, x: SparseTensor) -> SparseTensor:
        """`[M, C]` features on the voxels that `Conv3d` would give."""
        return self._pool(F.avg_pool3d, x)


class GlobalAvgPool(nn.Module):
    """The mean of each sample's voxels; see `functional.global_avg_pool`."""

    def forward(self, x: SparseTensor) -> Tensor:
        """`[B, C]`, with 0 for an empty sample."""
        return F.global_avg_pool(x)


class GlobalMaxPool(nn.Module):
    """The maximum of each sample's voxels; see `functional.global_max_pool`."""

    def forward(self, x: SparseTensor) -> Tensor:
        """`[B, C]`, with 0 for an empty sample."""
        return F.global_max_pool(x)


class Upsample(nn.Module):
    """Reads x at the voxels of a finer level. Call it as `up(x)` or `up(x, target=y)`.

    Args:
        scale_factor, mode, generative: as for `functional.upsample`.
    """

    def __init__(
        self, scale_factor: Size3 = 2, *, mode: str = "nearest", generative: bool = False
    ) -> None:
        super().__init__()
        check_choice("mode", mode, ("nearest", "trilinear"))
        self.scale_factor = as_triple("scale_factor", scale_factor)
        self.mode = mode
        self.generative = generative

    def forward(self, x: SparseTensor, target: SparseTensor | None = None) -> SparseTensor:
        """`[M, C]` features on the finer voxels, which are those of `target` if it is given."""
        return F.upsample(
            x, self.scale_factor, mode=self.mode, generative=self.generative, target=target
        )

    def extra_repr(self) -> str:
        return f"scale_factor={self.scale_factor}, mode={self.mode!r}, generative={self.generative}"


class Prune(nn.Module):
    """Drops voxels; see `functional.prune`."""

    def forward(self, x: SparseTensor, keep: Tensor) -> SparseTensor:
        """The rows of x where `keep`, bool `[N]`, is set."""
        return F.prune(x, keep)


class ToBEV(nn.Module):
    """A dense bird's-eye view of a tensor that has a `spatial_shape`.

    Args:
        mode: as for `functional.to_bev`.
    """

    def __init__(self, mode: str = "stack") -> None:
        super().__init__()
        check_choice("mode", mode, ("stack", "sum", "mean", "max"))
        self.mode = mode

    def forward(self, x: SparseTensor) -> Tensor:
        """`[B, C * Z, X, Y]` for "stack", and else `[B, C, X, Y]`."""
        return F.to_bev(x, self.mode)

    def extra_repr(self) -> str:
        return f"mode={self.mode!r}"
