"""The record that readers return, and the named columns that the formats exchange."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._stored import stored_in

Columns = dict[str, np.ndarray]
XYZ = ("x", "y", "z")
RGB = ("red", "green", "blue")


@stored_in("torchsparse3d.data")
@dataclasses.dataclass(eq=False, repr=False)
class PointCloud:
    """Points and their fields. `cloud["name"]` and `cloud.name` are `cloud.fields["name"]`.

    Attributes:
        xyz: `[P, 3]`; float32 where the file stores that in binary, else float64.
        fields: `[P]` or `[P, K]` tensors by lower-case name. A column of words is a NumPy array.
    """

    xyz: Tensor
    fields: dict[str, Any] = dataclasses.field(default_factory=dict)

    def stack(self, *names: str) -> Tensor:
        """float32 `[P, C]`: these fields side by side, as features. "x", "y" and "z" count too."""
        return torch.column_stack([self[name].float() for name in names])

    def __len__(self) -> int:
        return self.xyz.shape[0]

    def __contains__(self, name: str) -> bool:
        return name in XYZ or name in self.fields

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(f"no field {name!r}; this cloud has {', '.join([*XYZ, *self.fields])}")
        return self.xyz[:, XYZ.index(name)] if name in XYZ else self.fields[name]

    def __getattr__(self, name: str) -> Any:
        if name in ("xyz", "fields"):  # not set yet, while unpickling
            raise AttributeError(name)
        try:
            return self[name]
        except KeyError as error:
            raise AttributeError(*error.args) from None

    def __repr__(self) -> str:
        return f"PointCloud(points={len(self)}, dtype={self.xyz.dtype}, fields={list(self.fields)})"


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Puts the file's name before each complaint about it."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def named(names: Iterable[str], arrays: Iterable[np.ndarray]) -> Columns:
    """Columns under lower-case names; a missing or repeated name gets its position."""
    columns: Columns = {}
    for position, (name, array) in enumerate(zip(names, arrays, strict=True)):
        name = name.lower() or f"column_{position}"
        if name in columns and name in XYZ:
            raise ValueError(f"two columns are called {name!r}")
        while name in columns:
            name += f"_{position}"
        columns[name] = array
    return columns


def column_names(given: Sequence[str] | None, width: int, usual: Sequence[str] = ()) -> list[str]:
    """The names of a table that has none of its own: the user's, else xyz and `usual`."""
    if given is None:
        if width < 3:
            raise ValueError(f"it has no xyz: its rows hold {width} values")
        return [*XYZ, *usual, *[""] * width][:width]
    if len(given) != width:
        raise ValueError(f"columns= gives {len(given)} columns, but its rows hold {width} values")
    return list(given)


def chosen_names(
    given: int | Sequence[str] | None, own: Sequence[str] | None = None
) -> Sequence[str] | None:
    """What `columns=` asks for. A mere count keeps the file's `own` names."""
    if not isinstance(given, int):
        return given
    if own is not None and len(own) != given:
        raise ValueError(f"columns= gives {given} columns, but its header names {len(own)}")
    return own or column_names(None, given)


def check_has_xyz(names: Iterable[str]) -> None:
    names = list(names)
    missing = [axis for axis in XYZ if axis not in names]
    if missing:
        raise ValueError(
            f"it has no xyz coordinates ({', '.join(missing)} missing); "
            f"its fields are: {', '.join(names) or 'none'}"
        )


def check_count(claimed: int, held: int, what: str = "points") -> None:
    if not 0 <= claimed <= held:
        raise ValueError(
            f"its header claims {claimed:,} {what}, but it holds {max(held, 0):,}: "
            "the file is truncated or damaged"
        )


def check_nothing_follows(rest: bytes) -> None:
    """Wrong types or counts in a header would otherwise give garbage or lose points."""
    if rest.strip(b"\0\x1a \t\r\n"):
        raise ValueError(
            f"it holds {len(rest):,} bytes more than its header describes: the header's counts or "
            "types are wrong, or the file was written or copied in text mode"
        )


def xyz_of(columns: Columns) -> np.ndarray:
    check_has_xyz(columns)
    if any(columns[axis].ndim != 1 or columns[axis].dtype.kind not in "iuf" for axis in XYZ):
        raise ValueError("x, y and z must each be one number a point")
    narrow = all(columns[axis].dtype.str[1:] in ("f2", "f4") for axis in XYZ)
    return np.stack([columns[axis] for axis in XYZ], 1).astype("f4" if narrow else "f8", copy=False)


def cloud_of(columns: Columns) -> PointCloud:
    fields = {name: _field(array) for name, array in columns.items() if name not in XYZ}
    return PointCloud(torch.from_numpy(xyz_of(columns)), fields)


def _field(array: np.ndarray) -> Any:
    if array.dtype.kind not in "biuf":
        return array
    dtype = array.dtype.newbyteorder("=")
    if dtype.kind == "u" and dtype.itemsize > 1 and int(array.max(initial=0)) < 2**63:
        dtype = np.dtype("i4" if dtype.itemsize == 2 else "i8")  # torch has few unsigned ops
    return torch.from_numpy(np.array(array, dtype, order="C"))


def flattened(columns: Columns) -> Columns:
    """One column for each number: a `[P, K]` field becomes name_0, name_1, ..."""
    names: list[str] = []
    arrays: list[np.ndarray] = []
    for name, array in columns.items():
        names += [name] if array.ndim == 1 else [f"{name}_{k}" for k in range(array.shape[1])]
        arrays += [array] if array.ndim == 1 else list(array.T)
    return named(names, arrays)


def as_records(columns: Columns) -> np.ndarray:
    """Packed little-endian rows."""
    layout = [(name, a.dtype.newbyteorder("<"), a.shape[1:]) for name, a in columns.items()]
    records = np.empty(len(columns["x"]), layout)
    for name, array in columns.items():
        records[name] = array
    return records
