"""One coordinate map: the peer's coordinates, which are multiples of a stride, as native voxels.

Their axes are reversed. The peer's taps run fastest along the first axis and ours along the last,
so the kernels then read its weights as they are.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._checks import Triple, check_fits_in_memory
from ...geometry import POINTWISE, CoordinateSet, KernelMap, Window
from ...geometry.coordinate_set import UNIT, geometry_device
from ...geometry.sites import Sites, distinct_sites
from ...nn.functional._links import Links
from ._kernel import KernelGenerator, centre_of, offsets_of, places_in_cube

Stride = tuple[int, ...]


def triple(values: Sequence[int], filler: int = 1) -> Triple:
    """A value for each of the peer's axes, in native order."""
    first, second, third = (*values[::-1], filler)[:3]
    return first, second, third


def to_int32(coordinates: Tensor) -> Tensor:
    """Rounded down."""
    if coordinates.is_floating_point() or coordinates.dtype == torch.int64:
        for row in (~(coordinates.abs() < 2**31).all(1)).nonzero()[:1, 0].tolist():
            found = coordinates[row].tolist()
            raise ValueError(f"coordinates must be finite and fit in int32: row {row} is {found}")
    return (coordinates.floor() if coordinates.is_floating_point() else coordinates).int()


def floored(coordinates: Tensor, stride: Sequence[int]) -> Tensor:
    """int32 rows with the batch first, rounded down to multiples of `stride`."""
    if coordinates.is_floating_point():  # the batch may have been scaled and scaled back
        coordinates = torch.cat([coordinates[:, :1].round(), coordinates[:, 1:]], 1)
    whole = to_int32(coordinates)
    return whole if max(stride) <= 1 else whole - whole % whole.new_tensor([1, *stride])


