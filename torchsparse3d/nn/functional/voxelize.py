"""From points to voxels."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._checks import (
    FLOATS,
    INTEGERS,
    Length3,
    as_int,
    check_choice,
    check_same_device,
    check_tensor,
)
from ..._eager import never_compiled
from ...backend.segment import segment_argmax
from ...geometry import CoordinateSet, Sites
from ...geometry.coordinate_set import UNIT
from ...geometry.sites import distinct_sites
from ...tensor import SparseTensor, on_voxels
from ._grid import Grid, check_points
from ._links import Links

REDUCTIONS = ("mean", "sum", "max", "first", "majority")
_CHOOSING = REDUCTIONS[3:]  # these pick one of the points' values, and so serve labels


class Voxelized(NamedTuple):
    voxels: SparseTensor
    point_to_voxel: Tensor


@never_compiled
def voxelize(
    points: Tensor,
    feats: Tensor,
    voxel_size: Length3,
    *,
    batch: Tensor | None = None,
    batch_size: int | None = None,
    point_range: Sequence[float] | None = None,
    reduce: str = "mean",
    max_points: int | None = None,
    max_voxels: int | None = None,
) -> Voxelized:
    """Merges the points of each voxel, `floor((point - low corner) / voxel_size)` in float64.

    Args:
        points: `[P, 3]`.
        feats: `[P, C]`. The result has their dtype, under autocast too, and they get gradients.
        voxel_size: one length or three.
        batch: `[P]`, each point's sample.
        batch_size: by default the highest sample plus one.
        point_range: (x0, y0, z0, x1, y1, z1), half open. It sets the low corner (else 0) and the
            result's `spatial_shape`.
        reduce: "mean", "sum" or "max"; or "first" (the earliest point's) or "majority" (for each
            channel the most frequent value, the lowest on ties). For the last two, `feats` may
            be integers, and `[P]`, which gives `[N, 1]`.
        max_points: keeps only a voxel's earliest points.
        max_voxels: keeps, in each sample, the voxels whose first point is earliest.

    Returns:
        The voxels, sorted by (batch, x, y, z), and each point's row `[P]`. A point that is out of
        range, not finite or over a limit gets -1.
    """
    check_points(points, batch)
    check_choice("reduce", reduce, REDUCTIONS)
    feats = _checked_feats(feats, points.shape[0], reduce)
    check_same_device(points=points, feats=feats)
    grid = Grid.checked(voxel_size, point_range)
    if batch_size is not None:
        samples = as_int("batch_size", batch_size, int(batch is None and points.shape[0] > 0))
    elif batch is not None:
        samples = min(max(int(batch.max()) + 1, 0), 2**31 - 1) if batch.numel() else 0
    else:
        samples = 1

    cells = grid.cells(points, batch, samples)
    sites = distinct_sites(cells)
    rows = sites.find(cells)[0].long()
    if max_voxels is not None and sites.coords.shape[0] > as_int("max_voxels", max_voxels):
        sites = _earliest_voxels(sites, rows, max_voxels)
        rows = sites.find(cells)[0].long()
    count = sites.coords.shape[0]
    if max_points is not None:
        rows = _earliest_points(rows, count, as_int("max_points", max_points))

    if reduce in _CHOOSING:
        merged = _chosen(feats.to(rows.device), rows, count, reduce).to(points.device)
    else:
        links = Links(rows[:, None].to(points.device, copy=True), count)
        links = links.averaging() if reduce == "mean" else links
        merged = links.scatter_max(feats) if reduce == "max" else links.scatter(feats)
    voxels = CoordinateSet(sites, points.device, UNIT, grid.shape, samples)
    return Voxelized(on_voxels(merged, voxels), rows.to(points.device))


def _checked_feats(feats: Tensor, count: int, reduce: str) -> Tensor:
    if reduce in _CHOOSING:
        feats = feats[:, None] if isinstance(feats, Tensor) and feats.dim() == 1 else feats
        check_tensor("feats", feats, (count, "C"), (*FLOATS, *INTEGERS, torch.bool))
        return feats
    if isinstance(feats, Tensor) and feats.dtype in INTEGERS:
        raise TypeError(
            f"feats must have a floating-point dtype for reduce={reduce!r}, got {feats.dtype}. "
            "For labels, use 'first' or 'majority'"
        )
    check_tensor("feats", feats, (count, "C"))
    return feats


def _chosen(feats: Tensor, rows: Tensor, voxels: int, reduce: str) -> Tensor:
    entries, offsets = Links(rows[:, None], voxels).by_column()
    if reduce == "first" or not feats.shape[1]:
        return feats.index_select(0, entries[offsets[:-1]])
    points = [_most_frequent(values, rows, offsets) for values in feats.detach().unbind(1)]
    return feats.gather(0, torch.stack(points, 1))


def _most_frequent(values: Tensor, rows: Tensor, offsets: Tensor) -> Tensor:
    """For each voxel, the earliest point that has its most frequent value."""
    order = values.argsort(stable=True)
    order = order[rows[order].argsort(stable=True)]
    values, rows = values[order], rows[order]
    runs = ((values != values.roll(1)) | (rows != rows.roll(1))).cumsum(0)
    votes = torch.searchsorted(runs, runs, right=True) - torch.searchsorted(runs, runs)
    places = torch.arange(rows.shape[0], device=rows.device)
    return order[segment_argmax(votes[:, None].double(), places, offsets, len(offsets) - 1)[:, 0]]


def _earliest_voxels(sites: Sites, rows: Tensor, limit: int) -> Sites:
    entries, offsets = Links(rows[:, None], sites.coords.shape[0]).by_column()
    batch = sites.coords[:, 0].long()
    # The rows are sorted by sample, so this order leaves each sample where it is.
    order = (batch * rows.shape[0] + entries[offsets[:-1]]).argsort()
    rank = torch.arange(batch.shape[0], device=batch.device) - torch.searchsorted(batch, batch)
    coords = sites.coords[order]
    coords[:, 0].masked_fill_(rank >= limit, -1)
    return distinct_sites(coords)


def _earliest_points(rows: Tensor, voxels: int, limit: int) -> Tensor:
    entries, offsets = Links(rows[:, None], voxels).by_column()
    ordered = rows[entries]
    rank = torch.arange(rows.shape[0], device=rows.device) - offsets[ordered.clamp(0)]
    return torch.empty_like(rows).scatter_(0, entries, ordered.masked_fill(rank >= limit, -1))
