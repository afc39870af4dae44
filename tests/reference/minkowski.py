"""MinkowskiEngine's rules, on dicts from a coordinate tuple to a row of features."""

import itertools
import math

import torch


def as_dict(x):
    return dict(zip(map(tuple, x.C.tolist()), x.F, strict=True))


def floored(site, stride):
    return (int(site[0]), *(math.floor(c / s) * s for c, s in zip(site[1:], stride, strict=True)))


def offsets(sizes, spacing):
    """The first axis changes fastest. Odd sizes are centred, and even ones start at 0."""
    axes = [range(-(k // 2), k // 2 + 1) if k % 2 else range(k) for k in sizes]
    taps = (tap[::-1] for tap in itertools.product(*axes[::-1]))
    return [tuple(t * s for t, s in zip(tap, spacing)) for tap in taps]


def moved(site, offset, sign=1):
    return (site[0], *(c + sign * o for c, o in zip(site[1:], offset)))


def windows(inputs, sites, taps, sign=1):
    """For each site, its (tap, features). A transposed layer looks the other way."""
    near = {site: enumerate([moved(site, tap, sign) for tap in taps]) for site in sites}
    return {site: [(t, inputs[c]) for t, c in own if c in inputs] for site, own in near.items()}


def convolve(inputs, sites, taps, kernel, sign=1):
    zero = kernel.new_zeros(kernel.shape[2])
    found = windows(inputs, sites, taps, sign).items()
    return {site: sum((row @ kernel[t] for t, row in own), zero) for site, own in found}


def grouped(pairs, reduce):
    groups = {}
    for site, row in pairs:
        groups.setdefault(site, []).append(row)
    return {site: reduce(torch.stack(rows), 0) for site, rows in groups.items()}


def corner_weights(point, stride):
    low = floored(point, stride)
    corners = [moved(low, offset) for offset in offsets([2] * len(stride), stride)]
    axes = {corner: zip(point[1:], corner[1:], stride) for corner in corners}
    return {c: math.prod(1 - abs(p - q) / s for p, q, s in own) for c, own in axes.items()}
