"""Neighbours on the voxel grid, and the pooling over them that `RoIGridPool` is built on."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import torch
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
from ....backend.boxes import raise_unless_finite
from ....geometry import CoordinateSet
from ....tensor import SparseTensor, voxels_of
from .._amp import amp_function, refuse_second_derivative, wants_grad
from .._grid import Grid
from ._arguments import as_labels, detached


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
    """Finds voxels whose centres are within `radius` of each query: the first k, not the nearest.

    Args:
        query: `[Q, 3]`.
        voxel_size, point_range: those of stride 1.
        window: the search runs over the cells up to so far from the query's own, z outermost and x
            innermost.
        batch: `[Q]`, each query's sample.

    Returns:
        int64 `[Q, k]`, rows of x. Unused slots repeat the first; with no hit all are -1.
    """
    voxels = voxels_of(x)
    check_tensor("query", query, ("Q", 3))
    batch = as_labels("batch", batch, query.shape[0])
    check_same_device(x=x.feats, query=query, batch=batch)
    grid = Grid.checked(voxel_size, point_range)
    radius, k = as_real("radius", radius, 0, math.inf), as_int("k", k, 1, 2**16)
    balls = _balls([voxels], grid, checked_window(window), k, [radius])
    check_fits_in_memory("voxel_query", 8 * query.shape[0] * k, x.device)
    home, samples = voxels.sites.coords.device, voxels.batch_size
    batch = _batch_at("batch", batch, samples, home)
    rows = native.voxel_query(widened(detached(query).to(home)), batch, max(samples, 1), balls)
    if rows is None:
        _raise_for_batch("batch", batch, samples)
    return rows.to(x.device)


def checked_window(window: Size3) -> Triple:
    return as_triple("window", window, 0, 64)


class GridNeighbours(NamedTuple):
    lists: Tensor  # [levels, k, Q, 4]
    moments: Tensor | None  # [levels, 4, 3, parts]: of the offsets' outer products, and of them

    def slots(self) -> int:
        """Of each level, used or not."""
        return self.lists.shape[1] * self.lists.shape[2]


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
    dtype: torch.dtype,
) -> GridNeighbours:
    """`voxel_query` at the `roi_grid_points` of float32 or float64 boxes, in every level.

    The results have `dtype`, which is float32 or that of the boxes.
    """
    balls = _balls(levels, grid, window, k, radii)
    home, row_counts = levels[0].sites.coords.device, [voxels.rows for voxels in levels]
    if sum(row_counts) >= 2**31:
        raise ValueError(f"the levels have {sum(row_counts):,} voxels; the limit is 2^31 - 1")
    samples = max([voxels.batch_size for voxels in levels])
    batch = _batch_at("box_batch", box_batch, samples, home)
    found = native.grid_query(
        boxes.to(home), batch, max(samples, 1), grid_size, balls, row_counts, with_moments, dtype
    )
    if found is None:
        raise_unless_finite("boxes", boxes.to(home))
        _raise_for_batch("box_batch", batch, samples)
    if home == levels[0].device:
        return GridNeighbours(*found)
    return GridNeighbours._make(None if t is None else t.to(levels[0].device) for t in found)


def pool_neighbours(feats: Tensor, affine: Tensor, neighbours: GridNeighbours) -> Tensor:
    """`[Q, levels * C]`: the ReLU of the maximum of `feats[row] + affine @ (offset, 1)`."""
    arguments = (feats, affine, neighbours.lists)
    return _pool(*arguments) if wants_grad(feats, affine) else native.grid_pool(*arguments)[0]


class _RoIGridPool:
    @staticmethod
    def forward(ctx: Any, feats: Tensor, affine: Tensor, lists: Tensor) -> Tensor:
        out, winners = native.grid_pool(feats, affine, lists)
        ctx.save_for_backward(winners, lists)
        ctx.row_count = feats.shape[0]
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        refuse_second_derivative("RoIGridPool")
        winners, lists = ctx.saved_tensors
        feats_grad, partial_sums = native.grid_pool_backward(grad, winners, lists, ctx.row_count)
        return feats_grad, partial_sums.sum(0), None


_pool = amp_function(_RoIGridPool)


def _balls(
    levels: Sequence[CoordinateSet], grid: Grid, window: Triple, k: int, radii: Sequence[float]
) -> native.Balls:
    for voxels in levels:
        voxels.require_exact_rows("a voxel query")
    sizes = [size * float(step) for v in levels for size, step in zip(grid.size, v.stride)]
    return native.Balls([v.sites.index() for v in levels], sizes, radii, window, k, grid.low)


def _batch_at(name: str, batch: Tensor | None, samples: int, home: torch.device) -> Tensor | None:
    if batch is None and samples > 1:
        raise ValueError(f"the input has {samples} samples, so {name} must be given")
    return None if batch is None else batch.to(home)


def _raise_for_batch(name: str, batch: Tensor | None, samples: int) -> NoReturn:
    assert batch is not None
    row = int(((batch < 0) | (batch >= max(samples, 1))).nonzero()[0])
    raise ValueError(f"{name}[{row}] is {int(batch[row])}, outside batch size {samples}")