def first_occurrences(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The first row of each distinct value, in order, and each row's place in that list."""
    places = torch.arange(len(rows), device=rows.device)
    if not len(rows):
        return places, places
    shifted = rows.long() - rows.amin(0)
    sizes = (shifted.amax(0) + 1).tolist()
    if math.prod(sizes) < 2**63:  # one key sorts many times faster than a row
        steps = shifted.new_tensor([math.prod(sizes[:i]) for i in range(len(sizes))])
        values, groups = (shifted * steps).sum(1).unique(return_inverse=True)
    else:
        values, groups = rows.unique(dim=0, return_inverse=True)
    firsts = places.new_full((len(values),), len(rows)).scatter_reduce_(0, groups, places, "amin")
    firsts, order = firsts.sort()
    return firsts, order.argsort()[groups]


class Level:
    """`voxels` count in steps of `unit`: the stride, or 1 if some coordinate is no multiple."""

    def __init__(self, voxels: CoordinateSet, stride: Stride, unit: Stride) -> None:
        self.voxels, self.stride, self.unit = voxels, stride, unit
        self._own_maps: dict[tuple[int, ...], KernelMap] = {}

    @staticmethod
    def of(coordinates: Tensor, stride: Stride, merged: bool = False) -> "Level":
        """From int32 rows, in their order. With `merged` they may repeat, and are sorted."""
        aligned = max(stride) > 1 and torch.equal(floored(coordinates, stride), coordinates)
        unit = stride if aligned else (1,) * len(stride)
        device = coordinates.device
        coords = _in_units(coordinates, unit).to(geometry_device(device)).contiguous()
        sites = distinct_sites(coords) if merged else Sites(coords)
        return Level(CoordinateSet(sites, device, UNIT, None, None), stride, unit)

    def _on(self, sites: Sites, stride: Stride, unit: Stride) -> "Level":
        samples = self.voxels.known_batch_size
        return Level(CoordinateSet(sites, self.voxels.device, UNIT, None, samples), stride, unit)

    def __len__(self) -> int:
        return self.voxels.rows

    def coordinates(self) -> Tensor:
        """A new int32 `[N, 1 + D]` in the peer's form."""
        own = _reversed(self.voxels.sites.coords[:, : 1 + len(self.unit)]).to(self.voxels.device)
        return own * own.new_tensor([1, *self.unit])

    def rows_of(self, coordinates: Tensor) -> Tensor:
        """int64: the row of each of the int32 `coordinates`, or -1."""
        queries = _in_units(coordinates, self.unit).to(self.voxels.sites.coords.device)
        exact = (floored(coordinates, self.unit) == coordinates).all(1)
        return self.voxels.rows_of(queries.contiguous()).where(exact, -1)

    def holders(self, coordinates: Tensor) -> Links:
        """Links each of the `coordinates` to the voxel that it rounds down to."""
        return Links(self.rows_of(floored(coordinates, self.stride))[:, None], len(self))

    def coarser(self, stride: Stride) -> "Level":
        steps = triple([new // old for new, old in zip(stride, self.unit)])
        if 0 < math.prod(steps) <= 8:  # the usual strides, which a program derives by itself
            cell = POINTWISE._replace(kernel=steps, stride=steps)
            return self._on(self.voxels.sites.reach(cell, False, None), stride, stride)
        coords = self.voxels.sites.coords
        return self._on(distinct_sites(coords // coords.new_tensor([1, *steps])), stride, stride)

    def expanded(self, kernel: KernelGenerator, stride: Stride, transposed: bool) -> "Level":
        """Every site that the kernel reaches. Unless `transposed`, only multiples of `stride`."""
        own = self.coordinates()
        check_fits_in_memory(
            "the new coordinates", 64 * len(own) * kernel.kernel_volume, own.device
        )
        spacing = [
            s * d for s, d in zip(stride if transposed else self.stride, kernel.kernel_dilation)
        ]
        offsets = own.new_tensor([(0, *offset) for offset in offsets_of(kernel)])
        reached = (own[:, None] + offsets * own.new_tensor([0, *spacing])).flatten(0, 1)
        if not transposed:
            reached = reached[(floored(reached, stride) == reached).all(1)]
        return Level.of(reached, stride, merged=True)

    def window_toward(self, coarse: "Level", kernel: KernelGenerator) -> Window:
        sizes = tuple(kernel.kernel_size), tuple(kernel.kernel_dilation)
        return _window(*sizes, self.stride, self.unit, coarse.unit)

    def own_map(self, kernel: KernelGenerator) -> KernelMap:
        """For a layer that stays on this level."""
        key = (*kernel.kernel_size, *kernel.kernel_dilation)
        if (found := self._own_maps.get(key)) is None:
            sites, window = self.voxels.sites, self.window_toward(self, kernel)
            found = self._own_maps[key] = KernelMap(sites, sites, window, False)
        return found

    def kept(self, rows: Tensor) -> "Level":
        coords = self.voxels.sites.coords
        return self._on(Sites(coords[rows.to(coords.device)]), self.stride, self.unit)

    def interpolation(self, points: Tensor, dtype: torch.dtype) -> Links:
        """Links each point to its cell's corners. Absent ones count as 0, with no rescaling."""
        corners = cell_corners(points, self.stride)
        gaps = (points[:, None, 1:].detach().to(dtype) - corners[..., 1:]).abs()
        weights = (1 - gaps / gaps.new_tensor(self.stride)).prod(2)
        return Links(self.rows_of(corners.flatten(0, 1)).view_as(weights), len(self), weights)

    @functools.cached_property
    def in_unit_steps(self) -> "Level":
        ones = (1,) * len(self.unit)
        return Level(Level.of(self.coordinates(), ones).voxels, self.stride, ones)


def _in_units(coordinates: Tensor, unit: Stride) -> Tensor:
    """A new tensor, in native form."""
    if max(unit) > 1:
        coordinates = coordinates // coordinates.new_tensor([1, *unit])
    coordinates = _reversed(coordinates)
    return coordinates if len(unit) == 3 else torch.nn.functional.pad(coordinates, (0, 1))


def _reversed(coordinates: Tensor) -> Tensor:
    return coordinates.flip(1).roll(1, 1)


def cell_corners(points: Tensor, stride: Stride) -> Tensor:
    """int32 `[P, 2^D, 1 + D]`."""
    low = floored(points.detach(), stride)
    return low[:, None] + low.new_tensor(list(itertools.product([0], *[(0, s) for s in stride])))


class Route(NamedTuple):
    """How a kernel links two levels, in native terms."""

    source: CoordinateSet
    target: CoordinateSet
    window: Window
    transposed: bool

    @staticmethod
    def between(source: Level, target: Level, kernel: KernelGenerator, transposed: bool) -> "Route":
        """The taps lie one stride of the finer level apart, around each voxel of the other."""
        fine, coarse = (target, source) if transposed else (source, target)
        if any(big % small for big, small in zip(coarse.unit, fine.unit)):
            fine = fine.in_unit_steps
        window = fine.window_toward(coarse, kernel)
        sides = (coarse.voxels, fine.voxels) if transposed else (fine.voxels, coarse.voxels)
        return Route(*sides, window, transposed)

    def neighbors(self, kernel: KernelGenerator) -> Tensor:
        """int64 `[target rows, kernel volume]`: the source row of each tap, or -1."""
        self.window.check_table_fits(3 * self.target.rows, False, self.target.device)
        links = KernelMap(self.source.sites, self.target.sites, self.window, self.transposed)
        return links.neighbors()[:, places_in_cube(kernel)].to(self.target.device)


@functools.lru_cache(maxsize=256)
def _window(
    sizes: Stride, dilation: Stride, stride: Stride, unit: Stride, coarse: Stride
) -> Window:
    spacing = [d * max(s // u, 1) for d, s, u in zip(dilation, stride, unit)]
    padding = [centre_of(size) * gap for size, gap in zip(sizes, spacing)]
    steps = [big // small for big, small in zip(coarse, unit)]
    return Window.checked(triple(sizes), triple(steps), triple(padding, 0), triple(spacing))
