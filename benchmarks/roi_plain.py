"""The RoI ops in plain PyTorch, with no loop over RoIs, bins or samples.

Every sample has the same number of RoIs, in order. Rows are read with `index_select`, whose
backward pass is the fastest of torch's gathers.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

import torchsparse3d as ts3
import torchsparse3d.nn as spnn
import torchsparse3d.nn.functional as F


def rows_at(table: Tensor, rows: Tensor) -> Tensor:
    return table.index_select(0, rows.flatten()).view(*rows.shape, -1)


def row_numbers(x: ts3.SparseTensor) -> Tensor:
    """`[B, X, Y, Z]`: each voxel's row, or -1."""
    assert x.spatial_shape is not None
    numbers = x.coords.new_full((x.batch_size, *x.spatial_shape), -1)
    rows = torch.arange(len(x.coords), dtype=torch.int32, device=x.device)
    return numbers.index_put_(tuple(x.coords.t()), rows)


def roi_pool3d(
    x: Tensor | ts3.SparseTensor, rois: Tensor, bins: int, scale: Sequence[float]
) -> Tensor:
    shape = x.shape[2:] if isinstance(x, Tensor) else x.spatial_shape
    assert shape is not None
    corners = rois[:, 1:].double().view(-1, 2, 3) * rois.new_tensor(scale, dtype=torch.float64)
    start, end = (corners + 0.5 * corners.sign()).long()[..., None].unbind(1)
    edges = torch.arange(bins + 1, device=rois.device) * (end - start + 1).clamp(min=1)
    first = (start + edges[..., :-1] // bins).clamp(min=0)
    stop = (start - (-edges[..., 1:] // bins)).minimum(start.new_tensor(shape)[:, None])
    cells, used = rois[:, 0].long().view(-1, *[1] * 6), rois.new_ones((), dtype=torch.bool)
    for axis, widest in enumerate((stop - first).amax((0, 2)).tolist()):
        along = first[:, axis, :, None] + torch.arange(widest, device=rois.device)
        view = [-1, 1, 1, 1, 1, 1, 1]
        view[1 + axis], view[4 + axis] = bins, widest
        used = used & (along < stop[:, axis, :, None]).view(view)
        cells = cells * shape[axis] + along.clamp(max=shape[axis] - 1).view(view)
    cells, used = cells.flatten(4).flatten(0, 3), used.flatten(4).flatten(0, 3)
    if isinstance(x, Tensor):
        table = x.movedim(1, 4).flatten(0, 3)
    else:
        table, cells = x.feats, row_numbers(x).flatten()[cells]
        used = used & (cells >= 0)
    targets, slots = used.nonzero().unbind(1)
    pooled = reduced(rows_at(table, cells[targets, slots]), targets, len(cells), "max")
    return pooled.view(len(rois), bins, bins, bins, -1).movedim(4, 1)


def reduced(values: Tensor, targets: Tensor, count: int, mode: str) -> Tensor:
    out = values.new_zeros(count, values.shape[1])
    if mode == "mean":
        members = values.new_zeros(count).index_add_(0, targets, values.new_ones(len(values)))
        return out.index_add_(0, targets, values / members[targets, None])
    index = targets[:, None].expand_as(values)
    return out.scatter_reduce_(0, index, values, "amax", include_self=False)


def roi_align3d(
    x: Tensor | ts3.SparseTensor, rois: Tensor, bins: int, scale: Sequence[float], ratio: int
) -> Tensor:
    if not isinstance(x, Tensor):
        assert x.spatial_shape is not None
        empty = x.feats.new_zeros(x.batch_size, *x.spatial_shape, x.feats.shape[1])
        x = empty.index_put_(tuple(x.coords.t()), x.feats).movedim(4, 1)
    side, size = bins * ratio, rois.new_tensor(x.shape[2:])
    low, high = (rois[:, 1:].view(-1, 2, 1, 3) * rois.new_tensor(scale)).unbind(1)
    steps = (torch.arange(side, device=rois.device) + 0.5) / side
    at = low - 0.5 + torch.cartesian_prod(steps, steps, steps) * (high - low)
    grid = (2 * at / (size - 1) - 1).flip(2).view(len(x), -1, side, side, 3)
    inside = ((at >= -1) & (at <= size)).all(2).view(len(x), 1, -1, side, side)
    samples = nn.functional.grid_sample(x, grid, padding_mode="border", align_corners=True)
    pooled = nn.functional.avg_pool3d(samples * inside, ratio)
    return pooled.unflatten(2, (-1, bins)).transpose(1, 2).flatten(0, 1)


def box_members(points: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For `[B, P, 3]` and `[B * R, 7]`: each box, a point in it, and its place there, 0 to 1."""
    box = boxes.view(len(points), -1, 1, 7)
    x, y, z = (points[:, None, :, axis] - box[..., axis] for axis in range(3))
    cos, sin = box[..., 6].cos(), box[..., 6].sin()
    u, v, half = x * cos + y * sin, y * cos - x * sin, box[..., 3:6] / 2
    inside = (u.abs() < half[..., 0] + 1e-5) & (v.abs() < half[..., 1] + 1e-5)
    where = sample, own, point = (inside & (z.abs() <= half[..., 2])).nonzero().unbind(1)
    owner = sample * box.shape[1] + own
    place = torch.stack([u[where], v[where], z[where]], 1) / boxes[owner, 3:6] + 0.5
    return owner, sample * points.shape[1] + point, place


def roiaware_pool3d(
    points: Tensor, feats: Tensor, boxes: Tensor, bins: int, mode: str, sparse: bool
) -> Tensor:
    owner, point, place = box_members(points, boxes)
    i, j, k = (place * bins).long().clamp(0, bins - 1).unbind(1)
    targets = ((owner * bins + i) * bins + j) * bins + k
    if sparse:
        occupied, targets = targets.unique(return_inverse=True)
        return reduced(rows_at(feats, point), targets, len(occupied), mode)
    pooled = reduced(rows_at(feats, point), targets, len(boxes) * bins**3, mode)
    return pooled.view(len(boxes), bins, bins, bins, -1).movedim(4, 1)


def roipoint_pool3d(
    points: Tensor, feats: Tensor, boxes: Tensor, slots: int
) -> tuple[Tensor, Tensor]:
    owner, point, _ = box_members(points, boxes)
    starts = torch.searchsorted(owner, torch.arange(len(boxes) + 1, device=boxes.device))[:, None]
    counts = starts.diff(dim=0)
    turns = torch.arange(slots, device=boxes.device) % counts.clamp(min=1)
    rows, filled = point[(starts[:-1] + turns).clamp(max=len(point) - 1)], counts[..., None] > 0
    return rows_at(points.flatten(0, 1), rows) * filled, rows_at(feats, rows) * filled


def voxel_query(
    x: ts3.SparseTensor, query: Tensor, batch: Tensor, size: Tensor, low: Tensor, radius: float
) -> Tensor:
    """With k = 16 and a window of 4. `size` and `low` are float64."""
    numbers = nn.functional.pad(row_numbers(x), [9] * 6, value=-1)
    strides, limit = batch.new_tensor(numbers.stride()), batch.new_tensor(numbers.shape[1:]) - 5
    position = (query - low) / size
    centre = ((position.floor().long() + 9).clamp(min=4).minimum(limit) * strides[1:]).sum(1)
    steps = torch.arange(-4, 5, device=query.device)
    window = (torch.cartesian_prod(steps, steps, steps).flip(1) * strides[1:]).sum(1)
    rows = numbers.flatten()[(centre + batch * strides[0]).int()[:, None] + window.int()]
    dx, dy, dz = (((0.5 - position % 1)[..., None] + steps) * size[:, None]).float().unbind(1)
    distance = dz[:, :, None, None] ** 2 + dy[:, None, :, None] ** 2 + dx[:, None, None] ** 2
    hits = (rows >= 0) & (distance.flatten(1) <= radius**2)
    ranks = torch.arange(1, 17, dtype=torch.int32, device=query.device).repeat(len(query), 1)
    places = torch.searchsorted(hits.cumsum(1, dtype=torch.int32), ranks)
    places = places.where(places < len(window), places[:, :1])
    return rows.gather(1, places.clamp(max=len(window) - 1)).where(places < len(window), -1).long()


def roi_grid_pool(
    pool: spnn.RoIGridPool,
    levels: Sequence[ts3.SparseTensor],
    boxes: Tensor,
    box_batch: Tensor,
    voxel_size: Tensor,
    low: Tensor,
) -> Tensor:
    query = F.roi_grid_points(boxes, pool.grid_size).view(-1, 3)  # plain PyTorch too
    batch = box_batch.repeat_interleave(math.prod(pool.grid_size))
    feats, offsets = [], []
    for level, x in enumerate(levels):
        size = voxel_size * float(x.stride[0])
        rows = voxel_query(x, query, batch, size, low, pool.radii[level])
        found = rows[..., None] >= 0
        rows = rows % len(x.feats)
        projected = pool.feature_norms[level](pool.feature_linears[level](x.feats))
        feats.append(rows_at(projected, rows) * found)
        centres = ((x.coords[:, 1:] + 0.5) * size + low).float()
        offset = (rows_at(centres, rows) - query[:, None]) * found
        offsets.append(offset @ pool.offset_weight[level].t())
    encoded = pool.offset_norm(torch.cat(offsets, 2).flatten(0, 1)).view(len(query), pool.k, -1)
    pooled = (torch.cat(feats, 2) + encoded).max(1).values.relu()
    out = pool.out_norm(pooled @ torch.block_diag(*pool.out_weight).t()).relu()
    return out.view(len(boxes), *pool.grid_size, -1).movedim(4, 1)
