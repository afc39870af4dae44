"""Cuts clouds of any size and position into windows that a network can take.

A network sees heights above the nearby ground and never a position, so it can take any window.
Sizes here are in voxels.
"""

import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from ..data import augment_scan
from ._clouds import Columns, Features

LEFT_OUT = -2  # the label of a point that belongs to another split
# By the side of a cell: its own lowest point, the lowest of the nine around, or their opening.
_GROUND_GUESSES = {1: ("own", "opened"), 2: ("opened",), 8: ("opened",), 32: ("around",)}
GEOMETRY_CHANNELS = 1 + sum(map(len, _GROUND_GUESSES.values()))
_CELL = 32  # of the index; a multiple of the network's strides, so all tiles share their voxels
_FEWEST_TILE_CELLS = 8
_ROWS_AT_ONCE = 2**20
_MOST_CROP_POINTS, _MOST_TILE_POINTS = 300_000, 2**20
_POINTS_A_VOXEL = 1.5
_NORMALS = (("nx", "ny"), ("normal_x", "normal_y"), ("normalx", "normaly"))


class Window(NamedTuple):
    """Points as a network takes them."""

    xyz: Tensor
    feats: Tensor
    labels: Tensor


class _Tile(NamedTuple):
    first: np.ndarray  # the core's cells
    end: np.ndarray
    turn: int  # it takes every `turns`th point
    turns: int


class Grid:
    """Square cells over a cloud, and where each one's points lie once they are sorted by cell."""

    def __init__(self, low: np.ndarray, side: float, depth: int, keys: np.ndarray) -> None:
        self.low, self.side, self.depth = low, side, depth
        starts = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))[: len(keys)]
        self.keys, self.starts = keys[starts].astype(np.int64), np.append(starts, len(keys))

    def spans(self, first: np.ndarray, end: np.ndarray) -> list[tuple[int, int]]:
        """The runs of sorted points in a rectangle of cells."""
        rows = np.arange(max(first[0], 0), end[0])[:, None] * self.depth
        bounds = rows + np.clip([first[1], end[1]], 0, self.depth)
        return [
            (a, b) for a, b in self.starts[np.searchsorted(self.keys, bounds)].tolist() if a < b
        ]


