"""Transport between the pairs of two padded batches (csrc/transport).

Clouds are float32 or float64 `[B, N, D]` and `[B, M, D]`, and lengths are int64 `[B]`. Each
operator returns the pairs' distances with their gradients, for the plan held fixed.
"""

import torch
from torch import Tensor

from .._eager import is_captured
from .._warn import warn
from ._native import kernels
from ._registry import operator

MAX_CERTIFIED_POINTS = 2**16


def _contiguous(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


def _empty_soft(
    x: Tensor,
    y: Tensor,
    x_lengths: Tensor | None,
    y_lengths: Tensor | None,
    for_x: bool,
    for_y: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    return (
        x.new_empty(x.shape[0]),
        x.new_empty(x.shape if for_x else 0),
        y.new_empty(y.shape if for_y else 0),
    )


@operator(fake=_empty_soft)
def approxmatch(
    x: Tensor,
    y: Tensor,
    x_lengths: Tensor | None,
    y_lengths: Tensor | None,
    for_x: bool,
    for_y: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """A gradient that is not asked for comes back empty."""
    distance, x_grad, y_grad = _empty_soft(x, y, x_lengths, y_lengths, for_x, for_y)
    inputs = _contiguous(x, y, x_lengths, y_lengths)
    grads = (x_grad if for_x else None, y_grad if for_y else None)
    kernels(x).approxmatch(*inputs, distance, *grads)
    return distance, x_grad, y_grad


def _empty_certified(
    x: Tensor,
    y: Tensor,
    x_lengths: Tensor | None,
    y_lengths: Tensor | None,
    tol: float,
    effort: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    pairs, points = x.shape[0], x.shape[1] + y.shape[1]
    return (
        x.new_empty(pairs),
        x.new_empty(x.shape),
        y.new_empty(y.shape),
        x.new_empty(pairs),
        x.new_empty(pairs, points, dtype=torch.int64),
        x.new_empty(pairs, points, dtype=torch.int64),
    )


@operator(fake=_empty_certified)
def certified_transport(
    x: Tensor,
    y: Tensor,
    x_lengths: Tensor | None,
    y_lengths: Tensor | None,
    tol: float,
    effort: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Also returns the lower bounds, and the plans as `partners` and `units`, both `[B, N + M]`.

    Each point of x, and then of y, exchanges `units / (n * m)` of the mass with a partner in the
    other cloud, or has the partner -1. `effort` is the most bids that a point gets.
    """
    results = _empty_certified(x, y, x_lengths, y_lengths, tol, effort)
    distance, _, _, lower_bound, _, _ = results
    inputs = _contiguous(x, y, x_lengths, y_lengths)
    unproved = x.new_empty(x.shape[0], dtype=torch.bool)
    kernels(x).certified_transport(*inputs, tol, effort, *results, unproved)
    # A graph that is being captured cannot read anything back.
    if not is_captured(x) and any(unproved.tolist()):
        excess = float((distance / lower_bound)[unproved].max()) - 1
        warn(
            f"earth_mover_distance could not prove tol={tol:g} for {int(unproved.sum())} of "
            f"{len(unproved)} pairs; their plans cost at most {excess:.2%} more than the optimum",
            RuntimeWarning,
        )
    return results
