"""NumPy's .npy and .npz. Nothing is ever unpickled."""

import math
import tokenize
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import IO, BinaryIO

import numpy as np
from numpy.lib import format as npy

from ._columns import (
    XYZ,
    Columns,
    Header,
    as_records,
    check_count,
    chosen_names,
    column_names,
    flattened,
    named,
    spelled,
    spelling,
    xyz_of,
)

_POINT_KEYS = ("xyz", "points", "point_cloud", "pos", "positions", "coord", "coords", "vertices")


def read_npy(path: Path, given: int | Sequence[str] | None) -> tuple[Columns, Header]:
    with path.open("rb") as file:
        array = _read_array(file, path.stat().st_size)
    if array is None:
        raise ValueError("it holds pickled Python objects, which are never loaded: save numbers")
    return _columns(array, given)


def read_npz(path: Path, given: int | Sequence[str] | None) -> tuple[Columns, Header]:
    with path.open("rb") as file:
        found, spellings = _read_archive(file)
    arrays = {name: array for name, array in found.items() if array is not None}
    key = next((key for key in _POINT_KEYS if key in arrays), None)
    if {*XYZ} <= {*arrays} and arrays["x"].ndim == 1:
        columns = {axis: arrays.pop(axis) for axis in XYZ}
        header: Header = {}
    elif key or len(arrays) == len(found) == 1:
        key = key or next(iter(arrays))
        columns, _ = _columns(arrays.pop(key), given)
        header = {"table": spellings[key], "table_columns": list(columns)}
    else:
        names = [name if name in arrays else f"{name} (pickled, never loaded)" for name in found]
        raise ValueError(
            f"it has no xyz: expected an array called {' or '.join(_POINT_KEYS)}, "
            f"got {', '.join(names) or 'none'}"
        )
    rows = (len(xyz_of(columns)),)
    fields = {name: array for name, array in arrays.items() if array.shape[:1] == rows}
    names = [spellings.get(name, name) for name in (*columns, *fields)]
    columns, described = spelled(names, [*columns.values(), *fields.values()])
    return columns, described | header


def write_npy(file: BinaryIO, columns: Columns, header: Header) -> None:
    if "names" in header:  # a structured array
        records = as_records(columns)
        records.dtype.names = tuple(spelling(columns, header))
        return np.save(file, records, allow_pickle=False)
    columns = flattened(columns)
    for name, array in columns.items():
        if array.dtype.kind in "iu" and np.abs(array.astype(float)).max(initial=0) >= 2**53:
            raise ValueError(f"one table cannot hold the 64-bit integers of {name!r}: use .npz")
    np.save(file, np.stack(list(columns.values()), 1), allow_pickle=False)


def write_npz(file: BinaryIO, columns: Columns, header: Header) -> None:
    arrays = {}
    if "table" in header or not header:
        # Other columns stay in the table if they follow xyz, and none would lose a name or a type.
        joined = header.get("table_columns", XYZ)
        unnamed = named(column_names(None, len(joined)), joined)
        kinds = {columns[name].dtype if name in columns else None for name in joined}
        joined = joined if list(unnamed) == joined and len(kinds) == 1 else XYZ
        key = header.get("table", "xyz")
        key = key if key.lower() in _POINT_KEYS or len(joined) == len(columns) else "xyz"
        arrays[key] = np.stack([columns[name] for name in joined], 1)
        columns = {name: array for name, array in columns.items() if name not in joined}
    arrays.update(zip(spelling(columns, header), columns.values()))
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array.astype(str) if array.dtype == object else array)


def _read_archive(source: BinaryIO) -> tuple[dict[str, np.ndarray | None], dict[str, str]]:
    """The arrays by lower-case name, and the archive's spelling of each."""
    found: dict[str, np.ndarray | None] = {}
    spellings = {}
    try:
        with zipfile.ZipFile(source) as archive:
            for member in archive.infolist():
                with archive.open(member) as file:
                    own = member.filename.removesuffix(".npy")
                    name = own.lower() + f"_{len(found)}" * (own.lower() in found)
                    spellings[name] = own
                    found[name] = _read_array(file, member.file_size)
    # A damaged flag reads as encryption or an unknown method, and a damaged offset as a bad seek.
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError) as error:
        raise ValueError(f"it is not an .npz archive, or is truncated ({error})") from error
    return found, spellings


def _read_array(file: IO[bytes], size: int) -> np.ndarray | None:
    """None for an array of pickled objects."""
    try:
        old = npy.read_magic(file) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(file)
    except (ValueError, SyntaxError, TypeError, tokenize.TokenError) as error:
        raise ValueError(f"it is not a NumPy array, or is truncated ({error})") from error
    if dtype.hasobject:
        return None
    check_count(math.prod(shape) * dtype.itemsize, size - file.tell(), f"bytes (shape {shape})")
    file.seek(0)
    return npy.read_array(file, allow_pickle=False)


def _columns(array: np.ndarray, given: int | Sequence[str] | None) -> tuple[Columns, Header]:
    if array.dtype.names:
        names = array.dtype.names
        given = chosen_names(given, names) or names
        return spelled(column_names(given, len(names)), (array.ravel()[n] for n in names))
    if array.ndim == 3 and len(array) == 1:
        array = array[0]
    if array.ndim != 2:
        raise ValueError(f"it has no xyz: expected shape [P, 3 or more], got {list(array.shape)}")
    if given is None and 3 <= len(array) <= 9 and array.shape[1] > 32:
        raise ValueError(f"its shape {list(array.shape)} has the points in columns: transpose it")
    return named(column_names(chosen_names(given), array.shape[1]), array.T), {}
