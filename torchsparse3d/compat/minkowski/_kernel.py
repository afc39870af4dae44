"""A layer's kernel: its offsets, in the order of the weight's taps."""

import enum
import itertools
import math
from collections.abc import Sequence
from typing import Any

from .._unsupported import refuse
from ..spconv.core import per_axis

Sizes = int | Sequence[int]


class RegionType(enum.IntEnum):
    HYPER_CUBE = 0
    HYPER_CROSS = 1
    CUSTOM = 2


def checked_dimension(dimension: Any) -> int:
    if dimension is None or dimension < 1:
        raise ValueError(f"dimension must be given, as 2 or 3; got {dimension}")
    if dimension not in (2, 3):
        refuse(f"MinkowskiEngine in {dimension} dimensions", "use two or three")
    return int(dimension)


class KernelGenerator:
    """An odd axis is centred on the voxel, and an even one starts at it."""

    def __init__(
        self,
        kernel_size: Sizes = -1,
        stride: Sizes = 1,
        dilation: Sizes = 1,
        is_transpose: bool = False,
        region_type: int = RegionType.HYPER_CUBE,
        region_offsets: object = None,
        expand_coordinates: bool = False,
        axis_types: object = None,
        dimension: int | None = None,
    ) -> None:
        self.dimension = checked_dimension(dimension)
        self.kernel_size = per_axis("kernel_size", kernel_size, self.dimension, 1)
        self.kernel_stride = per_axis("stride", stride, self.dimension, 1)
        self.kernel_dilation = per_axis("dilation", dilation, self.dimension, 1)
        self.region_type = RegionType(region_type)
        self.expand_coordinates = expand_coordinates
        self.kernel_volume = math.prod(self.kernel_size)
        if self.region_type == RegionType.CUSTOM:
            refuse("RegionType.CUSTOM", "use HYPER_CUBE or HYPER_CROSS")
        if self.region_type == RegionType.HYPER_CROSS:
            if self.kernel_volume % 2 == 0:
                raise ValueError(f"a cross needs odd kernel sizes, got {self.kernel_size}")
            self.kernel_volume = 1 + sum(self.kernel_size) - self.dimension

    def __repr__(self) -> str:
        sizes = (self.kernel_size, self.kernel_stride, self.kernel_dilation)
        return "kernel_size={}, stride={}, dilation={}".format(*sizes)


def centre_of(size: int) -> int:
    return size // 2 if size % 2 else 0


def offsets_of(kernel: KernelGenerator) -> list[tuple[int, ...]]:
    """In a cube the first axis changes fastest. A cross has its centre, then each axis's arms."""
    steps = [range(-centre_of(size), size - centre_of(size)) for size in kernel.kernel_size]
    if kernel.region_type == RegionType.HYPER_CUBE:
        return [offset[::-1] for offset in itertools.product(*steps[::-1])]
    centre = (0,) * kernel.dimension
    return [centre] + [
        (*centre[:axis], step, *centre[axis + 1 :])
        for axis, own in enumerate(steps)
        for step in (*range(1, own.stop), *range(own.start, 0))
    ]


def places_in_cube(kernel: KernelGenerator) -> list[int]:
    """Each tap's number in the cube, whose first axis changes fastest."""
    places = []
    for offset in offsets_of(kernel):
        place = 0
        for step, size in zip(offset[::-1], kernel.kernel_size[::-1]):
            place = place * size + step + centre_of(size)
        places.append(place)
    return places
