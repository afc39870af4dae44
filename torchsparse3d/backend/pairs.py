"""Lists of (source row, target bin) pairs (csrc/boxes/pairs.h), and pooling over them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._checks import check_fits_in_memory
from ._native import kernels
from ._precision import accumulator_dtype, kernel_ready
from ._registry import operator
from .boxes import as_dtype, raise_for_scene, require_waiting

WEIGHTED_SUM, MEAN, MAX = range(3)
_SHORT_ROWS = 48  # see csrc/boxes/roipoint_pool.cpp
_BYTES_PER_PAIR = 32  # with the workspace that regroups them by bin


def listed_pairs(
    search: Callable[..., int],
    arguments: tuple[Any, ...],
    roi_count: int,
    weight_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None] | None:
    """Offsets, targets, sources and weights, from the two passes of a native `search`.

    The first of its `arguments` has a row for each source. Returns None if the input is at fault.
    """
    like, source_count = arguments[0], arguments[0].shape[0]
    require_waiting(like, "RoI pooling of points or voxels")
    size = kernels(like).pair_search_bytes(source_count, roi_count)
    workspace = like.new_empty(size, dtype=torch.uint8)
    count = search(*arguments, workspace, None, None, None, None)
    if count < 0:
        return None
    if count >= 2**31:
        raise ValueError(f"the RoIs' bins hold {count:,} entries in all; the limit is 2^31 - 1")
    check_fits_in_memory("the contents of the RoIs", count * _BYTES_PER_PAIR, like.device)
    offsets = like.new_empty(source_count + 1, dtype=torch.int64)
    targets = like.new_empty(count, dtype=torch.int32)
    sources = torch.empty_like(targets)
    weights = None if weight_dtype is None else like.new_empty(count, dtype=weight_dtype)
    search(*arguments, workspace, offsets, targets, sources, weights)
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
    scene = (points.contiguous(), point_batch, boxes.contiguous(), box_batch, tuple(sizes))
    lists = listed_pairs(kernels(points).box_pairs, scene, boxes.shape[0])
    if lists is None:
        raise_for_scene(boxes, point_batch, box_batch)
    return lists[:3]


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
    reduction: int,
    for_backward: bool,
) -> tuple[Tensor, Tensor]:
    pairs, channels = targets.shape[0], feats.shape[1]
    out = torch.empty(
        (shape[0], channels, *shape[1:]),
        dtype=feats.dtype,
        device=feats.device,
        memory_format=torch.channels_last_3d if len(shape) > 1 else torch.contiguous_format,
    )
    if reduction == MAX and for_backward:
        return out, feats.new_empty((pairs, channels), dtype=torch.bool)
    shares = pairs if reduction == MEAN else 0
    return out, feats.new_empty(shares, dtype=accumulator_dtype(feats.dtype))


@operator(fake=_empty_pooled)
def pool_pairs(
    feats: Tensor,
    targets: Tensor,
    sources: Tensor,
    weights: Tensor | None,
    coords: Tensor | None,
    shape: Sequence[int],
    reduction: int,
    for_backward: bool,
) -> tuple[Tensor, Tensor]:
    """`[shape[0], C, *shape[1:]]`, and each pair's share: its weight in a mean, or where it won.

    `shape` has one size or four, and the channels are last in memory.
    """
    ready = kernel_ready(feats)
    out, shares = _empty_pooled(
        ready, targets, sources, weights, coords, shape, reduction, for_backward
    )
    kernels(feats).pool_pairs(
        ready,
        targets,
        sources,
        coords,
        reduction,
        shares if reduction == MEAN else weights,
        shares if shares.dtype == torch.bool else None,
        _channels_last(out),
    )
    return as_dtype(out, feats.dtype), shares


@operator(fake=lambda grad, offsets, *_: grad.new_empty(offsets.shape[0] - 1, grad.shape[1]))
def pool_pairs_backward(grad: Tensor, offsets: Tensor, targets: Tensor, shares: Tensor) -> Tensor:
    inner = math.prod(grad.shape[2:])
    # Scattered reads of a channels-first gradient beat transposing it while most bins are empty.
    if grad.is_contiguous() and 2 * targets.shape[0] < grad.shape[0] * inner:
        ready = kernel_ready(grad)
    else:
        ready, inner = kernel_ready(_channels_last(grad)), 1
    out = ready.new_empty((offsets.shape[0] - 1, grad.shape[1]))
    weights, won = (None, shares) if shares.dtype == torch.bool else (shares, None)
    kernels(grad).pool_pairs_backward(ready, inner, offsets, targets, weights, won, out)
    return as_dtype(out, grad.dtype)


def _channels_last(pooled: Tensor) -> Tensor:
    return pooled.permute(0, 2, 3, 4, 1) if pooled.dim() == 5 else pooled


def _empty_cycles(
    targets: Tensor, sources: Tensor, boxes: int, slots: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return (
        targets.new_empty((boxes, slots), dtype=torch.int64),
        targets.new_empty(boxes, dtype=torch.bool),
        targets.new_empty(boxes),
        torch.empty_like(targets),
    )


@operator(fake=_empty_cycles)
def cycle_points(
    targets: Tensor, sources: Tensor, boxes: int, slots: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each box's points over and over, and whether it has none. Then what `uncycle` needs."""
    results = _empty_cycles(targets, sources, boxes, slots)
    kernels(targets).cycle_points(targets, sources, *results)
    return results


def _empty_slots(values: Tensor, indices: Tensor) -> Tensor:
    return values.new_empty((*indices.shape, values.shape[1]))


@operator(fake=_empty_slots)
def fill_slots(values: Tensor, indices: Tensor) -> Tensor:
    """`[boxes, slots, C]`: the rows of `values`, and zeros for an index of -1."""
    ready = kernel_ready(values)
    out = _empty_slots(ready, indices)
    kernels(values).fill_slots(ready, indices, out)
    return as_dtype(out, values.dtype)


@operator(fake=lambda grad, offsets, *_: grad.new_empty(offsets.shape[0] - 1, grad.shape[2]))
def uncycle(
    grad: Tensor, offsets: Tensor, targets: Tensor, counts: Tensor, ranks: Tensor
) -> Tensor:
    """`[boxes, slots, C]` to `[P, C]`: the sum over the slots that hold each point."""
    ready, channels = kernel_ready(grad), grad.shape[2]
    rows = targets.shape[0] + grad.shape[0] * _SHORT_ROWS
    folded = ready.new_empty((rows, channels), dtype=accumulator_dtype(grad.dtype))
    out = ready.new_empty((offsets.shape[0] - 1, channels))
    kernels(grad).uncycle(ready, offsets, targets, counts, ranks, folded, out)
    return as_dtype(out, grad.dtype)
