"""Finding points: the k nearest, those in a ball, and an even sample."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...._checks import INTEGERS, as_int, as_real, check_fits_in_memory, check_tensor
from ...._eager import never_compiled
from ....backend import points as backend
from .._amp import wants_grad
from ._clouds import MAX_POINTS, Clouds, as_clouds, as_flat, as_search, check_flat
from ._flat import sample_count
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
    query_batch: Tensor | None = None,
    x_batch: Tensor | None = None,
) -> Neighbors:
    """The exact k nearest points of x for each query: squared distances and indices, nearest first.

    Ties go to the lowest index. The index is -1 for a padding query (distance 0), a non-finite one
    (NaN), and where x has too few finite points (inf). Gradients reach both clouds.

    Args:
        query: `[B, Q, D]`, or one cloud `[Q, D]`.
        x: `[B, N, D]` or `[N, D]`.
        query_lengths, x_lengths: `[B]`, how many leading points of each cloud are real.
        query_batch, x_batch: `[Q]` and `[N]`, sorted: each point's sample, for flat clouds `[Q, D]`
            and `[N, D]`. The results are then `[Q, k]`, and the indices are rows of x.

    Returns:
        `distances` and `indices`, each `[B, Q, k]`.

    Example:
        >>> distances, indices = F.knn(torch.zeros(1, 3), torch.tensor([[3.0, 0, 0], [0, 2, 0]]), 2)
        >>> distances.tolist(), indices.tolist()
        ([[4.0, 9.0]], [[1, 0]])
    """
    queries, points = as_search(query, x, query_lengths, x_lengths, query_batch, x_batch)
    distances, indices = nearest_k(queries, points, _checked_k(k, queries, "knn"))
    if wants_grad(query, x):
        offsets = queries.points[:, :, None] - gather_rows(points.points, indices)
        found = (indices >= 0) & distances.isfinite()
        again = torch.where(found[..., None], offsets, 0).square().sum(3)
        # The search's own values, with the formula's gradient.
        distances = distances + (again - again.detach())
    return Neighbors(queries.as_given(distances), queries.as_given(points.rows(indices)))


def ball_query(
    query: Tensor,
    x: Tensor,
    radius: float,
    k: int,
    *,
    query_lengths: Tensor | None = None,
    x_lengths: Tensor | None = None,
    query_batch: Tensor | None = None,
    x_batch: Tensor | None = None,
) -> Balls:
    """The first k points of x, in index order, that are closer than `radius` to each query.

    Args:
        query, x, query_lengths, x_lengths, query_batch, x_batch: as for `knn`.

    Returns:
        `indices` `[B, Q, k]` and `counts` `[B, Q]`. As in PointNet++, the slots that are left
        repeat the first hit. An empty ball is all -1.
    """
    queries, points = as_search(query, x, query_lengths, x_lengths, query_batch, x_batch)
    indices, counts = backend.ball_query(
        queries.points.detach(),
        points.points.detach(),
        queries.lengths,
        points.lengths,
        as_real("radius", radius, 0),
        _checked_k(k, queries, "ball_query"),
    )
    return Balls(queries.as_given(points.rows(indices)), queries.as_given(counts))


def farthest_point_sample(
    x: Tensor, k: int | Tensor, *, lengths: Tensor | None = None, batch: Tensor | None = None
) -> Tensor:
    """Chooses point 0, then each time the point farthest from all those chosen.

    Ties go to the lowest index. No point is chosen twice, and non-finite points are skipped.

    Args:
        x: `[B, N, D]`, or one cloud `[N, D]`, which gives `[k]`.
        lengths: `[B]`, how many leading points of each cloud are real.
        batch: `[N]`, sorted: each point's sample, for a flat x `[N, D]`. k may then be `[B]`, and
            the result is `[sum of k]`: rows of x, sample after sample.

    Returns:
        int64 `[B, k]`. Once a cloud has run out, the rest is -1.

    Example:
        >>> F.farthest_point_sample(torch.tensor([[0.0, 0, 0], [1, 0, 0], [9, 0, 0]]), 4).tolist()
        [0, 2, 1, -1]
    """
    if batch is not None:
        check_flat("x", x, lengths, "")
        return _sample_flat(x, k, batch)
    clouds = as_clouds("x", x, lengths, "lengths")
    k = as_int("k", k, 0, MAX_POINTS)
    check_fits_in_memory("farthest_point_sample", clouds.points.shape[0] * k * 8, x.device)
    return clouds.as_given(backend.farthest_point_sample(clouds.points.detach(), clouds.lengths, k))


@never_compiled
def _sample_flat(x: Tensor, k: int | Tensor, batch: Tensor) -> Tensor:
    count = sample_count("batch", batch, x)
    wanted = None
    if isinstance(k, Sequence) or (isinstance(k, Tensor) and k.dim() > 0):
        wanted = torch.as_tensor(k, device=x.device)
        check_tensor("k", wanted, ("B",), INTEGERS)
        sizes = [as_int("k", size, 0, MAX_POINTS) for size in wanted.tolist()]
        if len(sizes) < count:
            raise ValueError(f"k must have a number for each of {count} samples, got {len(sizes)}")
        count, k = len(sizes), max(sizes, default=0)
    clouds = as_flat(as_clouds("x", x.detach(), None, ""), batch, count)
    rows = clouds.rows(farthest_point_sample(clouds.points, k, lengths=clouds.lengths))
    if wanted is None:
        return rows.flatten()
    return rows[torch.arange(rows.shape[1], device=x.device) < wanted[:, None]]


def nearest_k(queries: Clouds, points: Clouds, k: int) -> tuple[Tensor, Tensor]:
    return backend.knn(
        queries.points.detach(), points.points.detach(), queries.lengths, points.lengths, k
    )


def _checked_k(k: int, queries: Clouds, what: str) -> int:
    k = as_int("k", k, 1, MAX_POINTS)
    count, size, _ = queries.points.shape
    check_fits_in_memory(f"{what} with k={k}", count * size * k * 12, queries.points.device)
    return k
