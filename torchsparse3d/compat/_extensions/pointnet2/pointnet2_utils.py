"""`pointnet2_ops.pointnet2_utils`. Only features get gradients."""

import torch
from torch import Tensor, nn

from . import kernels

__all__ = [
    "GroupAll",
    "QueryAndGroup",
    "ball_query",
    "furthest_point_sample",
    "gather_operation",
    "grouping_operation",
    "three_interpolate",
    "three_nn",
]

furthest_point_sample = kernels.furthest_point_sampling
gather_operation = grouping_operation = kernels.group_points
three_interpolate = kernels.three_interpolate


def three_nn(unknown: Tensor, known: Tensor) -> tuple[Tensor, Tensor]:
    """Euclidean distances, and indices."""
    squares, indices = kernels.three_nn(unknown, known)
    return squares.sqrt(), indices


def ball_query(radius: float, nsample: int, xyz: Tensor, new_xyz: Tensor) -> Tensor:
    return kernels.ball_query(new_xyz, xyz, radius, nsample)


def _joined(positions: Tensor, features: Tensor | None, use_xyz: bool) -> Tensor:
    if features is None:
        return positions
    return torch.cat([positions, features], 1) if use_xyz else features


class QueryAndGroup(nn.Module):
    """`[B, 3 + C, centres, nsample]`: the offsets and features of the points in each ball."""

    def __init__(self, radius: float, nsample: int, use_xyz: bool = True) -> None:
        super().__init__()
        self.radius, self.nsample, self.use_xyz = radius, nsample, use_xyz

    def forward(self, xyz: Tensor, new_xyz: Tensor, features: Tensor | None = None) -> Tensor:
        if features is None and not self.use_xyz:
            raise ValueError("with use_xyz=False, features must be given")
        members = ball_query(self.radius, self.nsample, xyz, new_xyz)
        offsets = grouping_operation(xyz.mT, members) - new_xyz.mT[..., None]
        grouped = None if features is None else grouping_operation(features, members)
        return _joined(offsets, grouped, self.use_xyz)


class GroupAll(nn.Module):
    """`[B, 3 + C, 1, N]`: the whole cloud as one group."""

    def __init__(self, use_xyz: bool = True) -> None:
        super().__init__()
        self.use_xyz = use_xyz

    def forward(
        self, xyz: Tensor, new_xyz: Tensor | None, features: Tensor | None = None
    ) -> Tensor:
        grouped = None if features is None else features[:, :, None]
        return _joined(xyz.mT[:, :, None], grouped, self.use_xyz)
