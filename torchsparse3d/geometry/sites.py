"""A list of distinct voxels, its index, and the neighbour tables whose rows it numbers."""

import functools
import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._checks import Triple, check_fits_in_memory
from .._eager import is_compiling, never_compiled, outside_modes
from .._pending import current_recorder
from ..backend import index as native
from ..backend.index import Header, Index, Status
from .budget import Budget
from .window import POINTWISE, Window

_NO_CLIP = (0, 0, 0)
_POINTWISE = POINTWISE.flat()
_MOST_ROWS = 2**31 - 2048
# A scan takes under two index nodes a voxel. Scattered voxels take up to ten, after a retry.
_NODES_PER_VOXEL = 3
_BYTES_PER_VOXEL = 80  # its coordinates, index nodes, links and a few features
_MOST_OVERLAP = 125  # past a kernel of 5, three passes over the voxels are faster than one
_MOST_SPARE_ROWS = 2**16  # a MiB of unused coordinates is worth the copy that frees it


class Sites:
    """`coords` is int32 [N, 4] on the CPU or CUDA, and is never changed or shown to the user.

    Inside a captured graph N is a capacity, and `count` holds the rows in use on the device.
    """

    def __init__(
        self,
        coords: Tensor,
        *,
        shape: Triple | None = None,
        batch_size: int | None = None,
        count: Tensor | None = None,
        budget: Budget | None = None,
        index: Index | None = None,
    ) -> None:
        self.coords = coords
        self.rows = coords.shape[0]
        self.built_index = index
        self._begin(count, budget, (shape, batch_size))
        if count is not None and budget is not None:
            budget.counts[self.rows] = count

    def _begin(
        self, count: Tensor | None, budget: Budget | None, limits: tuple[Triple | None, int | None]
    ) -> None:
        self.count = count
        self.budget = budget
        self.limits = limits
        self.own_tables: dict[Any, Any] = {}
        # Not a WeakKeyDictionary: the compiler would tie each graph to that one's keys.
        self._other_tables: list[tuple[weakref.ref[Sites], dict[Any, Any]]] = []
        self._samples: int | None = None

    def adopt(self, coords: Tensor, rows: int, index: Index, samples: int) -> None:
        """Takes the index that a program has built, and checked."""
        self.built_index, self._samples = index, samples

    def tables_toward(self, other: "Sites") -> dict[Any, Any]:
        """The cache of tables that look up `other`. It goes when either list does."""
        if other is self:
            return self.own_tables
        for key, tables in self._other_tables:
            if key() is other:
                return tables
        tables = {}
        if not is_compiling():
            key = weakref.ref(other, functools.partial(_forget_tables, weakref.ref(self)))
            self._other_tables.append((key, tables))
        return tables

    def index(self) -> Index:
        """Builds the index on first use, which is also when a user's coordinates are checked."""
        if self.built_index is None:
            self.built_index = self._build_index()
        return self.built_index

    def samples(self) -> int:
        """One more than the highest batch index."""
        index = self.index()
        if self._samples is None:
            self._samples = max(index.read_header().high[0] + 1, 0)
        return self._samples

    def find(self, coords: Tensor, window: Window = POINTWISE, toward_fine: bool = True) -> Tensor:
        """int32 [taps, Q]: the row that each tap links a query to, or -1."""
        return native.neighbors(coords, None, window.flat(), toward_fine, self.index())

    def reach(self, window: Window, toward_fine: bool, clip: Triple | None) -> "Sites":
        """The sorted sites that a window links these to."""
        recorder = None if toward_fine else current_recorder()
        if recorder and (pending := recorder.derive(self, window, clip)) is not None:
            return pending
        self.index()
        if self.count is None and window.most_overlap(toward_fine) > _MOST_OVERLAP:
            return self._reach_by_axis(window, toward_fine, clip)
        return distinct_sites(self.coords, window, toward_fine, clip, self.count, self.budget)

    def _reach_by_axis(self, window: Window, toward_fine: bool, clip: Triple | None) -> "Sites":
        """A wide window costs its side, not its volume, and a hopeless one is refused early."""
        sites = self
        # For each axis, the most sites that it can merge into one.
        centred = clip is None or window.padding == window.centred_padding()
        merged = window.kernel if not centred else (1, 1, 1) if toward_fine else window.stride
        for axis in range(3):
            fewest = sites.coords.shape[0] // math.prod(merged[axis:])
            window.check_table_fits(fewest, toward_fine, self.coords.device)
            x, y, z = (size * (i == axis) for i, size in enumerate(clip or _NO_CLIP))
            step = (window.along(axis), toward_fine, None if clip is None else (x, y, z))
            sites = distinct_sites(sites.coords, *step, budget=self.budget if axis == 2 else None)
        return sites

    @never_compiled
    @outside_modes
    def _build_index(self) -> Index:
        rows = self.coords.shape[0]
        arguments = (self.coords, self.count, _POINTWISE, True, _NO_CLIP)
        if self.count is not None and self.budget is not None:
            nodes = 2 * _NODES_PER_VOXEL * rows
            return self.budget.build_index(
                lambda: native.build_index(*arguments, nodes, None, wait=False)
            )[0]
        nodes = _NODES_PER_VOXEL * rows
        while True:
            index, header = native.build_index(*arguments, nodes, None, wait=True)
            if header.status != Status.NEEDS_MORE_NODES or nodes > _MOST_ROWS:
                break
            nodes *= 5
        if not within_limits(header, *self.limits):
            raise ValueError(_describe_stray_row(self.coords, *self.limits))
        _raise_for_status(header)
        if header.distinct != rows:
            raise ValueError(_describe_duplicate(self.coords, index))
        self._samples = max(header.high[0] + 1, 0)
        return index


