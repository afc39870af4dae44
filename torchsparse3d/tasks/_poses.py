"""Turns of batches of objects `[B, N, 3]` that stand along y."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

_DIRECTIONS, _BINS, _POINTS = 120, 128, 512


class Pose(NamedTuple):
    center: Tensor  # [B, 1, 3]
    axes: Tensor  # [B, 3, 3], in rows

    def into(self, points: Tensor) -> Tensor:
        return _along(points - self.center, self.axes)

    def out_of(self, points: Tensor) -> Tensor:
        return _along(points, self.axes.mT) + self.center


def aligned_pose(scans: Tensor) -> Pose:
    """Level axes along each scan's main faces, so that a network need not learn every heading.

    They are the pair along which the points bunch most. x is the longer one, and both point away
    from the side that has most points, which is usually the camera's.
    """
    scans = scans.where(scans.isfinite().all(2, keepdim=True), math.nan)
    center = scans.nanmean(1, keepdim=True)
    plan = (scans - center).nan_to_num(0)[..., ::2]
    plan = plan / plan.norm(dim=2).amax(1).clamp(min=1e-30)[:, None, None]
    angles = torch.arange(_DIRECTIONS, device=plan.device).to(plan) * (math.pi / _DIRECTIONS)
    directions = torch.stack([angles.cos(), angles.sin()], 1)
    x, z = plan[:, None, :: max(plan.shape[1] // _POINTS, 1)].unbind(3)
    bins = ((x * directions[:, :1] + z * directions[:, 1:] + 1) * (_BINS / 2)).long()
    counts = plan.new_zeros(len(plan), _DIRECTIONS, _BINS + 1)
    counts.scatter_add_(2, bins, counts.new_ones(()).expand_as(bins))
    bunching = counts.xlogy(counts).sum(2).unflatten(1, (2, -1)).sum(1)
    level = directions.unflatten(0, (2, -1)).transpose(0, 1)[bunching.argmax(1)]

    low, high = _along(plan, level).aminmax(dim=1)
    level = level.where((low + high >= 0)[..., None], -level)
    level = level.where(((high - low).diff() <= 0)[..., None], level.flip(1))
    axes = torch.eye(3, dtype=plan.dtype, device=plan.device).repeat(len(plan), 1, 1)
    axes[:, ::2, ::2] = level
    return Pose(center, axes)


def tilted_pose(scans: Tensor, most_degrees: float) -> Pose:
    """Tips one scan in three over, by a random angle in a random direction."""
    heading, share = torch.rand(2, len(scans), 1, 1, device=scans.device)
    angle = math.radians(most_degrees) * (3 * share - 2).clamp(min=0)
    x, z = torch.cos(2 * math.pi * heading), torch.sin(2 * math.pi * heading)
    zero = torch.zeros_like(x)
    cross = torch.cat([zero, -z, zero, z, zero, -x, zero, x, zero], 1).view(-1, 3, 3)
    axes = angle.sin() * cross + (1 - angle.cos()) * _along(cross, cross.mT)
    return Pose(zero.expand(-1, 1, 3), axes + torch.eye(3, device=scans.device))


def _along(points: Tensor, axes: Tensor) -> Tensor:
    with torch.autocast(points.device.type, enabled=False):
        return points @ axes.mT
