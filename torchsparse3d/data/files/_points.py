"""`read_points` and `write_points`: argument checks, and the choice of format."""

import contextlib
import os
import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch

from ..._checks import as_int, check_choice
from ..._warn import warn
from ._cloud import PointCloud, cloud_of, field_name
from ._columns import XYZ, Columns, Header, named, naming
from ._conventions import as_stored, described, translated
from ._las import read_las
from ._las_header import GEOTIFF, WKT, find
from ._las_writer import write_las
from ._mesh import POLYGON_READERS
from ._numpy import read_npy, read_npz, write_npy, write_npz
from ._pcd import read_pcd, write_pcd
from ._ply import write_ply
from ._polygons import write_vertices
from ._raw import read_raw, write_raw
from ._text import read_text
from ._text_writer import write_text

_TEXT = (".xyz", ".pts", ".csv", ".tsv", ".txt", ".asc", ".xyzn", ".xyzrgb")
_SELF_DESCRIBING = (".ply", ".pcd", ".las", ".laz", ".obj", ".off")
_SUFFIXES = (".bin", ".npy", ".npz", *_SELF_DESCRIBING, *_TEXT)
_WITH_WORDS = (".npz", *_TEXT)
_ENCODINGS = {".ply": ("binary", "ascii"), ".pcd": ("binary", "ascii", "binary_compressed")}


def read_points(
    path: str | os.PathLike[str],
    *,
    columns: int | Sequence[str] | None = None,
    decimal: str | None = None,
) -> PointCloud:
    """Reads every stored point of a .bin, NumPy, PLY, PCD, LAS, LAZ, OBJ, OFF or text file.

    Args:
        columns: for .bin, NumPy and text files, the number of columns or their names, such as
            `["x", "y", "z", "label"]`. By default a `.pcd.bin` has 5 and another `.bin` 4.
        decimal: `"."` or `","`, for a text table that could be read either way.

    A file that is truncated, ambiguous, implausible or without xyz raises `ValueError` with its
    name and the reason.

    Returns:
        The points, with their fields and the file's header.

    Example:
        >>> ts3.data.write_points("own.ply", torch.zeros(2, 3), {"label": torch.tensor([4, 7])})
        >>> ts3.data.read_points("own.ply").label.tolist()
        [4, 7]
    """
    path = Path(path)
    if isinstance(columns, str):
        columns = re.split(r"[\s,]+", columns.strip())
    if isinstance(columns, Sequence):
        if not all(isinstance(name, str) for name in columns) or len(columns) < 3:
            raise TypeError(f"columns must be a number, or three or more names, got {columns!r}")
        columns = [name.lower() for name in columns]
    elif columns is not None:
        columns = as_int("columns", columns, 3, 2**16)
    if decimal is not None:
        check_choice("decimal", decimal, (".", ","))
    with naming(path):
        found, header = _read(path, columns, decimal)
        return cloud_of(found, {"format": _format(path), **described(found), **header})


def write_points(
    path: str | os.PathLike[str],
    points: Any,
    fields: Mapping[str, Any] | None = None,
    *,
    encoding: str | None = None,
) -> None:
    """Writes points in the format that the suffix names. The file appears whole or not at all.

    A `PointCloud` written in the format that it came from keeps what its `header` holds. In another
    format, its colours and normals take that format's names and scale.

    Args:
        points: `[P, 3]` as a tensor or array, or a `PointCloud` with its fields.
        fields: `[P]` or `[P, K]` numbers by name; they add to a `PointCloud`'s, or replace
            those of the same name in any letter case. Text tables and .npz also take words.
        encoding: for PLY and PCD, `"binary"` (the default) or `"ascii"`; for PCD also
            `"binary_compressed"`.
    """
    path = Path(path)
    cloud = points if isinstance(points, PointCloud) else PointCloud(points)
    columns = _checked_columns(cloud, fields or {}, path.suffix.lower() in _WITH_WORDS)
    with naming(path):
        suffix = _suffix(path)
        if encoding is not None:
            if suffix not in _ENCODINGS:
                raise ValueError(f"encoding applies to .ply and .pcd, got {suffix}")
            check_choice("encoding", encoding, _ENCODINGS[suffix])
        if cloud.header.get("format") == _format(path):
            columns, header = as_stored(columns, cloud.header), cloud.header
        else:
            if cloud.header.get("format") == "las" and (
                find(cloud.header, WKT) or find(cloud.header, GEOTIFF)
            ):
                warn(f"{path}: the coordinate system is left out; only .las and .laz hold one")
            columns, header = translated(columns, cloud.header, _format(path)), {}
        with written_whole(path) as file:
            _write(file, path, columns, header, encoding or "binary")


