"""Scores for completed point clouds."""

import math

import torch
from torch import Tensor

from .._checks import as_real
from ..nn.functional.points._clouds import Clouds, as_pair, reduced
from ..nn.functional.points.chamfer import nearest_points

__all__ = ["f_score"]


@torch.no_grad()
def f_score(
    x: Tensor,
    y: Tensor,
    threshold: float = 0.01,
    *,
    reduction: str = "mean",
    x_lengths: Tensor | None = None,
    y_lengths: Tensor | None = None,
) -> Tensor:
    """The harmonic mean of precision and recall for each pair of clouds, reduced over the batch.

    Precision is the share of x that is closer than `threshold` to y, and recall the reverse.

    Args:
        x, y, reduction, x_lengths, y_lengths: as for `chamfer_distance`.
        threshold: a Euclidean distance in the clouds' own units.

    Returns:
        A scalar, or `[B]` without reduction. A pair with an empty cloud scores 0, and one with a
        non-finite point NaN.
    """
    limit = as_real("threshold", threshold, 0)
    first, second = as_pair(x, y, x_lengths, y_lengths)
    dist1, _, dist2, _ = nearest_points(first, second)

    def share(distances: Tensor, clouds: Clouds) -> Tensor:
        hits = ((distances.sqrt() < limit) & clouds.mask()).sum(1).to(distances.dtype)
        return (hits / clouds.counts().clamp(min=1)).masked_fill(distances.isnan().any(1), math.nan)

    precision, recall = share(dist1, first), share(dist2, second)
    total = precision + recall
    return reduced(torch.where(total == 0, 0, 2 * precision * recall / total), reduction, first)
