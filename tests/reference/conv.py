"""References for convolution that import nothing from the library."""

import itertools

import numpy as np
import torch
import torch.nn.functional as dense


def linked_sites(coords, kernel, stride, padding, dilation, transposed, shape=None):
    """The sorted sites that a generative layer makes, by trying every tap of every voxel."""
    sites = set()
    for (batch, *at), tap in itertools.product(coords.tolist(), np.ndindex(*kernel)):
        offsets = [d * t - p for d, t, p in zip(dilation, tap, padding)]
        if transposed:
            site = [s * c + o for s, c, o in zip(stride, at, offsets)]
        elif any((c - o) % s for s, c, o in zip(stride, at, offsets)):
            continue
        else:
            site = [(c - o) // s for s, c, o in zip(stride, at, offsets)]
        if shape is None or all(0 <= c < size for c, size in zip(site, shape)):
            sites.add((batch, *site))
    return torch.tensor(sorted(sites), dtype=torch.int64).reshape(-1, 4)


def dense_conv(
    feats, coords, out_coords, weight, bias, stride, padding, dilation, groups, transposed
):
    """torch's dense layer on a volume wide enough to stand for unbounded space, at `out_coords`."""
    coords, out_coords = coords.long(), out_coords.long()
    fine, coarse = (out_coords, coords) if transposed else (coords, out_coords)
    s, p, d = map(torch.tensor, (stride, padding, dilation))
    reach = d * (torch.tensor(weight.shape[2:]) - 1)
    spanned = torch.cat([coarse[:, 1:], (fine[:, 1:] + p) // s, torch.zeros(1, 3).long()])
    coarse_low, coarse_size = spanned.amin(0), spanned.amax(0) - spanned.amin(0) + 2
    fine_low, fine_size = s * coarse_low - p, s * (coarse_size - 1) + reach + 1
    in_low, in_size, out_low = (
        (coarse_low, coarse_size, fine_low) if transposed else (fine_low, fine_size, coarse_low)
    )
    samples = 1 + max([0, *coords[:, 0].tolist(), *out_coords[:, 0].tolist()])
    volume = feats.new_zeros(samples, *in_size.tolist(), feats.shape[1])
    volume = volume.index_put((coords[:, 0], *(coords[:, 1:] - in_low).unbind(1)), feats)
    layer = dense.conv_transpose3d if transposed else dense.conv3d
    out = layer(volume.movedim(-1, 1), weight, bias, stride, 0, groups=groups, dilation=dilation)
    return out.movedim(1, -1)[(out_coords[:, 0], *(out_coords[:, 1:] - out_low).unbind(1))]


def gather_conv(feats, coords, out_coords, weight, stride, padding):
    """Gather, multiply and scatter, for inputs that are too large to make dense."""

    def keys(c):
        return (((c[:, 0] << 16) + c[:, 1] << 16) + c[:, 2] << 16) + c[:, 3]

    ordered, rows = keys(coords.long()).sort()
    out = feats.new_zeros(len(out_coords), weight.shape[0])
    for tap in np.ndindex(*weight.shape[2:]):
        wanted = out_coords.long().clone()
        wanted[:, 1:] = wanted[:, 1:] * stride - padding + wanted.new_tensor(tap)
        slots = torch.searchsorted(ordered, keys(wanted)).clamp(max=len(ordered) - 1)
        found = (ordered[slots] == keys(wanted)).nonzero()[:, 0]
        out = out.index_add(0, found, feats[rows[slots[found]]] @ weight[(..., *tap)].T)
    return out
