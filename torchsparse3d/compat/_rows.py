"""A peer's coordinates, checked and translated into a native coordinate set."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._checks import INTEGERS, Triple, check_tensor
from .._eager import outside_modes
from .._warn import warn
from ..backend.index import Header
from ..geometry import CoordinateSet
from ..geometry.coordinate_set import UNIT
from ..geometry.sites import PendingSites, distinct_sites, shape_advice
from ..nn.functional._links import Links


class Frame(NamedTuple):
    """How to read a peer's coordinate tensor."""

    name: str  # the peer's word for it
    axes: int = 3  # missing axes are appended, with extent 1
    shape: tuple[int, ...] | None = None
    batch_size: int | None = None
    batch_last: bool = False
    unit: Triple = UNIT  # the stored size of one voxel
    negative: bool = False  # whether coordinates may be, where there is no shape
    swapped: str = ""  # what to say if the batch seems to be at the other end of the rows

    def native_shape(self) -> Any:
        return None if self.shape is None else self.shape + (1,) * (3 - self.axes)


class Duplicates:
    """What to do about rows that share a voxel. It holds for the whole process."""

    strict = False
    warned = False


class Rows:
    """Immutable. With duplicates, `voxels` is the sorted distinct set, and two links relate it to
    the rows: `lowest` gathers each voxel's lowest row, and `spread` each row's voxel.
    """

    __slots__ = ("frame", "lowest", "spread", "voxels")

    def __init__(self, voxels: CoordinateSet, frame: Frame, voxel_of_row: Tensor | None = None):
        self.voxels = voxels
        self.frame = frame
        self.lowest: Links | None = None
        self.spread: Links | None = None
        if voxel_of_row is not None:
            self.spread = Links(voxel_of_row[:, None], voxels.rows)
            rows, starts = self.spread.by_column()
            self.lowest = Links(rows[starts[:-1], None], self.count)

    @property
    def count(self) -> int:
        return self.voxels.rows if self.spread is None else self.spread.members.shape[0]

    def per_voxel(self, feats: Tensor) -> Tensor:
        return feats if self.lowest is None else self.lowest.gather(feats)

    def per_row(self, feats: Tensor) -> Tensor:
        return feats if self.spread is None else self.spread.gather(feats)

    @outside_modes
    def shown(self) -> Tensor:
        """A new int32 tensor in the peer's form."""
        frame = self.frame
        with torch.inference_mode(False):  # inference tensors do not count their edits
            voxels = self.voxels
            is_padded = voxels.sites.count is not None
            coords = voxels.shown_coords() if is_padded else voxels.sites.coords.to(voxels.device)
            if self.spread is not None:
                coords = coords[self.spread.members[:, 0]]
            coords = coords[:, : 1 + frame.axes].clone(memory_format=torch.contiguous_format)
            if frame.unit != UNIT:
                coords[:, 1:] *= _per_column(frame.unit, coords)
            return coords.roll(-1, 1) if frame.batch_last else coords

    def __reduce__(self) -> tuple[Any, ...]:
        return index_rows, (self.shown(), self.frame, False)


def unchecked_voxels(given: Tensor, frame: Frame) -> CoordinateSet:
    check_tensor(frame.name, given, ("N", 1 + frame.axes), INTEGERS)
    coords = given.roll(1, 1) if frame.batch_last else given
    if frame.unit != UNIT:
        coords = _in_own_units(coords, given, frame)
    if frame.axes < 3:
        coords = torch.nn.functional.pad(coords, (0, 3 - frame.axes))
    return CoordinateSet.from_coords(coords, UNIT, frame.native_shape(), frame.batch_size)


@outside_modes
def index_rows(given: Tensor, frame: Frame, report_duplicates: bool = True) -> Rows:
    """Checks and indexes a peer's coordinates."""
    voxels = unchecked_voxels(given, frame)
    coords = voxels.sites.coords
    try:
        index = voxels.sites.index()
    except ValueError:
        pass  # stray or repeated rows, told apart below
    else:
        if frame.shape is None:
            header = index.read_header()
            if not frame.negative and min(header.low) < 0:
                _check_bounds(coords, given, frame)
            _warn_if_swapped(coords, header, frame)
        return Rows(voxels, frame)
    _check_bounds(coords, given, frame)
    sites = distinct_sites(voxels.sites.coords)
    _warn_if_swapped(coords, sites.index().read_header(), frame)
    samples = sites.samples() if frame.batch_size is None else frame.batch_size
    distinct = CoordinateSet(sites, given.device, UNIT, voxels.spatial_shape, samples)
    rows = Rows(distinct, frame, distinct.rows_of(voxels.sites.coords))
    if report_duplicates:
        _report_duplicates(rows, given)
    return rows


