"""`torchsparse.operators`."""

from collections.abc import Sequence

from ..._eager import never_compiled
from .._coordinates import Coordinates
from .._ops import summed
from .._torchsparse import tensors as _shared
from .tensor import SparseTensor

__all__ = ["cat", "generative_add"]


def cat(inputs: Sequence[SparseTensor]) -> SparseTensor:
    """Joins channels row by row. As in torchsparse, the result has no `spatial_range`."""
    out = _shared.cat(inputs)
    out.spatial_range = None
    return out


@never_compiled
def generative_add(a: SparseTensor, b: SparseTensor) -> SparseTensor:
    """The sum on the sorted union of the voxels, with a's range and caches."""
    parts = [(x.feats, x._rows()) for x in (_shared.checked_input(x, SparseTensor) for x in (a, b))]
    if a.stride != b.stride:
        raise ValueError(f"the tensors have different strides: {a.stride} and {b.stride}")
    if b.spatial_range != a.spatial_range:
        SparseTensor(b.feats, b.coords.clone(), b.stride, a.spatial_range)._rows()  # must fit a's
    feats, rows = summed(parts, parts[0][1].frame)
    out = a._with(feats)
    out._coordinates = Coordinates(None, rows)
    return out
