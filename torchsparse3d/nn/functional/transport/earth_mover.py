"""The earth mover's distance between point clouds."""

from typing import Any, Literal, NamedTuple, overload

import torch
from torch import Tensor

from ...._checks import as_real, check_choice
from ....backend.transport import MAX_CERTIFIED_POINTS, approxmatch, certified_transport
from .._amp import amp_function, wants_grad
from ..points._clouds import REDUCTIONS, as_pair, reduced

# The most bids that a point gets. At the default tolerance real shapes need 5 to 50.
_EFFORT = 1000


class EarthMoverMatching(NamedTuple):
    """A plan: in each pair, entry e moves `mass[e]` from `x[x_index[e]]` to `y[y_index[e]]`.

    Entries are sorted by (x_index, y_index), and unused ones come last, as (-1, -1, 0). For clouds
    of equal size `y_index` is therefore the permutation. `lower_bound` is never above the optimum,
    and is reduced over the batch as `distance` is. Only `distance` has a gradient.

    Attributes:
        distance, lower_bound: scalars, or `[B]` without reduction.
        x_index, y_index, mass: `[B, E]` for E entries a pair, or `[E]` for one pair.
    """

    distance: Tensor
    lower_bound: Tensor
    x_index: Tensor
    y_index: Tensor
    mass: Tensor


class _EarthMoverDistance:
    """The kernels give the gradients with the distances, so backward only scales them."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, y: Tensor, distance: Tensor, x_grad: Tensor, y_grad: Tensor
    ) -> Tensor:
        ctx.save_for_backward(x_grad, y_grad)
        return distance.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "earth_mover_distance has no second derivative, so it cannot take create_graph=True"
            )
        x_grad, y_grad = ctx.saved_tensors
        scale = grad[:, None, None]
        return (
            x_grad * scale if ctx.needs_input_grad[0] else None,
            y_grad * scale if ctx.needs_input_grad[1] else None,
            None,
            None,
            None,
        )


_with_gradients = amp_function(_EarthMoverDistance)


def check_options(method: str, tol: float, reduction: str) -> None:
    check_choice("method", method, ("certified", "approxmatch"))
    check_choice("reduction", reduction, REDUCTIONS)
    as_real("tol", tol, 0, 1)


@overload
def earth_mover_distance(
    x: Tensor,
    y: Tensor,
    *,
    method: str = ...,
    tol: float = ...,
    reduction: str = ...,
    x_lengths: Tensor | None = ...,
    y_lengths: Tensor | None = ...,
    return_matching: Literal[False] = ...,
) -> Tensor: ...
@overload
def earth_mover_distance(
    x: Tensor,
    y: Tensor,
    *,
    method: str = ...,
    tol: float = ...,
    reduction: str = ...,
    x_lengths: Tensor | None = ...,
    y_lengths: Tensor | None = ...,
    return_matching: Literal[True],
) -> EarthMoverMatching: ...
def earth_mover_distance(
    x: Tensor,
    y: Tensor,
    *,
    method: str = "certified",
    tol: float = 0.01,
    reduction: str = "mean",
    x_lengths: Tensor | None = None,
    y_lengths: Tensor | None = None,
    return_matching: bool = False,
) -> Tensor | EarthMoverMatching:
    """The mean Euclidean distance that uniform mass travels from each cloud of x to that of y.

    Gradients reach both clouds, with the plan held fixed. A pair with an empty cloud is inf, and
    one with a NaN or infinite point is NaN. Results are float32, or float64 if a cloud is.

    Args:
        x: `[B, N, D]`, or `[N, D]` for one pair.
        y: `[B, M, D]`, or `[M, D]`.
        method: "certified" is the cost of a real plan, proved at most `1 + tol` times the optimum;
            it warns if it cannot prove that. "approxmatch" is the soft matching that papers report.
        tol: for "certified". With 0 the result is optimal, up to rounding.
        reduction: "mean", "sum" or "none", over the batch.
        x_lengths: `[B]`, the number of real points in each cloud of x. The rest are ignored.
        y_lengths: the same for y.
        return_matching: for "certified", return an `EarthMoverMatching`. It has N entries a pair if
            N = M and there are no lengths, and otherwise N + M - 1.

    Returns:
        A scalar, or `[B]` without reduction; with `return_matching`, an `EarthMoverMatching`.

    Example:
        >>> x, y = torch.tensor([[0.0, 0, 0], [1, 0, 0]]), torch.tensor([[1.0, 2, 0], [0, 2, 0]])
        >>> round(F.earth_mover_distance(x, y).item(), 3)
        2.0
    """
    check_options(method, tol, reduction)
    first, second = as_pair(x, y, x_lengths, y_lengths)
    xs, ys = first.points, second.points
    inputs = (xs.detach(), ys.detach(), first.lengths, second.lengths)
    if method == "approxmatch":
        if return_matching:
            raise ValueError("return_matching needs method='certified', got 'approxmatch'")
        distance, x_grad, y_grad = approxmatch(*inputs, wants_grad(xs), wants_grad(ys))
    else:
        if max(xs.shape[1], ys.shape[1]) > MAX_CERTIFIED_POINTS:
            raise ValueError(
                f"x and y must have at most {MAX_CERTIFIED_POINTS} points for method='certified', "
                f"got {xs.shape[1]} and {ys.shape[1]}: sample them with farthest_point_sample"
            )
        solution = certified_transport(*inputs, float(tol), _EFFORT)
        distance, x_grad, y_grad, lower_bound, partners, units = solution
    if wants_grad(xs, ys):
        distance = _with_gradients(xs, ys, distance, x_grad, y_grad)
    distance = reduced(distance, reduction, first)
    if not return_matching:
        return distance

    n, m = xs.shape[1], ys.shape[1]
    entries = n if n == m and x_lengths is None and y_lengths is None else max(n + m - 1, 0)
    plan = [first.as_given(part) for part in _sorted_plan(partners, units, n, entries, xs.dtype)]
    return EarthMoverMatching(distance, reduced(lower_bound, reduction, first), *plan)


def _sorted_plan(
    partners: Tensor, units: Tensor, n: int, entries: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    points = partners.shape[1]
    own = torch.arange(points, device=partners.device)
    keys = torch.where(own < n, own * points + partners, partners * points + own - n)
    keys, order = keys.masked_fill(partners < 0, points * points).sort(dim=1)
    keys, units = keys[:, :entries], units.gather(1, order[:, :entries])
    unused = units == 0
    return (
        (keys // points).masked_fill(unused, -1),
        (keys % points).masked_fill(unused, -1),
        units.to(dtype) / units.sum(1, keepdim=True).clamp(min=1),
    )
