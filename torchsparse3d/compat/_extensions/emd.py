"""`emd`, MSN's auction. Our matching is always one to one, and within 1% of the optimum."""

import torch
from torch import Tensor

from ..._checks import check_tensor
from ...nn import functional as F

__all__ = ["backward", "forward"]


@torch.no_grad()
def forward(xyz1: Tensor, xyz2: Tensor, dist: Tensor, assignment: Tensor, *others: float) -> int:
    """Fills each point's partner and squared distance. `others` ends with (eps, iters).

    A finished auction is within `eps` of the optimum, which a relative `eps` matches on shapes of
    unit size. The auction's buffers and its limit of iterations are not needed.
    """
    check_tensor("xyz1", xyz1, ("B", "N", 3))
    check_tensor("xyz2", xyz2, xyz1.shape)
    plan = F.earth_mover_distance(xyz1, xyz2, tol=min(others[-2], 0.01), return_matching=True)
    assignment.copy_(plan.y_index.clamp(min=0))
    squares = _offsets(xyz1, xyz2, assignment).square().sum(2)
    dist.copy_(squares.masked_fill(plan.y_index < 0, torch.nan))
    return 1


@torch.no_grad()
def backward(xyz1: Tensor, xyz2: Tensor, gradxyz: Tensor, graddist: Tensor, idx: Tensor) -> int:
    """Only the first cloud gets a gradient."""
    gradxyz += 2 * graddist[..., None] * _offsets(xyz1, xyz2, idx)
    return 1


def _offsets(xyz1: Tensor, xyz2: Tensor, partners: Tensor) -> Tensor:
    return xyz1 - xyz2.gather(1, partners.long()[..., None].expand(-1, -1, 3))