def _warn_if_swapped(coords: Tensor, header: Header, frame: Frame) -> None:
    """torchsparse moved the batch from the last column to the first. Either order is valid input.

    A batch column starts at 0, has fewer values than an axis, and is usually in order.
    """
    other = 1 if frame.batch_last else 3
    samples, extent = header.high[0] + 1, header.high[other] + 1
    if not frame.swapped or header.low[other] != 0 or samples <= max(extent, 4):
        return
    if (samples > 8 and samples >= 4 * extent) or (coords[:, 0].diff() < 0).any():
        warn(f"{frame.name} gives {samples} samples, and an axis of size {extent}. {frame.swapped}")


def _per_column(unit: Triple, like: Tensor) -> Tensor | int:
    return unit[0] if len(set(unit)) == 1 else like.new_tensor(unit)


def _in_own_units(coords: Tensor, given: Tensor, frame: Frame) -> Tensor:
    unit = _per_column(frame.unit, coords)
    problem = f"is not a multiple of the tensor's stride {frame.unit}"
    _refuse_first((coords[:, 1:] % unit != 0).any(1), given, frame, problem)
    return torch.cat([coords[:, :1], coords[:, 1:] // unit], 1)


def _check_bounds(coords: Tensor, given: Tensor, frame: Frame) -> None:
    batch, space = coords[:, 0].long(), coords[:, 1 : 1 + frame.axes].long()
    swapped = frame.swapped and f". {frame.swapped}"
    _refuse_first(batch < 0, given, frame, "has a negative batch index" + swapped)
    if frame.batch_size is not None:
        problem = f"has a batch index outside the batch size {frame.batch_size}"
        _refuse_first(batch >= frame.batch_size, given, frame, problem)
    if frame.shape is not None:
        outside = ((space < 0) | (space >= space.new_tensor(frame.shape))).any(1)
        problem = f"is out of bounds for the spatial shape {list(frame.shape)}"
        problem += shape_advice(space, frame.shape) if len(space) else ""
        _refuse_first(outside, given, frame, problem)
    elif not frame.negative:
        problem = (
            "is negative; shift the scene, or call tensor.set_allow_negative_coordinates(True)"
        )
        _refuse_first((space < 0).any(1), given, frame, problem + swapped)


def _refuse_first(wrong: Tensor, given: Tensor, frame: Frame, problem: str) -> None:
    if wrong.any():
        row = int(wrong.nonzero()[0])
        raise ValueError(f"{frame.name} row {row}, {given[row].tolist()}, {problem}")


def warn_if_emptied(source: Rows, target: Rows, remedy: str) -> None:
    def check(rows: int, source_rows: int) -> None:
        if source_rows and not rows:
            warn(f"this layer's border rule leaves no voxel of its input: {remedy}")

    sites = target.voxels.sites
    if type(sites) is PendingSites:
        sites.check_rows(check)
    else:
        check(target.count, source.count)


def _report_duplicates(rows: Rows, given: Tensor) -> None:
    if Duplicates.warned and not Duplicates.strict:
        return
    assert rows.lowest is not None and rows.spread is not None
    lowest = rows.lowest.members[rows.spread.members[:, 0], 0]
    second = int((lowest != torch.arange(rows.count, device=lowest.device)).nonzero()[0])
    found = (
        f"{rows.frame.name} has {rows.count - rows.voxels.rows} duplicate rows: rows "
        f"{int(lowest[second])} and {second} are both {given[second].tolist()}"
    )
    if Duplicates.strict:
        raise ValueError(f"{found}. Merge them, or leave out install(strict=True)")
    warn(
        f"{found}. Every row is kept, and a voxel's neighbours read its lowest row. This is said "
        "once; torchsparse3d.compat.install(strict=True) makes it an error",
    )
    Duplicates.warned = True
