"""`pointnet2_stack_cuda`: flat clouds `[P, 3]`, with the number of rows in each sample."""

import torch
from torch import Tensor

from ....backend import widened
from ....backend.table_query import table_query
from ....nn import functional as F
from ....nn.functional._links import Links
from ..._unsupported import unsupported
from .._points import batch_of, sample_flat
from .batch import farthest_point_sampling_wrapper, furthest_point_sampling_wrapper

__all__ = [
    "ball_query_wrapper",
    "farthest_point_sampling_wrapper",
    "furthest_point_sampling_wrapper",
    "group_points_grad_wrapper",
    "group_points_wrapper",
    "query_stacked_local_neighbor_idxs_wrapper_stack",
    "query_three_nn_by_stacked_local_idxs_wrapper_stack",
    "stack_farthest_point_sampling_wrapper",
    "three_interpolate_grad_wrapper",
    "three_interpolate_wrapper",
    "three_nn_wrapper",
    "vector_pool_grad_wrapper",
    "vector_pool_wrapper",
    "voxel_query_wrapper",
]


def ball_query_wrapper(
    b: int,
    m: int,
    radius: float,
    k: int,
    new_xyz: Tensor,
    new_counts: Tensor,
    xyz: Tensor,
    counts: Tensor,
    idx: Tensor,
) -> None:
    """Indices count from the start of the sample."""
    batches = {"query_batch": _batch(new_counts, new_xyz), "x_batch": _batch(counts, xyz)}
    rows = F.ball_query(new_xyz, xyz, radius, k, **batches).indices
    _fill_balls(idx, torch.where(rows >= 0, rows - _starts(counts, new_counts, m), -1))


def voxel_query_wrapper(
    m: int,
    depth: int,
    height: int,
    width: int,
    k: int,
    radius: float,
    z_range: int,
    y_range: int,
    x_range: int,
    new_xyz: Tensor,
    xyz: Tensor,
    new_coords: Tensor,
    point_indices: Tensor,
    idx: Tensor,
) -> None:
    """Indices are rows of `xyz`. `point_indices` has each voxel's row, as `[B, Z, Y, X]`."""
    points = widened(xyz.detach())
    queries, window = new_xyz.detach().to(points.dtype), (z_range, y_range, x_range)
    table, cells = point_indices.int(), new_coords.int()
    _fill_balls(idx, table_query(table, points, queries, cells, window, float(radius), k))


def stack_farthest_point_sampling_wrapper(
    xyz: Tensor, temp: Tensor, counts: Tensor, idx: Tensor, wanted: Tensor
) -> None:
    idx.copy_(sample_flat(xyz, counts.cumsum(0), wanted))


@torch.no_grad()
def group_points_wrapper(
    b: int,
    m: int,
    c: int,
    k: int,
    feats: Tensor,
    counts: Tensor,
    idx: Tensor,
    idx_counts: Tensor,
    out: Tensor,
) -> None:
    """Fills `[M, C, k]`."""
    out.copy_(_groups(idx, idx_counts, counts, len(feats)).gather(feats).view(m, k, c).mT)


@torch.no_grad()
def group_points_grad_wrapper(
    b: int,
    m: int,
    c: int,
    n: int,
    k: int,
    grad_out: Tensor,
    idx: Tensor,
    idx_counts: Tensor,
    counts: Tensor,
    grad_feats: Tensor,
) -> None:
    # Every empty ball names its sample's first row, so the lists are too uneven for `Links`.
    if n:
        rows = _groups(idx, idx_counts, counts, n).members[:, 0].clamp(0, n - 1)
        grad_feats.index_add_(0, rows, grad_out.mT.reshape(m * k, c).to(grad_feats.dtype))


def three_nn_wrapper(
    unknown: Tensor,
    unknown_counts: Tensor,
    known: Tensor,
    known_counts: Tensor,
    dist2: Tensor,
    idx: Tensor,
) -> None:
    """Indices are rows of `known`. A missing neighbour is the sample's first, infinitely far."""
    query_batch, x_batch = _batch(unknown_counts, unknown), _batch(known_counts, known)
    found = F.knn(unknown.detach(), known.detach(), 3, query_batch=query_batch, x_batch=x_batch)
    dist2.copy_(found.distances)
    firsts = _starts(known_counts, unknown_counts, len(unknown))
    idx.copy_(found.indices.where(found.indices >= 0, firsts))


@torch.no_grad()
def three_interpolate_wrapper(feats: Tensor, idx: Tensor, weight: Tensor, out: Tensor) -> None:
    out.copy_(Links(idx.long(), len(feats), weight).gather(feats))


@torch.no_grad()
def three_interpolate_grad_wrapper(
    grad_out: Tensor, idx: Tensor, weight: Tensor, grad_feats: Tensor
) -> None:
    grad_feats += Links(idx.long(), len(grad_feats), weight).scatter(grad_out)


vector_pool_wrapper = vector_pool_grad_wrapper = unsupported(
    "PV-RCNN++'s vector pooling",
    "use StackSAModuleMSG, or build OpenPCDet's extensions and leave 'pcdet' out of the stand-ins",
)
query_stacked_local_neighbor_idxs_wrapper_stack = vector_pool_wrapper
query_three_nn_by_stacked_local_idxs_wrapper_stack = vector_pool_wrapper


def _batch(counts: Tensor, points: Tensor) -> Tensor:
    return batch_of(counts.cumsum(0), len(points))


def _starts(counts: Tensor, query_counts: Tensor, queries: int) -> Tensor:
    """`[queries, 1]`: the first row of each query's sample, among the points that `counts` has."""
    return (counts.cumsum(0) - counts)[batch_of(query_counts.cumsum(0), queries), None]


def _groups(idx: Tensor, idx_counts: Tensor, counts: Tensor, rows: int) -> Links:
    return Links((idx + _starts(counts, idx_counts, len(idx))).view(-1, 1), rows)


def _fill_balls(idx: Tensor, rows: Tensor) -> None:
    """An empty ball is -1 and then zeros."""
    idx.copy_(rows)
    idx[:, 1:].clamp_(min=0)
