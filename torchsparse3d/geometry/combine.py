"""Lines up the rows of two coordinate sets."""

import torch
from torch import Tensor

from .._eager import never_compiled
from .coordinate_set import CoordinateSet
from .sites import distinct_sites


def check_same_level(a: CoordinateSet, b: CoordinateSet) -> None:
    if a.device != b.device:
        raise ValueError(f"the tensors are on different devices: {a.device} and {b.device}")
    if a.stride != b.stride:
        raise ValueError(f"the tensors have different strides: {a.stride} and {b.stride}")


@never_compiled
def matching_rows(a: CoordinateSet, b: CoordinateSet) -> Tensor | None:
    """For each row of a, the row of b with its coordinate. None if the sets differ."""
    a.require_exact_rows("combining tensors of different voxel sets")
    a.sites.index()
    if a.rows != b.rows:
        return None
    rows = b.rows_of(a.sites.coords)
    return rows if bool((rows >= 0).all()) else None


@never_compiled
def union(a: CoordinateSet, b: CoordinateSet) -> CoordinateSet:
    """The sorted union, linked to a's finer set."""
    b.sites.index()
    shape = None
    if a.spatial_shape is not None and b.spatial_shape is not None:
        x, y, z = map(max, a.spatial_shape, b.spatial_shape)
        shape = (x, y, z)
    sites = distinct_sites(torch.cat([a.sites.coords, b.sites.coords]))
    return CoordinateSet(
        sites, a.device, a.stride, shape, max(a.batch_size, b.batch_size), a.parent
    )
