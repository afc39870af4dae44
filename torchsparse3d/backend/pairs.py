"""Lists of (source row, target bin) pairs (csrc/common/pairs.h), and pooling over them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._checks import check_fits_in_memory
from ._native import kernels
from ._precision import accumulator_dtype, kernel_ready
from ._registry import operator
from .boxes import frames_of, raise_for_scene
from .segment import segment_sum

WEIGHTED_SUM, MEAN, MAX = range(3)
_BYTES_PER_PAIR = 40  # with the sort's


def new_tally(like: Tensor) -> tuple[Tensor, Tensor]:
    """Room for the offsets of `like`'s rows, and a fault word that is read back with the last."""
    tally = like.new_zeros(like.shape[0] + 2, dtype=torch.int64)
    return tally, tally[-1:]


def listed_pairs(
    search: Callable[..., Any],
    tally: Tensor,
    raise_for_fault: Callable[[], None],
    weight_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Offsets, targets, sources and weights, from the two passes of a native `search`."""
    offsets = tally[:-1]
    search(offsets, None, None, None)
    offsets.cumsum_(0)
    count, fault = tally[-2:].tolist()
    if fault:
        raise_for_fault()
    if count >= 2**31:
        raise ValueError(f"the RoIs' bins hold {count:,} entries in all; the limit is 2^31 - 1")
    check_fits_in_memory("the contents of the RoIs", count * _BYTES_PER_PAIR, tally.device)
    targets = tally.new_empty(count, dtype=torch.int32)
    sources = torch.empty_like(targets)
    weights = None if weight_dtype is None else tally.new_empty(count, dtype=weight_dtype)
    search(offsets, targets, sources, weights)
    return offsets, targets, sources, weights


def _empty_pairs(points: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    targets = points.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int32)
    offsets = points.new_empty(points.shape[0] + 1, dtype=torch.int64)
    return offsets, targets, torch.empty_like(targets)


@operator(fake=_empty_pairs)
def box_pairs(
    points: Tensor,
    boxes: Tensor,
    point_batch: Tensor | None,
    box_batch: Tensor | None,
    sizes: Sequence[int],
) -> tuple[Tensor, Tensor, Tensor]:
    """Each point with its bin, of `[R, *sizes]`, in every box that holds it."""
    tally, fault = new_tally(points)
    frames = frames_of(boxes, box_batch, fault)
    scene = (points.contiguous(), point_batch, frames, box_batch, fault, tuple(sizes))
    return listed_pairs(
        lambda *lists: kernels(points).box_pairs(*scene, *lists),
        tally,
        lambda: raise_for_scene(boxes, point_batch, box_batch),
    )[:3]


def bin_coords(targets: Tensor, sizes: tuple[int, ...]) -> Tensor:
    """int32 `[M, 4]`: (box, x, y, z), for CPU or CUDA targets."""
    coords = targets.new_empty(targets.shape[0], 4)
    kernels(targets).bin_coords(targets, sizes, coords)
    return coords


def _empty_pooled(
    feats: Tensor,
    targets: Tensor,
    sources: Tensor,
    weights: Tensor | None,
    coords: Tensor | None,
    shape: Sequence[int],
    channels_last: bool,
    reduction: int,
    for_backward: bool,
) -> tuple[Tensor, Tensor]:
    pairs, channels = targets.shape[0], feats.shape[1]
    out = torch.empty(
        (shape[0], channels, *shape[1:]),
        dtype=feats.dtype,
        device=feats.device,
        memory_format=torch.channels_last_3d if channels_last else torch.contiguous_format,
    )
    if reduction == MAX and for_backward:
        return out, feats.new_zeros(pairs, channels, dtype=torch.bool)
    return out, feats.new_empty(pairs * (reduction == MEAN), dtype=accumulator_dtype(feats.dtype))


@operator(fake=_empty_pooled)
def pool_pairs(
    feats: Tensor,
    targets: Tensor,
    sources: Tensor,
    weights: Tensor | None,
    coords: Tensor | None,
    shape: Sequence[int],
    channels_last: bool,
    reduction: int,
    for_backward: bool,
) -> tuple[Tensor, Tensor]:
    """`[shape[0], C, *shape[1:]]`, and each pair's share: its weight in a mean, or where it won."""
    ready = kernel_ready(feats)
    sorted_targets, order = targets.sort(stable=True)
    out, shares = _empty_pooled(
        ready, targets, sources, weights, coords, shape, channels_last, reduction, for_backward
    )
    kernels(feats).pool_pairs(
        ready,
        sorted_targets,
        order,
        sources,
        coords,
        reduction,
        shares if reduction == MEAN else weights,
        shares if shares.dtype == torch.bool else None,
        _by_bin(out.zero_()),
    )
    return out.to(feats.dtype), shares


@operator(fake=lambda grad, offsets, *_: grad.new_empty(offsets.shape[0] - 1, grad.shape[1]))
def pool_pairs_backward(grad: Tensor, offsets: Tensor, targets: Tensor, shares: Tensor) -> Tensor:
    ready = _by_bin(grad if grad.is_cuda else grad.to(accumulator_dtype(grad.dtype)))
    out = ready.new_empty(offsets.shape[0] - 1, grad.shape[1])
    weights, won = (None, shares) if shares.dtype == torch.bool else (shares, None)
    kernels(grad).pool_pairs_backward(ready, offsets, targets, weights, won, out)
    return out.to(grad.dtype)


def _by_bin(pooled: Tensor) -> Tensor:
    """Contiguous `[outer, C, inner]`: a view, if `pooled` has its channels first or last."""
    rows, channels, bins = *pooled.shape[:2], math.prod(pooled.shape[2:])
    if pooled.is_contiguous(memory_format=torch.channels_last_3d):
        return pooled.permute(0, 2, 3, 4, 1).view(rows * bins, channels, 1)
    return pooled.contiguous().view(rows, channels, bins)


def _empty_cycles(
    targets: Tensor, sources: Tensor, boxes: int, slots: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    order = torch.empty_like(targets, dtype=torch.int64)
    return (
        order.new_empty(boxes, slots),
        torch.empty_like(targets),
        order.new_empty(boxes + 1),
        order,
    )


@operator(fake=_empty_cycles)
def cycle_points(
    targets: Tensor, sources: Tensor, boxes: int, slots: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """int64 `[boxes, slots]`: each box's points over and over. Then what `uncycle` needs."""
    sorted_boxes, order = targets.sort(stable=True)
    numbers = torch.arange(boxes + 1, dtype=torch.int32, device=targets.device)
    starts = torch.searchsorted(sorted_boxes, numbers)
    indices = order.new_empty(boxes, slots)
    kernels(targets).cycle_points(sources.index_select(0, order), starts, indices)
    return indices, sorted_boxes, starts, order


@operator(fake=lambda grad, offsets, *_: grad.new_empty(offsets.shape[0] - 1, grad.shape[2]))
def uncycle(
    grad: Tensor, offsets: Tensor, sorted_boxes: Tensor, starts: Tensor, order: Tensor
) -> Tensor:
    """`[boxes, slots, C]` to `[P, C]`: the sum over the slots that hold each point."""
    folded = grad.new_empty(order.shape[0], grad.shape[2], dtype=accumulator_dtype(grad.dtype))
    kernels(grad).fold_cycles(kernel_ready(grad), sorted_boxes, starts, order, folded)
    pairs = torch.arange(order.shape[0], device=grad.device)
    return segment_sum(folded, pairs, offsets, None, None, offsets.shape[0] - 1, grad.dtype)
