"""The functions that every version has alike."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._checks import INTEGERS, check_same_device, check_tensor
from ..._eager import never_compiled
from ...nn import functional as native
from ...nn.functional import spcount, spdevoxelize, sphashquery
from ...tensor import SparseTensor
from .._ops import as_native, by_sample
from .tensors import AnyTensor, TensorBase, checked_input, fapply

__all__ = [
    "global_avg_pool",
    "global_max_pool",
    "leaky_relu",
    "relu",
    "silu",
    "spcount",
    "spcrop",
    "spdevoxelize",
    "sphash",
    "sphashquery",
    "spvoxelize",
]


def sphash(coords: Tensor, offsets: Tensor | None = None) -> Tensor:
    """int64 `[N]`, or `[V, N]` with `offsets` `[V, 3]`, which are added to columns 0 to 2."""
    if offsets is None:
        return native.sphash(coords)
    check_tensor("coords", coords, ("N", 4), INTEGERS)
    check_tensor("offsets", offsets, ("V", 3), INTEGERS)
    check_same_device(coords=coords, offsets=offsets)
    moved = coords + torch.nn.functional.pad(offsets, (0, 1))[:, None]
    return native.sphash(moved.flatten(0, 1)).view(moved.shape[:2])


def spvoxelize(feats: Tensor, coords: Tensor, counts: Tensor) -> Tensor:
    """Each voxel's mean. It keeps the dtype under autocast, as the features may be positions."""
    check_tensor("feats", feats, ("P", "C"))
    with torch.autocast("cuda" if feats.is_cuda else "cpu", enabled=False):
        return native.spvoxelize(feats, coords, counts)


def trilinear_weights(coords: Tensor, idx_query: Tensor, scale: float) -> Tensor:
    if not isinstance(coords, Tensor) or coords.dim() != 2 or coords.shape[1] < 3:
        raise ValueError("coords must be a tensor [N, 3] or wider, with x, y and z first")
    return native.calc_ti_weights(coords[:, :3], idx_query, scale)


def spcrop(
    input: AnyTensor,
    coords_min: Sequence[int] | Tensor | None = None,
    coords_max: Sequence[int] | Tensor | None = None,
) -> AnyTensor:
    """The rows whose columns 0 to 2 lie in `[coords_min, coords_max)`, with empty caches."""
    position = checked_input(input, TensorBase).coords[:, :3]
    keep = torch.ones_like(position, dtype=torch.bool)
    if coords_min is not None:
        keep &= position >= torch.as_tensor(coords_min, device=position.device)
    if coords_max is not None:
        keep &= position < torch.as_tensor(coords_max, device=position.device)
    rows = keep.all(1).nonzero()[:, 0]
    return input._unrelated(input.feats[rows], input.coords[rows])


@never_compiled
def samples_of(x: TensorBase) -> SparseTensor:
    rows = checked_input(x, TensorBase)._coordinates.current()
    if rows is not None and rows.voxels.sites.count is not None:  # in a captured graph
        return as_native(x.feats, x._rows())
    check_tensor("coords", x.coords, ("N", 4), INTEGERS)
    return by_sample(x.feats, x.coords[:, x._BATCH_COLUMN], None)


def global_avg_pool(inputs: TensorBase) -> Tensor:
    """`[B, C]`, where B is the highest batch index plus one. An empty sample gives 0."""
    return native.global_avg_pool(samples_of(inputs))


def global_max_pool(inputs: TensorBase) -> Tensor:
    """`[B, C]`, where B is the highest batch index plus one. An empty sample gives 0."""
    return native.global_max_pool(samples_of(inputs))


def relu(input: AnyTensor, inplace: bool = True) -> AnyTensor:
    return fapply(input, torch.nn.functional.relu, inplace)


def leaky_relu(input: AnyTensor, negative_slope: float = 0.1, inplace: bool = True) -> AnyTensor:
    return fapply(input, torch.nn.functional.leaky_relu, negative_slope, inplace)


def silu(input: AnyTensor, inplace: bool = True) -> AnyTensor:
    return fapply(input, torch.nn.functional.silu, inplace)
