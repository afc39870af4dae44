"""Finding points: the k nearest, those in a ball, and an even sample."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...._checks import as_int, as_real, check_fits_in_memory
from ....backend import points as backend
from .._amp import wants_grad
from ._clouds import MAX_POINTS, Clouds, as_clouds, as_pair
from ._rows import gather_rows


class Neighbors(NamedTuple):
    distances: Tensor  # [B, Q, k], squared, nearest first
    indices: Tensor  # [B, Q, k]


class Balls(NamedTuple):
    indices: Tensor  # [B, Q, k]
    counts: Tensor  # [B, Q]: how many of the k are distinct hits


def knn(
    query: Tensor,
    x: Tensor,
    k: int,
    *,
    query_lengths: Tensor | None = None,
    x_lengths: Tensor | None = None,
) -> Neighbors:
    """The exact k nearest points of x for each query: squared distances and indices, nearest first.

    Ties go to the lowest index. The index is -1 for a padding query (distance 0), a non-finite one
    (NaN), and where x has too few finite points (inf). Gradients reach both clouds.

    Args:
        query: `[B, Q, D]`, or one cloud `[Q, D]`.
        x: `[B, N, D]` or `[N, D]`.
        query_lengths, x_lengths: `[B]`, how many leading points of each cloud are real.
    """
    queries, points = as_pair(query, x, query_lengths, x_lengths, ("query", "x"))
    distances, indices = nearest_k(queries, points, _checked_k(k, queries, "knn"))
    if wants_grad(query, x):
        offsets = queries.points[:, :, None] - gather_rows(points.points, indices)
        found = (indices >= 0) & distances.isfinite()
        again = torch.where(found[..., None], offsets, 0).square().sum(3)
        # The search's own values, with the formula's gradient.
        distances = distances + (again - again.detach())
    return Neighbors(queries.as_given(distances), queries.as_given(indices))


def ball_query(
    query: Tensor,
    x: Tensor,
    radius: float,
    k: int,
    *,
    query_lengths: Tensor | None = None,
    x_lengths: Tensor | None = None,
) -> Balls:
    """The first k points of x, in index order, that are closer than `radius` to each query.

    As in PointNet++, the slots that are left repeat the first hit. An empty ball is all -1. Clouds
    are as for `knn`.
    """
    queries, points = as_pair(query, x, query_lengths, x_lengths, ("query", "x"))
    indices, counts = backend.ball_query(
        queries.points.detach(),
        points.points.detach(),
        queries.lengths,
        points.lengths,
        as_real("radius", radius, 0),
        _checked_k(k, queries, "ball_query"),
    )
    return Balls(queries.as_given(indices), queries.as_given(counts))


def farthest_point_sample(x: Tensor, k: int, *, lengths: Tensor | None = None) -> Tensor:
    """int64 `[B, k]`: point 0, then each time the point farthest from all those chosen.

    Ties go to the lowest index. No point is chosen twice and non-finite points are skipped; once a
    cloud has run out, the rest is -1.

    Args:
        x: `[B, N, D]`, or one cloud `[N, D]`, which gives `[k]`.
        lengths: `[B]`, how many leading points of each cloud are real.
    """
    clouds = as_clouds("x", x, lengths, "lengths")
    k = as_int("k", k, 0, MAX_POINTS)
    check_fits_in_memory("farthest_point_sample", clouds.points.shape[0] * k * 8, x.device)
    return clouds.as_given(backend.farthest_point_sample(clouds.points.detach(), clouds.lengths, k))


def nearest_k(queries: Clouds, points: Clouds, k: int) -> tuple[Tensor, Tensor]:
    return backend.knn(
        queries.points.detach(), points.points.detach(), queries.lengths, points.lengths, k
    )


def _checked_k(k: int, queries: Clouds, what: str) -> int:
    k = as_int("k", k, 1, MAX_POINTS)
    count, size, _ = queries.points.shape
    check_fits_in_memory(f"{what} with k={k}", count * size * k * 12, queries.points.device)
    return k
