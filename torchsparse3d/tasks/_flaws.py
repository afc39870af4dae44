"""What a real depth camera does to a scan and a simulated one does not.

Scans are `[B, N, 3]`, of about unit size and in random order.
"""

import math

import torch
from torch import Tensor

_HOLES, _LARGEST_HOLE = 4, 0.12
_CUT_SHARE, _DEEPEST_CUT = 0.2, 0.3
_WAVE_NUMBER, _HIGHEST_WAVE = 12.0, 0.006
_STRAY_SHARE, _STRAY_DISTANCE = 0.03, 0.012


def flawed(scans: Tensor) -> Tensor:
    """Gives some scans holes, an edge cut off, a wavy surface or stray points."""
    count, size, _ = scans.shape

    def chance(*shape: int) -> Tensor:
        return torch.rand(count, *shape, device=scans.device)

    def amount() -> Tensor:
        """Half the scans are spared each flaw."""
        return (2 * chance(1, 1) - 1).clamp(min=0)

    gaps = (scans[:, :, None] - scans[:, None, :_HOLES]).norm(dim=3)
    lost = (gaps < _LARGEST_HOLE * amount().sqrt() * chance(1, gaps.shape[2])).any(2)
    heights = (scans * torch.randn_like(scans[:, :1])).sum(2)
    low, high = heights.aminmax(dim=1, keepdim=True)
    depth = _DEEPEST_CUT * (1 - chance(1) / _CUT_SHARE).clamp(min=0)
    lost |= heights < low + depth * (high - low)
    lost &= lost.sum(1, keepdim=True) < size / 2
    # The points that are left fill the places of the lost ones.
    places = torch.arange(size, device=scans.device) % (~lost).sum(1, keepdim=True)
    rows = lost.byte().argsort(dim=1, stable=True).gather(1, places)
    scans = scans.take_along_dim(rows[..., None], 1)

    waves = _WAVE_NUMBER * torch.randn(count, 1, 3, 3, device=scans.device)
    phases = (scans[:, :, None] * waves).sum(3) + 2 * math.pi * chance(1, 3)
    strays = chance(size, 1) < _STRAY_SHARE * amount()
    jumps = _STRAY_DISTANCE * strays * torch.randn_like(scans)
    return scans + _HIGHEST_WAVE * amount() * phases.sin() + jumps
