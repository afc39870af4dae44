"""Moving features between the points of padded clouds."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...._checks import (
    FLOATS,
    INTEGERS,
    as_int,
    check_fits_in_memory,
    check_same_device,
    check_tensor,
)
from ....backend import widened
from ....backend.points import point_indices
from .._amp import wants_grad
from ._clouds import as_search
from ._rows import gather_rows, weighted_rows
from .search import nearest_k


class Padded(NamedTuple):
    padded: Tensor  # [B, N, C], where N is the largest length
    lengths: Tensor  # int64 [B]


def pad_points(points: Tensor, batch: Tensor, *, batch_size: int | None = None) -> Padded:
    """Turns a flat list of rows into a zero-padded batch. Each sample keeps its rows' order.

    Args:
        points: `[P, C]`: positions, features or both.
        batch: `[P]`, each row's sample, in any order.
        batch_size: counts empty samples at the end too.

    Returns:
        `padded` `[B, longest, C]` and `lengths` `[B]`.
    """
    check_tensor("points", points, ("P", "C"), FLOATS + INTEGERS)
    check_tensor("batch", batch, (points.shape[0],), INTEGERS)
    check_same_device(points=points, batch=batch)
    samples, order = batch.long().sort(stable=True)
    lowest, highest = samples[[0, -1]].tolist() if len(samples) else (0, -1)
    count = highest + 1 if batch_size is None else as_int("batch_size", batch_size, 0)
    if lowest < 0 or highest >= count:
        wanted = "not be negative" if lowest < 0 else f"be below batch_size {count}"
        raise ValueError(f"batch must {wanted}, got {lowest if lowest < 0 else highest}")
    check_fits_in_memory(f"pad_points for {count} samples", 24 * count, points.device)
    starts = torch.searchsorted(samples, torch.arange(count + 1, device=batch.device))
    lengths = starts[1:] - starts[:-1]
    shape = (count, int(lengths.max()) if count else 0, points.shape[1])
    check_fits_in_memory("pad_points", math.prod(shape) * points.element_size(), points.device)
    slots = torch.arange(len(samples), device=batch.device) - starts[samples]
    return Padded(points.new_zeros(shape).index_put((samples, slots), points[order]), lengths)


def gather_points(x: Tensor, indices: Tensor) -> Tensor:
    """Picks rows of each cloud.

    Args:
        x: `[B, N, C]` positions or features, or one cloud `[N, C]`.
        indices: `[B, ...]`, or `[...]` for one cloud, as the sampling and search functions give.

    Returns:
        `[B, ..., C]`: `out[b, ...] = x[b, indices[b, ...]]`, and 0 where the index is -1.
    """
    batched = not isinstance(x, Tensor) or x.dim() != 2
    check_tensor("x", x, ("B", "N", "C") if batched else ("N", "C"))
    free = ("K",) * (indices.dim() - batched) if isinstance(indices, Tensor) else ()
    check_tensor("indices", indices, (*x.shape[:-2], *free), INTEGERS)
    check_same_device(x=x, indices=indices)
    size_in_bytes = indices.numel() * x.shape[-1] * x.element_size()
    check_fits_in_memory("gather_points", size_in_bytes, x.device)
    indices = point_indices(indices, x.shape[-2])
    return gather_rows(x, indices) if batched else gather_rows(x[None], indices[None])[0]


def interpolate_points(feats: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
    """Weighted sums of points' features. Gradients reach `feats` and `weights`.

    Args:
        feats: `[B, N, C]`, or `[N, C]` for one cloud or flat clouds. The result has its dtype.
        indices: `[B, Q, K]` or `[Q, K]`, as `knn` gives them. An index of -1 adds nothing.
        weights: the same shape. They are not normalised.

    Returns:
        `[B, Q, C]`: the sum over k of `weights[b, q, k] * feats[b, indices[b, q, k]]`.
    """
    batched = not isinstance(feats, Tensor) or feats.dim() != 2
    check_tensor("feats", feats, ("B", "N", "C") if batched else ("N", "C"))
    check_tensor("indices", indices, (*feats.shape[:-2], "Q", "K"), INTEGERS)
    check_tensor("weights", weights, indices.shape)
    check_same_device(feats=feats, indices=indices, weights=weights)
    indices = point_indices(indices, feats.shape[-2])
    if not batched:
        feats, indices, weights = feats[None], indices[None], weights[None]
    if wants_grad(weights):  # their gradient needs the gathered rows
        terms = gather_rows(widened(feats), indices) * weights.where(indices >= 0, 0)[..., None]
        out = terms.sum(2).to(feats.dtype)
    else:
        out = weighted_rows(feats, indices, weights.detach())
    return out if batched else out[0]


def three_interpolate(
    query: Tensor,
    x: Tensor,
    feats: Tensor,
    *,
    query_lengths: Tensor | None = None,
    x_lengths: Tensor | None = None,
    query_batch: Tensor | None = None,
    x_batch: Tensor | None = None,
) -> Tensor:
    """The features of each query's three nearest points, weighted by inverse distance.

    Weights are `1 / (Euclidean distance + 1e-8)`, normalised. As in PointNet++, only `feats` gets a
    gradient.

    Args:
        query: `[B, Q, D]`, or one cloud `[Q, D]`.
        x: `[B, N, D]` or `[N, D]`.
        feats: `[B, N, C]` or `[N, C]`. The result has its dtype.
        query_batch, x_batch: for flat clouds, as in `knn`.

    Returns:
        `[B, Q, C]`. Padding and a query without any neighbour get 0, and a non-finite query NaN.
    """
    queries, points = as_search(query, x, query_lengths, x_lengths, query_batch, x_batch)
    check_tensor("feats", feats, (*x.shape[:-1], "C"))
    check_same_device(x=x, feats=feats)
    distances, indices = nearest_k(queries, points, 3)
    if points.layout is not None:  # back to one cloud, so that the features need no padding
        distances, indices = (queries.as_given(t)[None] for t in (distances, points.rows(indices)))
    weights = torch.where(indices >= 0, 1 / (distances.sqrt() + 1e-8), 0)
    weights = weights / weights.sum(2, keepdim=True)
    out = weighted_rows(feats if points.batched else feats[None], indices, weights)
    out = out.masked_fill(distances[..., :1].isnan(), math.nan)
    return out if points.batched else out[0]
