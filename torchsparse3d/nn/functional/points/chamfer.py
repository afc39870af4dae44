"""Nearest-point distances between two clouds, and the losses made from them."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...._checks import as_real, check_choice
from ....backend import points as backend
from .._amp import amp_function, wants_grad
from ._clouds import REDUCTIONS, Clouds, as_pair, reduced

KINDS = ("l2", "l1")


class NearestPoints(NamedTuple):
    dist1: Tensor  # [B, N]: the squared distance from each point of x to the nearest of y
    idx1: Tensor  # [B, N]: that point's index in y
    dist2: Tensor  # [B, M]: the same from y to x
    idx2: Tensor  # [B, M]


def nn_distance(
    x: Tensor, y: Tensor, *, x_lengths: Tensor | None = None, y_lengths: Tensor | None = None
) -> NearestPoints:
    """The exact squared distance to the nearest point of the other cloud, and its index, both ways.

    Ties go to the lowest index. The index is -1 for padding (distance 0), for a point without a
    neighbour (inf) and for a non-finite point (NaN), which is also nobody's neighbour.

    Args:
        x: `[B, N, D]`, or one cloud `[N, D]`. 16-bit clouds are measured in float32.
        y: `[B, M, D]` or `[M, D]`.
        x_lengths, y_lengths: `[B]`, how many leading points of each cloud are real.

    Returns:
        `dist1` and `idx1` `[B, N]` for the points of x, and `dist2` and `idx2` `[B, M]` for y's.
    """
    first, second = as_pair(x, y, x_lengths, y_lengths)
    nearest = nearest_points(first, second)
    return nearest if first.batched else NearestPoints(*[part[0] for part in nearest])


def chamfer_distance(
    x: Tensor,
    y: Tensor,
    *,
    kind: str = "l2",
    reduction: str = "mean",
    x_lengths: Tensor | None = None,
    y_lengths: Tensor | None = None,
) -> Tensor:
    """The chamfer distance of each pair of clouds, reduced over the batch.

    A pair with an empty cloud is inf and has no gradient. Clouds are as for `nn_distance`.

    Args:
        kind: "l2" adds the two directions' mean squared distances (CD-L2). "l1" is half the sum of
            their mean Euclidean distances (CD-L1).
        reduction: "mean", "sum" or "none".

    Returns:
        A scalar, or `[B]` without reduction.

    Example:
        >>> x, y = torch.tensor([[0.0, 0, 0]]), torch.tensor([[3.0, 4, 0]])
        >>> F.chamfer_distance(x, y).item(), F.chamfer_distance(x, y, kind="l1").item()
        (50.0, 5.0)
    """
    check_choice("kind", kind, KINDS)
    check_choice("reduction", reduction, REDUCTIONS)
    first, second = as_pair(x, y, x_lengths, y_lengths)
    options = (kind == "l1", reduction if first.batched else "sum")
    arguments = (first.points, second.points, first.lengths, second.lengths, *options)
    return _chamfer(*arguments) if wants_grad(x, y) else backend.chamfer_distance(*arguments)[0]


def density_aware_chamfer(
    x: Tensor,
    y: Tensor,
    *,
    alpha: float = 1000.0,
    count_power: float = 1.0,
    reduction: str = "mean",
    x_lengths: Tensor | None = None,
    y_lengths: Tensor | None = None,
) -> Tensor:
    """The density-aware chamfer distance (Wu et al., 2021), which also penalises uneven clouds.

    A point at squared distance d from a neighbour that n points share costs
    `1 - exp(-alpha * d) * ratio / (n ** count_power + 1e-6)`, where `ratio` is its cloud's size
    over the other's. Costs are averaged over each cloud, then over the two.

    Args:
        x, y, reduction, x_lengths, y_lengths: as for `chamfer_distance`.

    Returns:
        A scalar, or `[B]` without reduction.
    """
    alpha, count_power = as_real("alpha", alpha, 0), as_real("count_power", count_power, 0, 100)
    first, second = as_pair(x, y, x_lengths, y_lengths)
    dist1, idx1, dist2, idx2 = nearest_points(first, second)

    def mean_reward(distances: Tensor, indices: Tensor, other: Clouds) -> Tensor:
        slots = indices + 1  # slot 0 takes the points without a neighbour
        tally = indices.new_zeros(indices.shape[0], other.points.shape[1] + 1)
        shared = tally.scatter_add(1, slots, torch.ones_like(slots)).gather(1, slots)
        weights = (indices >= 0) / (shared.to(distances.dtype) ** count_power + 1e-6)
        return (torch.exp(-alpha * distances) * weights).sum(1) / other.counts().clamp(min=1)

    values = 1 - (mean_reward(dist1, idx1, second) + mean_reward(dist2, idx2, first)) / 2
    empty = (first.counts() == 0) | (second.counts() == 0)
    return reduced(values.masked_fill(empty, math.inf), reduction, first)


def nearest_points(x: Clouds, y: Clouds) -> NearestPoints:
    search = _nn_distance if wants_grad(x.points, y.points) else backend.nn_distance
    return NearestPoints(*search(x.points, y.points, x.lengths, y.lengths))


def _refuse_second_derivative() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "nn_distance and the chamfer losses have no second derivative, so they cannot be "
            "differentiated with create_graph=True; the distances of knn(x, y, 1) can"
        )


class _NnDistance:
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, y: Tensor, x_lengths: Tensor | None, y_lengths: Tensor | None
    ) -> tuple[Tensor, ...]:
        dist1, idx1, dist2, idx2 = backend.nn_distance(x, y, x_lengths, y_lengths)
        ctx.save_for_backward(x, y, x_lengths, y_lengths, idx1, idx2)
        ctx.mark_non_differentiable(idx1, idx2)
        return dist1, idx1, dist2, idx2

    @staticmethod
    def backward(ctx: Any, grad1: Tensor, _1: Any, grad2: Tensor, _2: Any) -> tuple[Any, ...]:
        _refuse_second_derivative()
        arguments = (*ctx.saved_tensors, grad1, grad2)
        return *backend.nn_distance_backward(*arguments), None, None


class _Chamfer:
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        y: Tensor,
        x_lengths: Tensor | None,
        y_lengths: Tensor | None,
        euclidean: bool,
        reduction: str,
    ) -> Tensor:
        value, indices = backend.chamfer_distance(x, y, x_lengths, y_lengths, euclidean, reduction)
        ctx.save_for_backward(x, y, x_lengths, y_lengths, indices)
        ctx.options = euclidean, reduction
        return value

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        _refuse_second_derivative()
        arguments: tuple[Any, ...] = (*ctx.saved_tensors, grad, *ctx.options)
        return *backend.chamfer_distance_backward(*arguments), None, None, None, None


_nn_distance = amp_function(_NnDistance)
_chamfer = amp_function(_Chamfer)
