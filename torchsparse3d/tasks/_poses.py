"""Turns of batches of objects `[B, N, 3]` that stand along y."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..nn import functional as F

_DIRECTIONS, _BINS, _POINTS = 120, 128, 512
_UPS, _NORMAL_NEIGHBOURS = 600, 16
# A face counts as level or upright within about this many radians.
_SLACK = 0.1
# The share of a scan's faces that must gain for it to be turned by a radian.
_COST_OF_TURNING = 0.2


class Pose(NamedTuple):
    center: Tensor  # [B, 1, 3]
    axes: Tensor  # [B, 3, 3], in rows

    def into(self, points: Tensor) -> Tensor:
        return _along(points - self.center, self.axes)

    def out_of(self, points: Tensor) -> Tensor:
        return _along(points, self.axes.mT) + self.center

    def then(self, other: "Pose") -> "Pose":
        return Pose(self.out_of(other.center), _along(other.axes, self.axes.mT))


def aligned_pose(scans: Tensor) -> Pose:
    """Level axes along each scan's main faces, so that a network need not learn every heading.

    They are the pair along which the points bunch most. x is the longer one, and both point away
    from the side that has most points, which is usually the camera's.
    """
    center, offsets = _centred(scans)
    plan = offsets[..., ::2]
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


def levelled_pose(scans: Tensor, most_degrees: float) -> Pose:
    """Stands each scan up: the turn after which most of its faces are level or upright."""
    steps = torch.arange(_UPS, device=scans.device, dtype=torch.float32)
    # A sunflower's spiral covers the cone evenly.
    angles, headings = math.radians(most_degrees) * (steps / _UPS).sqrt(), 2.399963 * steps
    turns = _tipped(angles, headings)
    center, offsets = _centred(scans)
    squares = _along(_normals(offsets), turns[:, 1]).square()
    fits = (torch.minimum(squares, 1 - squares) / (-2 * _SLACK**2)).exp().mean(1)
    axes = turns[(fits - _COST_OF_TURNING * angles).argmax(1)].to(scans.dtype)
    return Pose(center, axes)


def tilted_pose(scans: Tensor, most_degrees: float) -> Pose:
    """Tips one scan in three over, by a random angle in a random direction."""
    heading, share = torch.rand(2, len(scans), device=scans.device)
    angles = math.radians(most_degrees) * (3 * share - 2).clamp(min=0)
    return Pose(share.new_zeros(len(scans), 1, 3), _tipped(angles, 2 * math.pi * heading))


def _tipped(angles: Tensor, headings: Tensor) -> Tensor:
    """`[K, 3, 3]`: rotations about level axes."""
    angle, x, z = (part[:, None, None] for part in (angles, headings.cos(), headings.sin()))
    zero = torch.zeros_like(x)
    cross = torch.cat([zero, -z, zero, z, zero, -x, zero, x, zero], 1).view(-1, 3, 3)
    axes = angle.sin() * cross + (1 - angle.cos()) * _along(cross, cross.mT)
    return axes + torch.eye(3, device=angles.device)


def _centred(scans: Tensor) -> tuple[Tensor, Tensor]:
    """The mean of each scan's finite points and the offsets from it, which are 0 for the others."""
    scans = scans.where(scans.isfinite().all(2, keepdim=True), math.nan)
    center = scans.nanmean(1, keepdim=True)
    return center, (scans - center).nan_to_num(0)


def _normals(points: Tensor) -> Tensor:
    """float32 `[B, K, 3]`, at some of the points."""
    points = (points / points.abs().amax((1, 2), keepdim=True).clamp(min=1e-30)).float()
    some = points[:, :: max(points.shape[1] // _POINTS, 1)]
    rows = F.knn(some, points, _NORMAL_NEIGHBOURS).indices.clamp(min=0)
    near = points.take_along_dim(rows.flatten(1)[..., None], 1).unflatten(1, rows.shape[1:])
    near = near - near.mean(2, keepdim=True)
    spread = (near[..., None] * near[..., None, :]).sum(2)
    # Each row of a flat patch's adjugate lies along its normal.
    adjugate = torch.linalg.cross(spread.roll(2, 2), spread.roll(1, 2))
    longest = adjugate.diagonal(0, 2, 3).argmax(2)[..., None, None]
    return torch.nn.functional.normalize(
        adjugate.take_along_dim(longest, 2)[:, :, 0], dim=2, eps=1e-30
    )


def _along(points: Tensor, axes: Tensor) -> Tensor:
    with torch.autocast(points.device.type, enabled=False):
        return points @ axes.mT
