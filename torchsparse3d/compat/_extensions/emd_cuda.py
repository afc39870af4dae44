"""`emd_cuda`, PyTorchEMD's soft matching: the squared distances, summed over a stored plan.

Its callers hold the `[B, M, N]` plan, which the native approxmatch never forms.
"""

import torch
from torch import Tensor

from ..._checks import check_fits_in_memory, check_tensor
from ...backend import widened

__all__ = ["approxmatch_forward", "matchcost_backward", "matchcost_forward"]

_LEVELS = [-(4.0**power) for power in range(7, -2, -1)] + [0.0]


@torch.no_grad()
def approxmatch_forward(xyz1: Tensor, xyz2: Tensor) -> Tensor:
    """The smaller cloud's points hold the ratio of the sizes, rounded down, and the others 1."""
    squares = _squared_distances(xyz1, xyz2)
    count, m, n = squares.shape
    supply = squares.new_full((count, 1, n), max(m // max(n, 1), 1))
    demand = squares.new_full((count, m, 1), max(n // max(m, 1), 1))
    plan = torch.zeros_like(squares)
    for level in _LEVELS:
        flow = (level * squares).exp_().mul_(demand)
        flow *= supply / (flow.sum(1, keepdim=True) + 1e-9)
        offered = flow.sum(2, keepdim=True)
        flow *= (demand / (offered + 1e-9)).clamp(max=1)
        plan += flow
        supply, demand = (supply - flow.sum(1, keepdim=True)).relu(), (demand - offered).relu()
    return plan


@torch.no_grad()
def matchcost_forward(xyz1: Tensor, xyz2: Tensor, match: Tensor) -> Tensor:
    return _squared_distances(xyz1, xyz2).mul_(match).sum((1, 2))


@torch.no_grad()
def matchcost_backward(
    grad_cost: Tensor, xyz1: Tensor, xyz2: Tensor, match: Tensor
) -> list[Tensor]:
    first, second = [], []
    for axis in range(3):
        pulls = _offsets(xyz1, xyz2, axis).mul_(match)
        first.append(pulls.sum(1))
        second.append(-pulls.sum(2))
    return [2 * grad_cost[:, None, None] * torch.stack(axes, 2) for axes in (first, second)]


def _offsets(xyz1: Tensor, xyz2: Tensor, axis: int) -> Tensor:
    return widened(xyz1[:, None, :, axis]) - widened(xyz2[:, :, None, axis])


def _squared_distances(xyz1: Tensor, xyz2: Tensor) -> Tensor:
    check_tensor("xyz1", xyz1, ("B", "N", 3))
    check_tensor("xyz2", xyz2, (xyz1.shape[0], "M", 3))
    pairs = xyz1.shape[0] * xyz1.shape[1] * xyz2.shape[1]
    check_fits_in_memory("emd_cuda's plan", 16 * pairs, xyz1.device)
    squares = _offsets(xyz1, xyz2, 0).square_()
    for axis in (1, 2):
        squares += _offsets(xyz1, xyz2, axis).square_()
    return squares
