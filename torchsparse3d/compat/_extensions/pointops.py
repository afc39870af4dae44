"""Pointcept's `pointops`. Clouds are flat, and an offset is the row at which a sample ends."""

import torch
from torch import Tensor

from ...nn import functional as F
from ...nn.functional.points.search import Neighbors
from .._unsupported import unsupported
from ._points import batch_of, sample_flat

__all__ = [
    "aggregation",
    "attention_fusion_step",
    "attention_relation_step",
    "ball_query",
    "ball_query_and_group",
    "batch2offset",
    "farthest_point_sampling",
    "grouping",
    "grouping2",
    "interpolation",
    "interpolation2",
    "knn_query",
    "knn_query_and_group",
    "offset2batch",
    "query_and_group",
    "random_ball_query",
    "subtraction",
]

_MISSING = 1e5  # the distance beside index -1


def offset2batch(offset: Tensor) -> Tensor:
    return batch_of(offset, int(offset[-1]))


def batch2offset(batch: Tensor) -> Tensor:
    return batch.bincount().cumsum(0).int()


def farthest_point_sampling(xyz: Tensor, offset: Tensor, new_offset: Tensor) -> Tensor:
    return sample_flat(xyz, offset, new_offset.diff(prepend=new_offset.new_zeros(1))).int()


def knn_query(
    nsample: int,
    xyz: Tensor,
    offset: Tensor,
    new_xyz: Tensor | None = None,
    new_offset: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """int32 rows and Euclidean distances, nearest first."""
    return _as_results(*_nearest(nsample, xyz, offset, new_xyz, new_offset))


def ball_query(
    nsample: int,
    max_radius: float,
    min_radius: float,
    xyz: Tensor,
    offset: Tensor,
    new_xyz: Tensor | None = None,
    new_offset: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The points in a shell, nearest first; of more than `nsample`, at even steps of that order."""
    squares, rows = _shell(nsample, max_radius, min_radius, xyz, offset, new_xyz, new_offset)
    steps = ((rows >= 0).sum(1, keepdim=True) / nsample).clamp(min=1)
    ranks = (steps * torch.arange(nsample, device=xyz.device)).long()
    columns = (rows < 0).byte().argsort(dim=1, stable=True).gather(1, ranks)
    return _as_results(squares.gather(1, columns), rows.gather(1, columns))


def random_ball_query(
    nsample: int,
    max_radius: float,
    min_radius: float,
    xyz: Tensor,
    offset: Tensor,
    new_xyz: Tensor | None = None,
    new_offset: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The first points in a shell, in one random order of the cloud."""
    squares, rows = _shell(nsample, max_radius, min_radius, xyz, offset, new_xyz, new_offset)
    turns = torch.cat([torch.randperm(len(xyz), device=xyz.device), rows.new_full((1,), len(xyz))])
    columns = turns[rows].topk(nsample, largest=False).indices
    return _as_results(squares.gather(1, columns), rows.gather(1, columns))


def grouping(
    idx: Tensor, feat: Tensor, xyz: Tensor, new_xyz: Tensor | None = None, with_xyz: bool = False
) -> Tensor:
    """`[Q, K, C]` in float32 or wider, after the offsets if `with_xyz`. Index -1 gives zeros."""
    grouped = grouping2(feat, idx)
    if not with_xyz:
        return grouped
    offsets = grouping2(xyz, idx) - (xyz if new_xyz is None else new_xyz)[:, None]
    return torch.cat([offsets * (idx >= 0)[..., None], grouped], 2)


def grouping2(input: Tensor, idx: Tensor) -> Tensor:
    return F.gather_points(input.to(torch.promote_types(input.dtype, torch.float32)), idx)


def knn_query_and_group(
    feat: Tensor,
    xyz: Tensor,
    offset: Tensor | None = None,
    new_xyz: Tensor | None = None,
    new_offset: Tensor | None = None,
    idx: Tensor | None = None,
    nsample: int | None = None,
    with_xyz: bool = False,
) -> tuple[Tensor, Tensor]:
    if idx is None:
        if nsample is None or offset is None:
            raise ValueError("without idx, nsample and offset must be given")
        idx, _ = knn_query(nsample, xyz, offset, new_xyz, new_offset)
    return grouping(idx, feat, xyz, new_xyz, with_xyz), idx


def ball_query_and_group(
    feat: Tensor,
    xyz: Tensor,
    offset: Tensor | None = None,
    new_xyz: Tensor | None = None,
    new_offset: Tensor | None = None,
    idx: Tensor | None = None,
    max_radio: float | None = None,
    min_radio: float = 0,
    nsample: int | None = None,
    with_xyz: bool = False,
) -> tuple[Tensor, Tensor]:
    if idx is None:
        if nsample is None or offset is None or max_radio is None:
            raise ValueError("without idx, nsample, offset and max_radio must be given")
        idx, _ = ball_query(nsample, max_radio, min_radio, xyz, offset, new_xyz, new_offset)
    return grouping(idx, feat, xyz, new_xyz, with_xyz), idx


def interpolation(
    xyz: Tensor, new_xyz: Tensor, feat: Tensor, offset: Tensor, new_offset: Tensor, k: int = 3
) -> Tensor:
    """The features of the k nearest points, weighted by inverse distance; float32 or wider."""
    rows, distances = knn_query(k, xyz, offset, new_xyz, new_offset)
    weights = 1 / (distances + 1e-8)
    wide = feat.to(torch.promote_types(feat.dtype, torch.float32))
    return F.interpolate_points(wide, rows, weights / weights.sum(1, keepdim=True))


interpolation2 = interpolation

_ADVICE = "write it with knn_query and grouping, as Pointcept's own models do"
aggregation = unsupported("pointops.aggregation", _ADVICE)
attention_fusion_step = unsupported("pointops.attention_fusion_step", _ADVICE)
attention_relation_step = unsupported("pointops.attention_relation_step", _ADVICE)
query_and_group = unsupported("pointops.query_and_group", "use knn_query_and_group")
subtraction = unsupported("pointops.subtraction", _ADVICE)


def _nearest(
    k: int, xyz: Tensor, offset: Tensor, new_xyz: Tensor | None, new_offset: Tensor | None
) -> Neighbors:
    batch = batch_of(offset, xyz.shape[0])
    if new_xyz is None or new_offset is None:
        new_xyz, new_batch = xyz, batch
    else:
        new_batch = batch_of(new_offset, new_xyz.shape[0])
    return F.knn(new_xyz.detach(), xyz.detach(), k, query_batch=new_batch, x_batch=batch)


def _shell(
    k: int,
    outer: float,
    inner: float,
    xyz: Tensor,
    offset: Tensor,
    new_xyz: Tensor | None,
    new_offset: Tensor | None,
) -> Neighbors:
    """At least k neighbours, enough to fill every ball, with row -1 for those outside the shell."""
    if not inner < outer:
        raise ValueError(f"min_radius must be below max_radius, got {inner} and {outer}")
    while True:
        squares, rows = _nearest(k, xyz, offset, new_xyz, new_offset)
        if not (squares[:, -1] < outer**2).any():
            break
        k *= 2
    inside = (squares <= 1e-5) | ((squares >= inner**2) & (squares < outer**2))
    return Neighbors(squares, rows.where(inside, -1))


def _as_results(squares: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    return rows.int(), squares.sqrt().where(rows >= 0, _MISSING)