@contextlib.contextmanager
def written_whole(path: Path) -> Iterator[BinaryIO]:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _suffix(path: Path) -> str:
    if path.suffix.lower() not in _SUFFIXES:
        raise ValueError(f"the suffix must be one of {', '.join(_SUFFIXES)}, got {path.suffix!r}")
    return path.suffix.lower()


def _format(path: Path) -> str:
    return _suffix(path)[1:].replace("laz", "las")


def _read(
    path: Path, columns: int | Sequence[str] | None, decimal: str | None
) -> tuple[Columns, Header]:
    suffix = _suffix(path)
    if columns is not None and suffix in _SELF_DESCRIBING:
        raise ValueError(f"columns= does not apply to {suffix}, which names its own")
    if suffix == ".bin":
        return read_raw(path, columns), {}
    if suffix in POLYGON_READERS:
        return POLYGON_READERS[suffix](path)[:2]
    if suffix == ".pcd":
        return read_pcd(path)
    if suffix in (".las", ".laz"):
        return read_las(path)
    if suffix in _TEXT:
        return read_text(path, columns, decimal)
    return read_npy(path, columns) if suffix == ".npy" else read_npz(path, columns)


def _write(file: BinaryIO, path: Path, columns: Columns, header: Header, encoding: str) -> None:
    match path.suffix.lower():
        case ".bin":
            write_raw(file, columns, path)
        case ".npy":
            write_npy(file, columns, header)
        case ".npz":
            write_npz(file, columns, header)
        case ".ply":
            write_ply(file, columns, header, encoding)
        case ".pcd":
            write_pcd(file, columns, header, encoding)
        case ".las" | ".laz" as suffix:
            write_las(file, columns, header, suffix == ".laz")
        case ".obj" | ".off" as suffix:
            write_vertices(file, columns, suffix)
        case suffix:
            write_text(file, columns, header, suffix)


def _checked_columns(cloud: PointCloud, added: Mapping[str, Any], with_words: bool) -> Columns:
    xyz = _array("points", cloud.xyz, with_words=False)
    if xyz.ndim != 2 or xyz.shape[1] != 3:
        raise ValueError(
            f"points must have shape [P, 3], got {list(xyz.shape)}; other columns go in fields"
        )
    fields = _merged_fields(cloud, added)
    arrays = list((xyz if xyz.dtype.kind == "f" else xyz.astype(np.float64)).T)
    for name, value in fields.items():
        array = _array(f"field {name!r}", value, with_words)
        if array.ndim not in (1, 2) or len(array) != len(xyz) or array.shape[1:] == (0,):
            raise ValueError(
                f"field {name!r} must have shape [{len(xyz)}] or [{len(xyz)}, K], "
                f"got {list(array.shape)}"
            )
        arrays.append(array[:, 0] if array.shape[1:] == (1,) else array)
    return named([*XYZ, *fields], arrays)


def _merged_fields(cloud: PointCloud, added: Mapping[str, Any]) -> dict[str, Any]:
    """By lower-case name. A field replaces the cloud's, or the file's, of the same name."""
    if not isinstance(added, Mapping):
        raise TypeError(f"fields must be a dict of arrays by name, got {type(added).__name__}")
    from_file = cloud.header.get("names", {})
    merged = {name: value for name, value in cloud.fields.items() if name in from_file}
    for fields in ({k: v for k, v in cloud.fields.items() if k not in from_file}, added):
        given: dict[str, str] = {}
        for name, value in fields.items():
            own = field_name(name, cloud.header) if isinstance(name, str) else ""
            if own not in from_file and (own == "xyz" or not re.fullmatch(r'[^\s,;|"#]+', own)):
                raise ValueError(f"a field's name must be one word other than xyz, got {name!r}")
            if given.setdefault(own, name) != name:
                raise ValueError(f"{given[own]!r} and {name!r} name the same field: rename one")
            merged[own] = value
    return merged


def _array(name: str, value: Any, with_words: bool) -> np.ndarray:
    """An array of a dtype that the formats have."""
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy()
    array = np.asarray(value)
    if with_words and array.dtype.kind in "SU":
        return array.astype(str)
    if with_words and array.dtype == object and all(isinstance(v, str) for v in array.flat):
        return array
    if array.dtype.kind not in "biuf":
        raise TypeError(
            f"{name} must hold numbers, got {array.dtype}; only text tables and .npz hold words"
        )
    return array.astype({"b1": "u1", "f2": "f4"}.get(array.dtype.str[1:], array.dtype), copy=False)
