"""Neighbours on the voxel grid, and the pooling over them that `RoIGridPool` is built on."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ...._checks import (
    Length3,
    Size3,
    Triple,
    as_int,
    as_real,
    as_triple,
    check_fits_in_memory,
    check_same_device,
    check_tensor,
)
from ...._eager import never_compiled
from ....backend import grid_pool as native
from ....backend import widened
from ....backend.boxes import frames_of, is_set, new_fault, raise_unless_finite
from ....geometry import CoordinateSet
from ....tensor import SparseTensor, voxels_of
from .._amp import amp_function, wants_grad
from .._grid import Grid
from ._arguments import as_labels, detached, refuse_second_derivative


@never_compiled
def voxel_query(
    x: SparseTensor,
    query: Tensor,
    voxel_size: Length3,
    radius: float,
    k: int = 16,
    *,
    window: Size3 = 4,
    batch: Tensor | None = None,
    point_range: Sequence[float] | None = None,
) -> Tensor:
    """int64 `[Q, k]`: rows of x whose centres are within `radius` of each of `query` `[Q, 3]`.

    The search runs over the cells up to `window` away from the query's own, z outermost and x
    innermost, and keeps the first k, not the nearest. Unused slots repeat the first; with no hit
    all are -1. `voxel_size` and `point_range` are those of stride 1, and `batch` `[Q]` gives each
    query's sample.
    """
    voxels = voxels_of(x)
    check_tensor("query", query, ("Q", 3))
    batch = as_labels("batch", batch, query.shape[0])
    check_same_device(x=x.feats, query=query, batch=batch)
    grid = Grid.checked(voxel_size, point_range)
    ball = _ball(voxels, grid, checked_window(window), as_int("k", k, 1, 2**16), radius)
    check_fits_in_memory("voxel_query", 8 * query.shape[0] * ball.k, x.device)
    home = voxels.sites.coords.device
    batch = None if batch is None else batch.to(home)
    query, samples = widened(detached(query).to(home)), voxels.batch_size
    rows, fault = native.voxel_query(query, batch, max(samples, 1), ball)
    if batch is None or is_set(fault):
        _check_samples("batch", batch, samples)
    return rows.to(x.device)


def checked_window(window: Size3) -> Triple:
    return as_triple("window", window, 0, 64)


class GridNeighbours(NamedTuple):
    rows: Tensor  # int32 [levels, k, Q], into the levels laid end to end; -1 if unused
    offsets: Tensor  # [levels, k, Q, 3]
    moments: Tensor | None  # [levels, 4, 3]: sums of the offsets' outer products, and of them


def grid_neighbours(
    levels: Sequence[CoordinateSet],
    boxes: Tensor,
    box_batch: Tensor | None,
    grid: Grid,
    grid_size: Triple,
    window: Triple,
    k: int,
    radii: Sequence[float],
    with_moments: bool,
) -> GridNeighbours:
    """`voxel_query` at the `roi_grid_points` of float32 or float64 boxes, in every level."""
    balls = [_ball(voxels, grid, window, k, radius) for voxels, radius in zip(levels, radii)]
    home, row_counts = levels[0].sites.coords.device, [voxels.rows for voxels in levels]
    if sum(row_counts) >= 2**31:
        raise ValueError(f"the levels have {sum(row_counts):,} voxels; the limit is 2^31 - 1")
    boxes, batch = boxes.to(home), None if box_batch is None else box_batch.to(home)
    fault, samples = new_fault(boxes), max(voxels.batch_size for voxels in levels)
    frames = frames_of(boxes, batch, fault, max(samples, 1))
    if faulty := is_set(fault):
        raise_unless_finite("boxes", boxes)
    if faulty or batch is None:
        _check_samples("box_batch", batch, samples)
    found = native.grid_query(frames, batch, grid_size, balls, row_counts, with_moments)
    return GridNeighbours._make(None if t is None else t.to(levels[0].device) for t in found)


def pool_neighbours(feats: Tensor, affine: Tensor, neighbours: GridNeighbours) -> Tensor:
    """`[Q, levels * C]`: the ReLU of the maximum of `feats[row] + affine @ (offset, 1)`."""
    arguments = (feats, affine, neighbours.rows, neighbours.offsets.to(affine.dtype))
    return _pool(*arguments) if wants_grad(feats, affine) else native.grid_pool(*arguments)[0]


class _RoIGridPool:
    @staticmethod
    def forward(ctx: Any, feats: Tensor, affine: Tensor, rows: Tensor, offsets: Tensor) -> Tensor:
        out, winners = native.grid_pool(feats, affine, rows, offsets)
        ctx.save_for_backward(winners, rows, offsets)
        ctx.row_count = feats.shape[0]
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        refuse_second_derivative("RoIGridPool")
        winners, rows, offsets = ctx.saved_tensors
        return *native.grid_pool_backward(grad, winners, rows, offsets, ctx.row_count), None, None


_pool = amp_function(_RoIGridPool)


def _ball(voxels: CoordinateSet, grid: Grid, window: Triple, k: int, radius: float) -> native.Ball:
    voxels.require_exact_rows("a voxel query")
    size = tuple(size * float(stride) for size, stride in zip(grid.size, voxels.stride))
    radius = as_real("radius", radius, 0, math.inf)
    return native.Ball(voxels.sites.index(), window, k, grid.low, size, radius)


def _check_samples(name: str, batch: Tensor | None, samples: int) -> None:
    if batch is None:
        if samples > 1:
            raise ValueError(f"the input has {samples} samples, so {name} must be given")
        return
    stray = (batch < 0) | (batch >= max(samples, 1))
    if is_set(stray.any()):
        row = int(stray.nonzero()[0])
        raise ValueError(f"{name}[{row}] is {int(batch[row])}, outside batch size {samples}")
