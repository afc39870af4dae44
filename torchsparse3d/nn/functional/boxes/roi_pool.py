"""RoIPool and RoIAlign in three dimensions, on dense and sparse volumes."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from ...._checks import (
    FLOATS,
    INTEGERS,
    Length3,
    Size3,
    as_int,
    as_lengths,
    check_same_device,
    check_tensor,
)
from ...._eager import never_compiled
from ....backend import accumulator_dtype
from ....backend import roi as native
from ....backend.pairs import MAX, WEIGHTED_SUM
from ....tensor import SparseTensor, voxels_of
from .._amp import amp_function, refuse_second_derivative, wants_grad
from ._arguments import detached
from ._pairs import Pairs, check_output_fits, checked_bins, pool_pairs


class _Rule(NamedTuple):
    interpolated: bool
    aligned: bool = False
    sampling_ratio: int = 0


def roi_pool3d(
    input: Tensor | SparseTensor, rois: Tensor, output_size: Size3, spatial_scale: Length3 = 1.0
) -> Tensor:
    """The maximum in each bin of axis-aligned RoIs, by the rules of torchvision's `roi_pool`.

    Args:
        input: `[B, C, S0, S1, S2]`, or a `SparseTensor`, whose absent voxels take no part.
        rois: `[K, 7]`: batch index, low corner and high corner, in the input's own axis order.
        output_size: the bins along each axis.
        spatial_scale: multiplies the corners to give cells. A tensor's `stride` is not applied.

    Returns:
        `[K, C, P0, P1, P2]`. Empty bins are 0, ties go to the first cell in axis order, and a NaN
        propagates. Only the input gets gradients. From a `SparseTensor` the result is
        channels-last in memory.
    """
    return _pool(input, rois, output_size, spatial_scale, _Rule(False))


def roi_align3d(
    input: Tensor | SparseTensor,
    rois: Tensor,
    output_size: Size3,
    spatial_scale: Length3 = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = True,
) -> Tensor:
    """The mean of trilinear samples in each bin, by the rules of torchvision's `roi_align`.

    Absent voxels read as 0.

    Args:
        input, rois, output_size, spatial_scale: as for `roi_pool3d`.
        sampling_ratio: a bin's samples along each axis; if not positive, its length rounded up.
        aligned: cell i spans i to i + 1; without it, it is centred on i.

    Returns:
        The bins, laid out as those of `roi_pool3d`.
    """
    rule = _Rule(True, bool(aligned), as_int("sampling_ratio", sampling_ratio, -1, 1024))
    return _pool(input, rois, output_size, spatial_scale, rule)


def _pool(
    input: Tensor | SparseTensor, rois: Tensor, output_size: Size3, scale: Length3, rule: _Rule
) -> Tensor:
    if isinstance(input, SparseTensor):
        values = input.feats
        check_tensor("input.feats", values, ("N", "C"))
    else:
        values = input
        check_tensor("input", values, ("B", "C", "S0", "S1", "S2"))
    check_tensor("rois", rois, ("K", 7), FLOATS + INTEGERS)
    check_same_device(input=values, rois=rois)
    rois = detached(rois) if rois.is_floating_point() else rois.double()
    sizes = checked_bins("output_size", output_size, rois.shape[0])
    scales = as_lengths("spatial_scale", scale)
    check_output_fits(values, (rois.shape[0], *sizes))
    if isinstance(input, SparseTensor):
        return _pool_sparse(input, rois, sizes, scales, rule)
    if math.prod(input.shape[2:]) >= 2**31 or max(input.shape[2:]) >= 2**29:
        raise ValueError(
            "input must have under 2^31 cells a channel and 2^29 an axis, got shape "
            f"{list(input.shape)}"
        )
    settings = (*sizes, *input.shape[2:], *map(int, rule))
    if wants_grad(input):
        return _pool_dense(input, rois, scales, settings, not rule.interpolated)
    return native.roi_dense(detached(input), rois, scales, settings, False)[0]


@never_compiled
def _pool_sparse(
    x: SparseTensor, rois: Tensor, sizes: tuple[int, ...], scales: tuple[float, ...], rule: _Rule
) -> Tensor:
    voxels = voxels_of(x, "input")
    voxels.require_exact_rows("RoI pooling")
    made_sorted = voxels.sites.index().permuted_rows == 0
    coords = voxels.sites.coords
    lists = native.roi_pairs(
        coords,
        rois.to(coords.device),
        voxels.batch_size,
        scales,
        (*sizes, *(voxels.spatial_shape or (-1, -1, -1)), *map(int, rule)),
        accumulator_dtype(x.dtype) if rule.interpolated else None,
    )
    pairs = Pairs(*lists, None if made_sorted else coords)
    if coords.device != x.device:
        pairs = Pairs._make(None if part is None else part.to(x.device) for part in pairs)
    reduction = WEIGHTED_SUM if rule.interpolated else MAX
    return pool_pairs(x.feats, pairs, (rois.shape[0], *sizes), reduction)


class _RoIPool:
    @staticmethod
    def forward(
        ctx: Any, volume: Tensor, rois: Tensor, scales: Any, settings: Any, winners: bool
    ) -> Tensor:
        out, scaled, cells = native.roi_dense(volume, rois, scales, settings, winners)
        ctx.save_for_backward(scaled, cells)
        ctx.options = (volume.shape[0], settings)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None, None]:
        refuse_second_derivative("RoI pooling")
        volume_grad = native.roi_dense_backward(grad, *ctx.options, *ctx.saved_tensors)
        return volume_grad, None, None, None, None


_pool_dense = amp_function(_RoIPool)
