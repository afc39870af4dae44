"""The stored form of a coordinate set: tensors, tuples and numbers, so it outlives our classes."""

from fractions import Fraction
from typing import Any

from .._checks import INTEGERS, check_tensor
from .coordinate_set import CoordinateSet, simplified


def stored_levels(voxels: CoordinateSet | None) -> list[dict[str, Any]]:
    """One record for the set, and one for each finer set that it is linked to."""
    levels = []
    while voxels is not None:
        levels.append(
            {
                # A copy: ours may be a view of a larger buffer, and a worker's queue moves it.
                "coords": voxels.sites.coords.clone(),
                "stride": tuple((s.numerator, s.denominator) for s in voxels.stride),
                "spatial_shape": voxels.spatial_shape,
                "batch_size": voxels.known_batch_size,
            }
        )
        voxels = voxels.parent
    return levels


def restored_set(levels: list[dict[str, Any]]) -> CoordinateSet:
    level, *finer = levels
    check_tensor("coords", level["coords"], ("N", 4), INTEGERS)
    return CoordinateSet.from_coords(
        level["coords"],
        simplified([Fraction(*ratio) for ratio in level["stride"]]),
        level["spatial_shape"],
        level["batch_size"],
        restored_set(finer) if finer else None,
    )
