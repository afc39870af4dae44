"""`spconv.pytorch.pool`: pooling over windows and over whole samples."""

from typing import Any

import torch
from torch import Tensor

from ..._checks import check_tensor
from ..._eager import never_compiled
from ...backend import accumulator_dtype
from ...geometry import KernelMap
from ...nn.functional import global_avg_pool, global_max_pool
from ...nn.functional._links import Links
from .._ops import by_sample
from .._unsupported import unsupported
from ._base import Sizes, SparseModule, WindowLayer
from .core import ConvAlgo, SparseConvTensor, checked_input

__all__ = [
    "SparseAvgPool",
    "SparseAvgPool1d",
    "SparseAvgPool2d",
    "SparseAvgPool3d",
    "SparseGlobalAvgPool",
    "SparseGlobalMaxPool",
    "SparseMaxPool",
    "SparseMaxPool1d",
    "SparseMaxPool2d",
    "SparseMaxPool3d",
    "SparseMaxPool4d",
]


class _Pool(WindowLayer):
    def __init__(
        self,
        ndim: int,
        kernel_size: Sizes = 3,
        stride: Sizes | None = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        indice_key: Any = None,
        subm: bool = False,
        algo: ConvAlgo | None = None,
        record_voxel_count: bool = False,
        name: str | None = None,
    ) -> None:
        sizes = (kernel_size, kernel_size if stride is None else stride, padding, dilation)
        super().__init__(ndim, *sizes, subm, indice_key, algo, record_voxel_count, name)

    def _reduce(self, feats: Tensor, kernel_map: KernelMap) -> Tensor:
        raise NotImplementedError

    @never_compiled
    def forward(self, input: SparseConvTensor) -> SparseConvTensor:
        rows, out = checked_input(input)._rows(), input.shadow_copy()
        check_tensor("features", input.features, ("N", "C"))
        target = self._advance(out, rows)
        kernel_map = KernelMap(rows.voxels.sites, target.voxels.sites, *self._taps(input))
        pooled = self._reduce(rows.per_voxel(input.features), kernel_map)
        return out._with(target.per_row(pooled))


def _windows(feats: Tensor, kernel_map: KernelMap) -> Links:
    return Links(kernel_map.neighbors().to(feats.device), feats.shape[0])


class _Maximum(torch.autograd.Function):
    """As in spconv, every voxel that ties for a maximum gets its whole gradient."""

    @staticmethod
    def forward(ctx: Any, feats: Tensor, kernel_map: KernelMap) -> Tensor:
        out = _windows(feats, kernel_map).gather_max(feats).clamp(min=0)
        ctx.save_for_backward(feats, out.clone() if ctx.needs_input_grad[0] else None)
        ctx.kernel_map = kernel_map
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        feats, out = ctx.saved_tensors
        total = torch.zeros_like(feats, dtype=accumulator_dtype(feats.dtype))
        if out.shape[0]:
            # No two windows have the same row at one tap. Absent ones add 0, each somewhere else.
            spare = torch.arange(out.shape[0], device=feats.device) % feats.shape[0]
            for rows in _windows(feats, ctx.kernel_map).members.unbind(1):
                wins = (feats[rows] == out) & (rows >= 0)[:, None]
                shares = grad.where(wins, 0).to(total.dtype)
                total.index_add_(0, rows.where(rows >= 0, spare), shares)
        return total.to(feats.dtype), None


class SparseMaxPool(_Pool):
    """The maximum of each window's voxels and of 0, as spconv has it on every device."""

    def _reduce(self, feats: Tensor, kernel_map: KernelMap) -> Tensor:
        return _Maximum.apply(feats, kernel_map)


class SparseAvgPool(_Pool):
    """The mean of the voxels that each window holds."""

    def _reduce(self, feats: Tensor, kernel_map: KernelMap) -> Tensor:
        windows = _windows(feats, kernel_map)
        sums = windows.gather(feats, accumulator_dtype(feats.dtype))
        return (sums / (windows.members >= 0).sum(1, keepdim=True)).to(feats.dtype)


class _Sized(_Pool):
    _NDIM: int

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        indice_key: Any = None,
        algo: ConvAlgo | None = None,
        record_voxel_count: bool = False,
        name: str | None = None,
    ) -> None:
        sizes = (kernel_size, stride, padding, dilation)
        super().__init__(self._NDIM, *sizes, indice_key, False, algo, record_voxel_count, name)


class SparseMaxPool1d(_Sized, SparseMaxPool):
    _NDIM = 1


class SparseMaxPool2d(_Sized, SparseMaxPool):
    _NDIM = 2


class SparseMaxPool3d(_Sized, SparseMaxPool):
    _NDIM = 3


class SparseAvgPool1d(_Sized, SparseAvgPool):
    _NDIM = 1


class SparseAvgPool2d(_Sized, SparseAvgPool):
    _NDIM = 2


class SparseAvgPool3d(_Sized, SparseAvgPool):
    _NDIM = 3


SparseMaxPool4d = unsupported("SparseMaxPool4d", "use one, two or three dimensions")


class SparseGlobalMaxPool(SparseModule):
    """`[B, C]`: the maximum of each sample's rows, and 0 for an empty sample."""

    def forward(self, input: SparseConvTensor) -> Tensor:
        return global_max_pool(_by_sample(input))


class SparseGlobalAvgPool(SparseModule):
    """`[B, C]`: the mean of each sample's rows, and 0 for an empty sample."""

    def forward(self, input: SparseConvTensor) -> Tensor:
        return global_avg_pool(_by_sample(input))


@never_compiled
def _by_sample(x: SparseConvTensor) -> Any:
    return by_sample(checked_input(x).features, x.indices[:, 0], int(x.batch_size))