class PendingSites(Sites):
    """Sites that a program is to derive. A look at their voxels runs it."""

    generation: int  # which of the recorder's programs
    numbers: tuple[int, int]  # of this set and its source, in that program

    def __init__(self, recorder: Any, source: Sites, window: Window, clip: Triple | None) -> None:
        self.recorder = recorder
        # Not `source` itself, since a program keeps the tables of every set that is referred to.
        start, steps = vars(source).get("_origin") or (source.coords, ())
        self._origin: tuple[Tensor, tuple[Any, ...]] = (start, (*steps, (window, False, clip)))
        self._begin(None, None, (None, None))

    def __getattr__(self, name: str) -> Any:
        recorder = vars(self).get("recorder")
        if recorder is not None and name in ("coords", "rows", "built_index"):
            recorder.wait_for(self.generation, "a look at the voxels of a new level")
            if origin := vars(self).get("_origin"):
                self._derive_alone(*origin)
        return object.__getattribute__(self, name)

    def _derive_alone(self, coords: Tensor, steps: tuple[Any, ...]) -> None:
        """Their program failed, but its input may have cached them for a second try."""
        for step in steps:
            sites = distinct_sites(coords, *step)
            coords = sites.coords
        self.adopt(coords, sites.rows, sites.index(), sites.samples())

    def check_rows(self, check: Callable[[int, int], None]) -> None:
        """Once they are derived, calls `check` with the rows of these sites and of their source."""
        self.recorder.row_checks.append((self.numbers, check))

    def adopt(self, coords: Tensor, rows: int, index: Index, samples: int) -> None:
        self.coords, self.rows = coords if coords.shape[0] == rows else coords[:rows], rows
        super().adopt(coords, rows, index, samples)
        self.__class__ = Sites  # type: ignore[assignment]
        del self.recorder, self._origin


def _forget_tables(holder: "weakref.ref[Sites]", gone: "weakref.ref[Sites]") -> None:
    if (sites := holder()) is not None:
        sites._other_tables = [entry for entry in sites._other_tables if entry[0] is not gone]


