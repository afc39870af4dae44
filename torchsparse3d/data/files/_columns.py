"""The named columns that readers and writers exchange, and the checks that they share."""

import contextlib
import csv
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

Columns = dict[str, np.ndarray]
Header = dict[str, Any]  # see PointCloud.header
XYZ = ("x", "y", "z")
RGB = ("red", "green", "blue")
NORMALS = ("nx", "ny", "nz")


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Puts the file's name before each complaint about it."""
    try:
        yield
    except (ValueError, csv.Error) as error:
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


def spelled(names: Sequence[str], arrays: Iterable[np.ndarray]) -> tuple[Columns, Header]:
    """`named` columns, and a header that has the file's spelling of each."""
    columns = named(names, arrays)
    return columns, {"names": dict(zip(columns, names))}


def spelling(names: Iterable[str], header: Header) -> list[str]:
    return [header.get("names", {}).get(name) or name for name in names]


def in_order(columns: Columns, first: Iterable[str]) -> Columns:
    return {name: columns[name] for name in (*first, *columns) if name in columns}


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


def exactly_as(array: np.ndarray, dtype: np.dtype | str) -> np.ndarray | None:
    """The same numbers in another type, or None if it does not hold them."""
    with np.errstate(invalid="ignore", over="ignore"):
        cast = array.astype(dtype)
        same = (cast == array) & (cast.astype(array.dtype) == array)
    return cast if (same | (np.isnan(cast) & np.isnan(array))).all() else None


def as_declared(column: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Parsed text in the integer type that a header gives it, if it fits that; else float64."""
    integers = None if dtype.kind == "f" else exactly_as(column, dtype)
    return column if integers is None else integers


def fits_float32(array: np.ndarray) -> bool:
    """Whether float32 moves no value by over a millionth of the widest column's extent."""
    finite = np.ma.masked_invalid(array.astype(np.float64))
    if not finite.count():
        return True
    with np.errstate(over="ignore"):
        return np.abs(finite.astype(np.float32) - finite).max() <= 1e-6 * finite.ptp(0).max()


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
