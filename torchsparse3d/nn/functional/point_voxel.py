"""The index-based point-voxel ops, with the meanings that torchsparse 2.1 gives them."""

import torch
from torch import Tensor

from ..._checks import (
    FLOATS,
    INTEGERS,
    as_int,
    as_lengths,
    check_fits_in_memory,
    check_same_device,
    check_tensor,
)
from ...backend import accumulator_dtype
from ...backend.segment import checked_counts, checked_rows
from ._amp import autocast_dtype
from ._grid import constant, corner_weights
from ._links import Links

_FNV_OFFSET = 14695981039346656037 - 2**64
_FNV_PRIME = 1099511628211


def spvoxelize(feats: Tensor, coords: Tensor, counts: Tensor) -> Tensor:
    """Averages points' features in their voxels.

    Args:
        feats: `[P, C]`. Under autocast the result has the autocast dtype.
        coords: `[P]`, each point's voxel row. A negative one is skipped.
        counts: `[M]`, as `spcount` gives them.

    Returns:
        `[M, C]`: row v is the sum of its points' features over `counts[v]`, or 0 if that is 0.
    """
    check_tensor("feats", feats, ("P", "C"))
    check_tensor("coords", coords, (feats.shape[0],), INTEGERS)
    check_tensor("counts", counts, ("M",), INTEGERS)
    check_same_device(feats=feats, coords=coords, counts=counts)
    members = checked_rows(coords, counts.shape[0])[:, None]
    links = Links(members, counts.shape[0], divisors=checked_counts(counts))
    return links.scatter(feats, autocast_dtype(feats))


def spdevoxelize(feats: Tensor, coords: Tensor, weights: Tensor) -> Tensor:
    """Each point's weighted sum of voxel rows.

    Args:
        feats: `[M, C]`.
        coords: `[P, 8]` voxel rows (or any other number a point). A negative one adds nothing.
        weights: the same shape, as `calc_ti_weights` gives them.

    Returns:
        `[P, C]`. Only `feats` gets a gradient.
    """
    check_tensor("feats", feats, ("M", "C"))
    check_tensor("coords", coords, ("P", "K"), INTEGERS)
    check_tensor("weights", weights, coords.shape)
    check_same_device(feats=feats, coords=coords, weights=weights)
    members = checked_rows(coords, feats.shape[0])
    return Links(members, feats.shape[0], weights.detach().clone()).gather(feats)


def spcount(coords: Tensor, num: int) -> Tensor:
    """Counts each voxel's points.

    Args:
        coords: `[P]`, each point's voxel row. Negative ones are skipped.
        num: the number of voxels.

    Returns:
        int32 `[num]`.
    """
    check_tensor("coords", coords, ("P",), INTEGERS)
    num = as_int("num", num, 0)
    check_fits_in_memory("num counts", 4 * num, coords.device)
    slots = checked_rows(coords, num).clamp(min=-1) + 1
    counts = coords.new_zeros(num + 1, dtype=torch.int32)
    return counts.index_add_(0, slots, torch.ones_like(slots, dtype=torch.int32))[1:]


def sphash(coords: Tensor, offsets: Tensor | None = None) -> Tensor:
    """A 60-bit FNV-1a hash of each voxel. Hashes can collide; `lookup` is exact and faster.

    Args:
        coords: `[N, 4]`.
        offsets: `[V, 3]`, added to x, y and z.

    Returns:
        int64 `[N]`, or `[V, N]` with offsets.
    """
    check_tensor("coords", coords, ("N", 4), INTEGERS)
    words = coords.long()
    if offsets is not None:
        check_tensor("offsets", offsets, ("V", 3), INTEGERS)
        check_same_device(coords=coords, offsets=offsets)
        words = words + torch.nn.functional.pad(offsets.long(), (1, 0))[:, None]
    hashes = torch.full_like(words[..., 0], _FNV_OFFSET)
    for word in (words & 0xFFFFFFFF).unbind(-1):
        hashes = (hashes ^ word) * _FNV_PRIME
    return ((hashes >> 60) & 15) ^ (hashes & (2**60 - 1))


def sphashquery(queries: Tensor, references: Tensor) -> Tensor:
    """Finds hashes among others.

    Args:
        queries: of any shape.
        references: `[N]`.

    Returns:
        int64, in the shape of `queries`: each one's first position in `references`, or -1.
    """
    check_tensor("references", references, ("N",), INTEGERS)
    check_tensor("queries", queries, getattr(queries, "shape", ()), INTEGERS)
    check_same_device(queries=queries, references=references)
    if references.shape[0] == 0:
        return torch.full_like(queries, -1, dtype=torch.int64)
    ordered, positions = references.long().sort(stable=True)
    slots = torch.searchsorted(ordered, queries.long().contiguous()).clamp(max=len(ordered) - 1)
    return torch.where(ordered[slots] == queries, positions[slots], -1)


def calc_ti_weights(coords: Tensor, idx_query: Tensor, scale: float = 1) -> Tensor:
    """Trilinear weights in the cell of side `scale` that holds each point.

    Args:
        coords: `[P, 4]` (batch, x, y, z) or `[P, 3]` positions, in voxels of stride 1.
        idx_query: `[P, 8]`, the voxel row of corner `4 * dx + 2 * dy + dz`.

    Returns:
        `[P, 8]`. A corner of -1 gets weight 0, and the others are divided by their sum plus 1e-8.
    """
    columns = 3 if getattr(coords, "shape", ())[-1:] == (3,) else 4
    check_tensor("coords", coords, ("P", columns), FLOATS + INTEGERS)
    check_tensor("idx_query", idx_query, (coords.shape[0], 8), INTEGERS)
    check_same_device(coords=coords, idx_query=idx_query)
    position = coords.detach()[:, -3:].to(accumulator_dtype(coords.dtype))
    position = position / constant(as_lengths("scale", scale), position)
    weights = corner_weights(position).masked_fill(idx_query < 0, 0)
    return weights / (weights.sum(1, keepdim=True) + 1e-8)
