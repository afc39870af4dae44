"""`pointnet2_ops._ext`. Points are `[B, N, 3]`, features `[B, C, N]` and indices int32."""

import torch
from torch import Tensor

from ...._checks import INTEGERS, check_tensor
from ....nn import functional as F
from ....nn.functional.points._rows import weighted_rows
from .._points import sample

__all__ = [
    "ball_query",
    "furthest_point_sampling",
    "gather_points",
    "gather_points_grad",
    "group_points",
    "group_points_grad",
    "three_interpolate",
    "three_interpolate_grad",
    "three_nn",
]


def furthest_point_sampling(points: Tensor, nsamples: int) -> Tensor:
    """It skips the points around the origin, which hides the zeros that loaders pad with."""
    return sample(points, nsamples, 512, points.detach().float().square().sum(-1) > 1e-3).int()


def ball_query(new_xyz: Tensor, xyz: Tensor, radius: float, nsample: int) -> Tensor:
    """An empty ball is all 0."""
    return F.ball_query(new_xyz, xyz, radius, nsample).indices.clamp(min=0).int()


def three_nn(unknowns: Tensor, knows: Tensor) -> tuple[Tensor, Tensor]:
    """Squared distances and indices. A missing neighbour is point 0, infinitely far."""
    distances, indices = F.knn(unknowns.detach(), knows.detach(), 3)
    return distances, indices.clamp(min=0).int()


def group_points(points: Tensor, idx: Tensor) -> Tensor:
    """`[B, C, N]` at `[B, ...]` gives `[B, C, ...]`."""
    check_tensor("features", points, ("B", "C", "N"), (points.dtype,))
    check_tensor("idx", idx, (points.shape[0], *"K" * (idx.dim() - 1)), INTEGERS)
    flat = points.gather(2, _for_channels(idx, points.shape[1]))
    grouped = flat.view(*points.shape[:2], *idx.shape[1:])
    # Callers change it in place, which torch forbids for a view that an autograd Function returns.
    return grouped if grouped.grad_fn is not None else grouped.detach()


def group_points_grad(grad_out: Tensor, idx: Tensor, n: int) -> Tensor:
    count, channels = grad_out.shape[:2]
    grad = grad_out.new_zeros(count, channels, n)
    return grad.scatter_add_(2, _for_channels(idx, channels), grad_out.flatten(2))


gather_points, gather_points_grad = group_points, group_points_grad


def three_interpolate(points: Tensor, idx: Tensor, weight: Tensor) -> Tensor:
    check_tensor("features", points, ("B", "C", "N"))
    check_tensor("idx", idx, (points.shape[0], "Q", 3), INTEGERS)
    check_tensor("weight", weight, idx.shape)
    rows = weighted_rows(points.mT, idx.long(), weight.detach())
    return rows.mT.clone(memory_format=torch.contiguous_format)


def three_interpolate_grad(grad_out: Tensor, idx: Tensor, weight: Tensor, m: int) -> Tensor:
    return group_points_grad(grad_out[..., None] * weight[:, None], idx, m)


def _for_channels(idx: Tensor, channels: int) -> Tensor:
    return idx.flatten(1).long()[:, None].expand(-1, channels, -1)
