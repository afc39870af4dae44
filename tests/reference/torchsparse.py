"""torchsparse's convolution rules, from dense convolution and sets. It imports nothing of ours.

Voxels are (batch, x, y, z) tuples in their own level's units.
"""

import itertools
import math

import torch
from torch.nn import functional as dense

MARGIN = 12  # a multiple of every stride; it makes room for padding and negative coordinates


def taps(size):
    return itertools.product(*map(range, size))


def tap_number(tap, size):
    (tx, ty, tz), (kx, ky, kz) = tap, size
    return tx + kx * (ty + ky * tz) if kx * ky * kz % 2 else tz + kz * (ty + ky * tx)


def centre(size):
    return tuple((k - 1) // 2 for k in size)


def weight_of(kernel, size):
    """[in, out, Kx, Ky, Kz]."""
    kernel = kernel.reshape(math.prod(size), *kernel.shape[-2:])
    return torch.stack([kernel[tap_number(t, size)] for t in taps(size)], 2).unflatten(2, size)


def convolve(feats, voxels, sites, kernel, size, stride, padding, transposed=False, dilation=1):
    """At `sites`, with fine = stride * coarse - padding + dilation * tap."""
    steps = torch.tensor([0, *(MARGIN // s for s in stride)])
    fine = torch.tensor([0, MARGIN, MARGIN, MARGIN])
    voxels = torch.tensor(voxels) + (steps if transposed else fine)
    sites = torch.tensor(sites).reshape(-1, 4) + (fine if transposed else steps)
    volume = feats.new_zeros(2, *(voxels[:, 1:].amax(0) + MARGIN).tolist(), feats.shape[1])
    volume = volume.index_put(tuple(voxels.T), feats).movedim(4, 1)
    weight, window = weight_of(kernel, size), {"stride": stride, "padding": padding}
    if transposed:
        out = dense.conv_transpose3d(volume, weight, dilation=dilation, **window)
    else:
        out = dense.conv3d(volume, weight.transpose(0, 1), dilation=dilation, **window)
    return out.movedim(1, 4)[tuple(sites.T)]


def divided(voxels, stride):
    return sorted({(b, *(i // s for i, s in zip(at, stride))) for b, *at in voxels})


def _on_lattice(voxels, offsets, stride):
    moved = {(b, *(i + d for i, d in zip(at, step))) for step in offsets for b, *at in voxels}
    return divided([v for v in moved if all(i % s == 0 for i, s in zip(v[1:], stride))], stride)


def tiles(size, stride):
    return all(s in (1, k) for k, s in zip(size, stride))


def old_sites(voxels, size, stride):
    if tiles(size, stride):
        return divided(voxels, stride)
    offsets = [[t - c for t, c in zip(tap, centre(size))] for tap in taps(size)]
    least = [min(axis) for axis in zip(*voxels)][1:]
    sites = _on_lattice(voxels, offsets, stride)
    return [v for v in sites if all(s * o >= m for o, s, m in zip(v[1:], stride, least))]


def new_sites(voxels, size, stride, padding, shape):
    """The sites, and the output's shape."""
    offsets = [[p - t for t, p in zip(tap, padding)] for tap in taps(size)]
    ends = shape or [max(axis) for axis in zip(*voxels)][1:]
    last = [(n + 2 * p - k + (not shape)) // s for n, p, k, s in zip(ends, padding, size, stride)]
    sites = _on_lattice(voxels, offsets, stride)
    sites = [v for v in sites if all(0 <= o <= m for o, m in zip(v[1:], last))]
    return sites, shape and tuple(m + 1 for m in last)