@never_compiled
@outside_modes
def distinct_sites(
    coords: Tensor,
    window: Window = POINTWISE,
    toward_fine: bool = True,
    clip: Triple | None = None,
    count: Tensor | None = None,
    budget: Budget | None = None,
) -> Sites:
    """The sorted, distinct sites that a window reaches. Rows of negative batch are skipped."""
    arguments = (coords, count, window.flat(), toward_fine, clip or _NO_CLIP)
    if count is not None and budget is not None:
        capacity = budget.next_capacity()

        def build() -> tuple[Index, Tensor]:
            out = coords.new_empty(capacity, 4)
            nodes = 2 * _NODES_PER_VOXEL * capacity
            return native.build_index(*arguments, nodes, out, wait=False)[0], out

        index, out = budget.build_index(build)
        return Sites(out, count=index.device_count(), budget=budget, index=index)

    most = coords.shape[0] * window.fan_out(toward_fine)
    if toward_fine and clip is None and most > _MOST_ROWS:
        raise ValueError(f"this layer could make {most:,} voxels; the limit is {_MOST_ROWS:,}")
    if toward_fine and (clip is None or not any(window.padding)):
        fewest = coords.shape[0] * window.fewest_children()
        window.check_table_fits(fewest, True, coords.device)
        check_fits_in_memory("this layer's voxels", _BYTES_PER_VOXEL * fewest, coords.device)
    rows = min(most, coords.shape[0] * (8 if toward_fine else 2), _MOST_ROWS)
    nodes = 2 * (rows if toward_fine else coords.shape[0])
    while True:
        check_fits_in_memory("this layer's voxels", 16 * (rows + nodes), coords.device)
        out = coords.new_empty(rows, 4)
        index, header = native.build_index(*arguments, nodes, out, wait=True)
        if header.status == Status.NEEDS_MORE_NODES and nodes < _MOST_ROWS:
            nodes *= 5
        elif header.status == Status.NEEDS_MORE_ROWS and header.rows_needed <= _MOST_ROWS:
            rows = header.rows_needed
        else:
            break
    _raise_for_status(header)
    if budget is not None:
        budget.sizes.append(header.distinct)
    used = out[: header.distinct]
    if rows - header.distinct > _MOST_SPARE_ROWS:
        used = used.clone()
    return Sites(used, budget=budget, index=index)


def within_limits(header: Header, shape: Triple | None, batch_size: int | None) -> bool:
    low, high = header.low, header.high
    if low[0] < 0 or (batch_size is not None and high[0] >= batch_size):
        return False
    return shape is None or (
        min(low) >= 0 and high[1] < shape[0] and high[2] < shape[1] and high[3] < shape[2]
    )


def _raise_for_status(header: Header) -> None:
    if header.status == Status.TOO_MANY_CELLS:
        raise ValueError(
            "the batch size times the coordinates' bounding box must be at most 2^62 cells, but "
            f"(batch, x, y, z) runs from {header.low} to {header.high}"
        )
    if header.status == Status.PAST_INT32:
        raise ValueError("this layer's output coordinates would not fit in int32")
    if header.status != Status.OK:
        raise ValueError(f"too many voxels: the limit is {_MOST_ROWS:,}")


def shape_advice(space: Tensor, shape: tuple[int, ...] | None) -> str:
    """For coordinates `[N, axes]` outside a shape that was taken to be their maximum."""
    if shape is None or space.min() < 0 or (space > space.new_tensor(shape)).any():
        return ""
    return ". A shape is a size: add 1 to the highest coordinate of each axis"


def _describe_stray_row(coords: Tensor, shape: Triple | None, batch_size: int | None) -> str:
    batch, space = coords[:, 0], coords[:, 1:]
    stray = batch < 0
    problem = "has a negative batch index"
    if batch_size is not None and not stray.any():
        stray = batch >= batch_size
        problem = f"has a batch index outside batch_size {batch_size}"
    if not stray.any():
        stray = ((space < 0) | (space >= coords.new_tensor(shape))).any(1)
        problem = f"is out of bounds for spatial_shape {shape}{shape_advice(space, shape)}"
    row = int(stray.nonzero()[0])
    return f"coords row {row}, (batch, x, y, z) = {tuple(coords[row].tolist())}, {problem}"


def _describe_duplicate(coords: Tensor, index: Index) -> str:
    found = native.neighbors(coords, None, _POINTWISE, True, index)[0].long()
    first = int((torch.bincount(found)[found] > 1).nonzero()[0])
    second = int((found == found[first]).nonzero()[1])
    return (
        f"coords has a duplicate: rows {first} and {second} are both (batch, x, y, z) = "
        f"{tuple(coords[first].tolist())}. Use voxelize to merge the points of a voxel"
    )
