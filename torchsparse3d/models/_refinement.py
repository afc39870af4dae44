"""The stage of `CompletionNet` that moves points from their voxels onto the surface.

Lengths are in voxels. Vectors are `[3, P]`, because kernels are slow along an axis of three.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..nn import functional as F
from ..tensor import SparseTensor

_SCAN_NEIGHBOURS, _OWN_NEIGHBOURS = 10, 8
# To the scan's plane, to the scan, to the neighbours' plane, and away from the neighbours.
_FIRST_GAINS = (0.5, 0.0, 0.5, 0.5)
_CLUES = 3 * len(_FIRST_GAINS) + 11


class _Planes(NamedTuple):
    """The plane through each point's nearest neighbours."""

    offsets: Tensor  # [3, k, P], to the neighbours
    middle: Tensor  # [3, P], their mean
    across: Tensor  # [3, 3, P], projects on the normal


class Refinement(nn.Module):
    """Each round moves a point by a free vector, and by learnt shares of four geometric ones.

    Those are exact where the scan or the point's neighbours show the surface, so even a short
    training is left with little more than to choose among them.
    """

    def __init__(self, voxel_channels: int, channels: int, rounds: int) -> None:
        super().__init__()
        self.rounds = nn.ModuleList(_round(voxel_channels, channels) for _ in range(rounds))

    def forward(self, x: SparseTensor, points: Tensor, scan: Tensor) -> Tensor:
        """Moves `points` `[B, M, 3]`, of the first B samples of x. `scan` is padded with NaN."""
        # A repeated point would crowd out the neighbours that give a plane.
        rows = torch.arange(scan.shape[1], device=scan.device)[:, None]
        scan = scan.masked_fill(F.knn(scan, scan, 1).indices != rows, math.nan)
        batch = torch.arange(points.shape[:2].numel(), device=scan.device) // points.shape[1]
        planes = _planes(scan, _SCAN_NEIGHBOURS)
        for layers in self.rounds:
            moves, clues = _moves_and_clues(points.detach(), scan, planes)
            feats = F.devoxelize(x, points.detach().flatten(0, 1), 1, batch=batch)
            out = layers(torch.cat([feats, clues.T.to(feats.dtype)], 1)).to(points.dtype).T
            points = points + (out[:3] + (out[3:, None] * moves).sum(0)).T.reshape(points.shape)
        return points


def _round(voxel_channels: int, channels: int) -> nn.Sequential:
    last = nn.Linear(channels, 3 + len(_FIRST_GAINS))
    with torch.no_grad():
        last.weight.mul_(0.1)
        last.bias.copy_(torch.tensor([0, 0, 0, *_FIRST_GAINS]))
    first = nn.Linear(voxel_channels + _CLUES, channels)
    return nn.Sequential(first, nn.ReLU(), nn.Linear(channels, channels), nn.ReLU(), last)


def _moves_and_clues(points: Tensor, scan: Tensor, seen: _Planes) -> tuple[Tensor, Tensor]:
    """The geometric moves `[4, 3, P]`, and all that a round is told of a point's surroundings."""
    offsets, rows = _neighbours(points, scan, 1)
    to_scan, rows = offsets[:, 0], rows[0]
    across = seen.across.flatten(0, 1).index_select(1, rows).unflatten(0, (3, 3))
    to_middle = to_scan + seen.middle.index_select(1, rows)
    to_scan_plane = (across * to_middle).sum(1)
    gap, height = _length(to_scan), _length(to_scan_plane)
    nearness = torch.exp(-gap.square() / 2)

    own = _planes(points, _OWN_NEIGHBOURS)
    to_own_plane = (own.across * own.middle).sum(1)
    distances = _length(own.offsets)
    spacing = distances.mean(0)
    push = (own.offsets * ((distances - spacing).clamp(max=0) / (distances + 1e-6))).sum(1)
    push = (push - (own.across * push).sum(1)) / 2

    moves = torch.stack([nearness * to_scan_plane, nearness * to_scan, to_own_plane, push])
    flatness = own.across.square().sum((0, 1)), across.square().sum((0, 1))
    sizes = (gap, height, _length(to_middle), _length(to_own_plane), spacing)
    clues = torch.stack([*(torch.log(size + 0.05) / 2 for size in sizes), nearness, *flatness])
    within = (2 * points.flatten(0, 1).frac() - 1).T
    return moves, torch.cat([2 * moves.flatten(0, 1), clues, within])


def _planes(points: Tensor, count: int) -> _Planes:
    offsets, _ = _neighbours(points, points, count)
    middle = offsets.mean(1)
    x, y, z = offsets - middle[:, None]
    pairs = ((x, x), (y, y), (z, z), (x, y), (x, z), (y, z))
    xx, yy, zz, xy, xz, yz = ((a * b).mean(0) for a, b in pairs)
    slack = 1e-3 * (xx + yy + zz) + 1e-6
    xx, yy, zz = xx + slack, yy + slack, zz + slack
    # The adjugate of a flat cloud's covariance is a multiple of the normal's outer product.
    a, b, c = yy * zz - yz * yz, xx * zz - xz * xz, xx * yy - xy * xy
    d, e, f = xz * yz - xy * zz, xy * yz - xz * yy, xy * xz - xx * yz
    across = torch.stack([a, d, e, d, b, f, e, f, c]) / (a + b + c)
    return _Planes(offsets, middle, across.unflatten(0, (3, 3)))


def _neighbours(query: Tensor, points: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Offsets `[3, k, P]` to the nearest points, 0 where there is none, and their flat rows."""
    found = F.knn(query, points, count).indices
    starts = points.shape[1] * torch.arange(len(points), device=points.device)
    rows = (found.clamp(min=0) + starts[:, None, None]).flatten(0, 1).T.contiguous()
    ends = points.flatten(0, 1).T.contiguous().index_select(1, rows.flatten())
    offsets = ends.view(3, *rows.shape) - query.flatten(0, 1).T.contiguous()[:, None]
    return offsets.masked_fill((found < 0).flatten(0, 1).T, 0), rows


def _length(vectors: Tensor) -> Tensor:
    return vectors.square().sum(0).sqrt()
