"""Curves one voxel at a time, and attention as a dense masked softmax."""

import torch


def curve_code(x, y, z, depth, order):
    at = [y, x, z] if order.endswith("trans") else [x, y, z]
    if order.startswith("hilbert"):
        at = hilbert_transpose(at, depth)
    return int("0" + "".join(str(v >> bit & 1) for bit in reversed(range(depth)) for v in at), 2)


def hilbert_transpose(at, depth):
    """Skilling's form, with the Gray code undone on the transposed words."""
    for bit in reversed(range(1, depth)):
        finer = 2**bit - 1
        for axis in range(3):
            if at[axis] >> bit & 1:
                at[0] ^= finer
            else:
                swapped = (at[0] ^ at[axis]) & finer
                at[0] ^= swapped
                at[axis] ^= swapped
    at[1] ^= at[0]
    at[2] ^= at[1]
    flips = 0
    for bit in range(1, depth):
        flips ^= (2**bit - 1) * (at[2] >> bit & 1)
    return [value ^ flips for value in at]


def serialized(coords, order="z", depth=None):
    space = coords[:, 1:].long().cpu()
    space = space - space.amin(0).clamp(max=0)
    depth = int(space.max() + 1).bit_length() if depth is None else depth
    keys = [
        (b, curve_code(*at, depth, order)) for b, at in zip(coords[:, 0].tolist(), space.tolist())
    ]
    return torch.tensor(sorted(range(len(keys)), key=keys.__getitem__))


def allowed_pairs(coords, window=None, shift=0, patch=None, order="z", depth=None):
    """bool [queries, keys]."""
    coords = coords.long().cpu()
    allowed = coords[:, None, 0] == coords[:, 0]
    if window is not None:
        cells = (coords[:, 1:] + torch.tensor(shift)) // torch.tensor(window)
        return allowed & (cells[:, None] == cells).all(2)
    if patch is not None:
        allowed.zero_()
        rows = serialized(coords, order, depth)
        for sample in coords[:, 0].unique():
            own = rows[coords[rows, 0] == sample]
            for first in range(0, len(own), patch):
                allowed[own[first : first + patch, None], own[: first + patch][-patch:]] = True
    return allowed


def dense_attention(feats, heads, allowed, scale=None):
    q, k, v = feats.unflatten(1, (3, heads, -1)).permute(1, 2, 0, 3)
    scores = q @ k.mT * (q.shape[2] ** -0.5 if scale is None else scale)
    return (scores.masked_fill(~allowed, -torch.inf).softmax(2) @ v).transpose(0, 1).flatten(1)