def sorted_by_cell(
    cloud: Columns, voxel_size: float, labels: np.ndarray | None = None
) -> tuple[Grid, np.ndarray]:
    """The grid, and the rows in its order, without those that are not finite or are left out."""
    usable, low, high = np.empty(len(cloud.xyz), bool), np.full(3, np.inf), np.full(3, -np.inf)
    for rows in chunks(len(usable)):
        usable[rows] = np.isfinite(cloud.xyz[rows]).all(1)
        if labels is not None:
            usable[rows] &= labels[rows] != LEFT_OUT
        own = np.ascontiguousarray(cloud.xyz[rows][usable[rows]].T)
        low = np.minimum(low, own.min(1, initial=np.inf))
        high = np.maximum(high, own.max(1, initial=-np.inf))
    side = _CELL * voxel_size
    if not usable.any():
        return Grid(np.zeros(3), side, 1, np.empty(0, np.int64)), np.empty(0, np.int64)
    # Files round coordinates to a lattice, whose points must not lie on the voxels' faces.
    low -= voxel_size / math.pi
    extent = (high - low) / voxel_size
    if extent.max() > 2**31 or extent[2] > 2**20:
        raise ValueError(
            f"{cloud.name} spans {np.round(high - low, 1).tolist()}, too much for voxels of "
            f"{voxel_size}: check its units, and remove stray points"
        )
    width, depth = (int(cells) + 2 for cells in extent[:2] // _CELL)
    keys = np.full(len(usable), -1, np.int32 if width * depth < 2**31 else np.int64)
    for rows in chunks(len(usable)):
        cells = ((cloud.xyz[rows][usable[rows], :2] - low[:2]) / side).astype(np.int64)
        keys[rows][usable[rows]] = cells[:, 0] * depth + cells[:, 1]
    dropped = len(usable) - int(usable.sum())
    order = np.argsort(keys, kind="stable")[dropped:]
    keys.sort()
    return Grid(low, side, depth, keys[dropped:]), order


def chunks(count: int) -> Iterator[slice]:
    return (slice(first, first + _ROWS_AT_ONCE) for first in range(0, count, _ROWS_AT_ONCE))


def with_geometry(xyz: Tensor, feats: Tensor, voxel_size: float) -> Tensor:
    """`feats` after a 1 and each point's heights above the ground, as guessed at several scales."""
    if len(xyz) == 0:
        return feats.new_zeros(0, GEOMETRY_CHANNELS + feats.shape[1])
    finest, grounds = (xyz[:, :2] / voxel_size).floor().long(), []
    for size, guesses in _GROUND_GUESSES.items():
        cells = finest // size
        cells -= cells.amin(0)
        width, depth = (cells.amax(0) + 1).tolist()
        keys = cells[:, 0] * depth + cells[:, 1]
        own = xyz.new_full((width * depth,), math.inf).scatter_reduce_(0, keys, xyz[:, 2], "amin")
        around = -nn.functional.max_pool2d(-own.view(1, width, depth), 3, 1, 1)
        opened = nn.functional.max_pool2d(around, 3, 1, 1)  # unlike `around`, it follows a slope
        maps = {"own": own, "around": around, "opened": opened}
        grounds += [maps[guess].flatten()[keys] for guess in guesses]
    # Centimetres matter near the ground, and metres in a tree.
    heights = ((xyz[:, 2:] - torch.stack(grounds, 1)) * (8 / voxel_size)).asinh() / 2
    return torch.cat([torch.ones(len(xyz), 1), heights, feats], 1)


class Tiles:
    """The overlapping tiles of one cloud. Each finite point is in the core of exactly one."""

    def __init__(
        self,
        cloud: Columns,
        features: Features,
        voxel_size: float,
        tile_size: float,
        labels: np.ndarray | None = None,
    ) -> None:
        self._cloud, self._features, self._voxel_size = cloud, features, voxel_size
        self._grid, self._order = sorted_by_cell(cloud, voxel_size, labels)
        side = max(math.ceil(tile_size / self._grid.side), _FEWEST_TILE_CELLS)
        cells = np.stack(np.divmod(self._grid.keys, self._grid.depth), 1)
        corners = np.unique(cells // side, axis=0) * side
        self._tiles = [tile for first in corners for tile in self._bounded(first, first + side)]

    def __len__(self) -> int:
        return len(self._tiles)

    def __iter__(self) -> Iterator[tuple[np.ndarray, Window]]:
        """The cloud's rows in each core, and a window that starts with them."""
        grid = self._grid
        for first, end, turn, turns in self._tiles:
            # The network sees one cell beyond the core, and the heights look two cells out.
            core, seen, wide = (
                np.concatenate([np.arange(a + (turn - a) % turns, b, turns) for a, b in spans])
                for spans in (grid.spans(first - k, end + k) for k in range(3))
            )
            if len(core) == 0:
                continue
            rings = (np.setdiff1d(b, a, True) for a, b in ((core, seen), (seen, wide)))
            rows = self._order[np.concatenate([core, *rings])]
            origin = grid.low + np.append(first * grid.side, 0)
            xyz = torch.from_numpy((self._cloud.xyz[rows] - origin).astype(np.float32))
            feats = with_geometry(xyz, self._features.scaled(self._cloud, rows), self._voxel_size)
            labels = torch.full((len(seen),), -1)
            yield rows[: len(core)], Window(xyz[: len(seen)], feats[: len(seen)], labels)

    def _bounded(self, first: np.ndarray, end: np.ndarray) -> Iterator[_Tile]:
        """A tile with too many points is halved, and a small one takes its points in turns."""
        core, wide = (sum(b - a for a, b in self._grid.spans(first - k, end + k)) for k in (0, 2))
        turns, axis = math.ceil(wide / _MOST_TILE_POINTS), (end - first).argmax()
        if core and turns > 1 and (end - first)[axis] > 4:
            half = (end - first) // 2 * (np.arange(2) == axis)
            yield from self._bounded(first, end - half)
            yield from self._bounded(np.where(half, end - half, first), end)
        elif core:
            yield from (_Tile(first, end, turn, turns) for turn in range(turns))


class Crops(Dataset[Window]):
    """Round crops of labelled clouds, which are kept on disk in the order of their cells.

    The crops centred on a class grow with the root of its points, so rare classes come oftener.
    """

    def __init__(
        self, folder: Path, features: Features, voxel_size: float, tile_size: float, augment: bool
    ) -> None:
        self._folder, self._features, self._augment = folder, features, augment
        self._voxel_size, self._radius = voxel_size, tile_size / math.sqrt(math.pi)
        self._grids: list[Grid] = []
        self._centres: list[np.ndarray] = []
        self._ends = [0]
        self.area = 0.0  # of the cells that hold points

    def add(self, cloud: Columns, labels: np.ndarray) -> None:
        grid, order = sorted_by_cell(cloud, self._voxel_size, labels)
        random, centres = np.random.default_rng(len(self._grids)), [np.empty((0, 2), np.float32)]
        with (self._folder / str(len(self._grids))).open("wb") as file:
            for part in chunks(len(order)):
                rows = order[part]
                xyz, own = cloud.xyz[rows] - grid.low, labels[rows]
                table = np.column_stack([xyz, own, self._features.scaled(cloud, rows)]).astype("f4")
                table.tofile(file)
                for label in np.unique(own[own >= 0]):
                    places = table[own == label, :2]
                    centres.append(random.choice(places, math.isqrt(4 * len(places))))
        self._grids.append(grid)
        self._centres.append(np.concatenate(centres))
        self._ends.append(self._ends[-1] + len(self._centres[-1]))
        self.area += len(grid.keys) * grid.side**2

    def __len__(self) -> int:
        return self._ends[-1]

    def __getitem__(self, index: int) -> Window:
        number = int(np.searchsorted(self._ends, index, side="right")) - 1
        centre = self._centres[number][index - self._ends[number]]
        centre = centre + (torch.rand(2).numpy() - 0.5) * self._radius
        table = self._around(number, centre)
        table[:, :2] -= torch.from_numpy(centre)
        if len(table) > _MOST_CROP_POINTS:
            table = table[torch.randperm(len(table))[:_MOST_CROP_POINTS]]
        inside = table[:, :2].norm(dim=1) <= self._radius
        table[:, 2] += torch.rand(()) * 16 * self._voxel_size - table[:, 2].min()
        if self._augment:
            table = self._turned(table)
        feats = with_geometry(table[:, :3], table[:, 4:], self._voxel_size)
        return Window(table[inside, :3], feats[inside], table[inside, 3].long())

    def _around(self, number: int, centre: np.ndarray) -> Tensor:
        grid, width = self._grids[number], 4 + len(self._features.names)
        reach = self._radius + grid.side
        first, last = (((centre + sign * reach) // grid.side).astype(int) for sign in (-1, 1))
        parts = [
            np.fromfile(self._folder / str(number), "f4", (b - a) * width, offset=4 * a * width)
            for a, b in grid.spans(first, last + 1)
        ]
        return torch.from_numpy(np.concatenate(parts)).view(-1, width)

    def _turned(self, table: Tensor) -> Tensor:
        axes = augment_scan(torch.eye(3), rotation=math.pi, scale=(0.9, 1.1)).points
        names = self._features.names
        normals = [[4 + names.index(n) for n in pair] for pair in _NORMALS if {*pair} <= {*names}]
        for columns in ([0, 1], *normals):
            table[:, columns] = (table[:, columns, None] * axes[:2, :2]).sum(1) / axes[2, 2]
        table[:, :3] *= axes[2, 2]
        return table


def patch_of(xyz: np.ndarray, count: int = 200_000) -> np.ndarray:
    """About `count` distinct points of a square in the cloud, at its full density, near 0."""
    some = xyz[:: max(len(xyz) // 100_000, 1)].astype(np.float64)
    some = some[np.isfinite(some).all(1)]
    centre = some[np.abs(some - np.median(some, 0))[:, :2].max(1).argmin()]
    reach = np.quantile(np.abs(some - centre)[:, :2].max(1), min(count / len(xyz), 1))
    parts = (xyz[rows] - centre for rows in chunks(len(xyz)))
    near = [p[(np.abs(p[:, :2]) <= reach).all(1) & np.isfinite(p[:, 2])] for p in parts]
    return np.unique(np.concatenate(near), axis=0)


def voxel_size_for(patch: np.ndarray, most_layers: int) -> float:
    """The finest round size at which surfaces hang together, and the scene is not too many high."""
    low, high = np.quantile(patch, (0.01, 0.99), axis=0)
    finest = max((high - low)[2] / most_layers, (high - low).max() / 1e4, 1e-6)
    powers = itertools.count(math.floor(math.log10(finest)))
    sizes = (float(f"{digits}e{power}") for power in powers for digits in (1, 1.5, 2, 3, 4, 5, 7))
    return next(
        size
        for size in sizes
        if size >= finest
        and (len(_voxels(patch, size)) * _POINTS_A_VOXEL <= len(patch) or size > (high - low).max())
    )


def tile_size_for(patch: np.ndarray, voxel_size: float, voxels: int) -> float:
    """The side of a square that usually holds about so many voxels."""
    places = _voxels(patch, voxel_size)[:, :2]
    count = min(voxels, len(places))
    centres = places[:: max(len(places) // 8, 1)]
    reach = np.median([np.sort(np.abs(places - own).max(1))[count - 1] for own in centres])
    return float(f"{np.clip(2 * reach * math.sqrt(voxels / count), 48, 1024) * voxel_size:.2g}")


def _voxels(points: np.ndarray, size: float) -> np.ndarray:
    cells = np.floor(points / size).clip(-(2**19), 2**19).astype(np.int64)
    return cells[np.unique(cells @ [2**42, 2**21, 1], return_index=True)[1]]
