"""From points to voxels."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._checks import Length3, as_int, check_choice, check_same_device, check_tensor
from ..._eager import never_compiled
from ...geometry import CoordinateSet, Sites
from ...geometry.coordinate_set import UNIT
from ...geometry.sites import distinct_sites
from ...tensor import SparseTensor, on_voxels
from ._grid import Grid, check_points
from ._links import Links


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
        reduce: "mean", "sum" or "max".
        max_points: keeps only a voxel's earliest points.
        max_voxels: keeps, in each sample, the voxels whose first point is earliest.

    Returns:
        The voxels, sorted by (batch, x, y, z), and each point's row `[P]`. A point that is out of
        range, not finite or over a limit gets -1.
    """
    check_points(points, batch)
    check_tensor("feats", feats, (points.shape[0], "C"))
    check_same_device(points=points, feats=feats)
    check_choice("reduce", reduce, ("mean", "sum", "max"))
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

    rows = rows.to(points.device)
    links = Links(rows[:, None].clone(), count)
    if reduce == "mean":
        links = links.averaging()
    merged = links.scatter_max(feats) if reduce == "max" else links.scatter(feats)
    voxels = CoordinateSet(sites, points.device, UNIT, grid.shape, samples)
    return Voxelized(on_voxels(merged, voxels), rows)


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
