"""PCL's PCD, in its three encodings and with the headers that old versions and PDAL write."""

import re
import struct
from pathlib import Path
from types import ModuleType
from typing import BinaryIO, NamedTuple

import numpy as np

from ..._optional import require
from ..._warn import warn
from ._columns import (
    RGB,
    XYZ,
    Columns,
    Header,
    as_declared,
    as_records,
    check_count,
    check_has_xyz,
    check_nothing_follows,
    fits_float32,
    in_order,
    spelled,
    spelling,
    xyz_of,
)
from ._conventions import PCD_NORMALS
from ._lines import lines_of
from ._numbers import parse_columns
from ._text_writer import write_rows

_DATA_LINE = re.compile(rb"(?<=[\r\n])[ \t]*DATA[ \t]+(\w+)[ \t]*(\r?\n|\r|\Z)")
_PADDING = "_"
_PACKED = {"rgb": RGB, "rgba": (*RGB, "alpha")}
_SHIFTS = (16, 8, 0, 24)
_LZF_BEST_RATIO = 88  # three bytes repeat at most 264


class _Field(NamedTuple):
    name: str
    dtype: np.dtype
    width: int


def read_pcd(path: Path) -> tuple[Columns, Header]:
    data = path.read_bytes()
    end = _DATA_LINE.search(data)
    if not end:
        raise ValueError("it is not a PCD file, or is truncated: its header has no DATA line")
    fields, points, header = _parse_header(data[: end.start()])
    check_has_xyz(field.name.lower() for field in fields)
    body, encoding = data[end.end() :], end[1].decode().lower()
    if encoding == "ascii":
        arrays = _ascii(body, len(data[: end.end()].splitlines()) + 1, fields, points)
    elif encoding == "binary":
        check_count(points, len(body) // _row_bytes(fields))
        check_nothing_follows(body[points * _row_bytes(fields) :])
        rows = np.frombuffer(body, [("", f.dtype, (f.width,)) for f in fields], points)
        arrays = [rows[f"f{position}"] for position in range(len(fields))]
    elif encoding == "binary_compressed":
        arrays = _compressed(body, fields, points)
    else:
        raise ValueError(f"its encoding {encoding!r} is not ascii, binary or binary_compressed")
    kept = [
        (f, a[:, 0] if f.width == 1 else a) for f, a in zip(fields, arrays) if f.name != _PADDING
    ]
    columns, names = spelled([field.name for field, _ in kept], [array for _, array in kept])
    types = {name: field.dtype.str[1:] for name, (field, _) in zip(columns, kept)}
    unpacked = _with_colours_unpacked(dict(columns))
    types |= {name: "u1" for name in unpacked if name not in columns}
    return unpacked, {**names, "types": types, "encoding": encoding, **header}


def write_pcd(file: BinaryIO, columns: Columns, header: Header, encoding: str) -> None:
    columns = _with_colours_packed(columns, header, encoding)
    types = {name: array.dtype for name, array in columns.items()}
    types |= dict.fromkeys(_narrowed(columns, header, encoding), np.dtype("f4"))
    points, height = len(columns["x"]), header.get("height", 1)
    if not points or header.get("width", 0) * height != points:
        height = 1
    lines = [
        "VERSION 0.7",
        "FIELDS " + " ".join(spelling(columns, header)),
        "SIZE " + " ".join(str(dtype.itemsize) for dtype in types.values()),
        "TYPE " + " ".join(dtype.kind.upper() for dtype in types.values()),
        "COUNT " + " ".join(str(a.shape[1] if a.ndim == 2 else 1) for a in columns.values()),
        f"WIDTH {points // height}\nHEIGHT {height}",
        f"VIEWPOINT {header.get('viewpoint', '0 0 0 1 0 0 0')}",
        f"POINTS {points}\nDATA {encoding}\n",
    ]
    file.write("\n".join([*header.get("comments", []), *lines]).encode())
    if encoding != "ascii":  # text keeps every digit
        columns = {name: array.astype(types[name], copy=False) for name, array in columns.items()}
    if encoding == "ascii":
        write_rows(file, columns)
    elif encoding == "binary":
        file.write(as_records(columns).tobytes())
    else:
        records = as_records(columns)
        plain = b"".join(records[name].tobytes() for name in columns)
        if len(plain) >= 2**31:
            raise ValueError('a compressed PCD holds at most 2 GiB: use encoding="binary"')
        packed = _lzf().compress(plain, len(plain) * 17 // 16 + 64) if plain else b""
        file.write(struct.pack("<II", len(packed), len(plain)) + packed)


def _narrowed(columns: Columns, header: Header, encoding: str) -> list[str]:
    """The columns to declare float32, which is all that Open3D and PCL's point types read."""
    stored, was_text = header.get("types", {}), header.get("encoding") == "ascii"
    if was_text and encoding == "ascii":
        names = [n for n in columns if stored.get(n) == "f4" and columns[n].dtype.kind == "f"]
        names = [name for name in names if name not in XYZ]
    else:
        names = [
            name for name in PCD_NORMALS if name in columns and (was_text or name not in stored)
        ]
    if stored.get("x", "f4") != "f4" and (encoding == "ascii" or not was_text):
        return names
    if fits_float32(xyz_of(columns)):
        return [*XYZ, *names]
    warn(
        "float32 would move these points, so the PCD holds doubles, which Open3D reads from a "
        "binary file as zeros and PCL's point types refuse: subtract an origin, or use .ply or .las"
    )
    return names


def _lzf() -> ModuleType:
    return require("lzf", "compressed PCD", "python-neo-lzf")


def _row_bytes(fields: list[_Field]) -> int:
    return sum(field.dtype.itemsize * field.width for field in fields)


def _parse_header(data: bytes) -> tuple[list[_Field], int, Header]:
    lines = [text.split() for text in lines_of(data) if text.split()]
    header = {words[0].lower(): words[1:] for words in lines if len(words) > 1}
    names = header.get("fields", header.get("columns", []))
    defaults = {"type": "f", "size": "4", "count": "1"}
    kinds, sizes, counts = (header.get(key, [v] * len(names)) for key, v in defaults.items())
    try:
        fields = [
            _Field(name, np.dtype(f"<{kind.lower()}{size}"), int(count))
            for name, kind, size, count in zip(names, kinds, sizes, counts, strict=True)
        ]
        width, height = int(header.get("width", [0])[0]), int(header.get("height", [1])[0])
        grid = width * height
        points = int(header.get("points", [grid])[0])
        if any(f.dtype.kind not in "iuf" or not 0 < f.width < 2**16 for f in fields):
            raise ValueError
    except (TypeError, ValueError):
        raise ValueError(
            "its header is damaged: FIELDS, SIZE, TYPE, COUNT, WIDTH or POINTS is not valid"
        ) from None
    if grid and grid != points:
        raise ValueError(f"its header claims {points:,} points, but WIDTH x HEIGHT is {grid:,}")
    comments = [" ".join(words) for words in lines if words[0].startswith("#")]
    viewpoint = " ".join(header.get("viewpoint", "0001000"))
    return (
        fields,
        points,
        {"width": width, "height": height, "viewpoint": viewpoint, "comments": comments},
    )


def _ascii(body: bytes, first_line: int, fields: list[_Field], points: int) -> list[np.ndarray]:
    lines = lines_of(body, first_line)
    lines = lines[~lines.containing("\n#")]
    check_count(points, len(lines))
    columns = iter(parse_columns(lines, sum(field.width for field in fields)))
    return [
        as_declared(np.stack([next(columns) for _ in range(field.width)], 1), field.dtype)
        for field in fields
    ]


def _compressed(body: bytes, fields: list[_Field], points: int) -> list[np.ndarray]:
    """The plain bytes hold one field after another."""
    plain = b""
    if points:
        packed_size, size = struct.unpack("<II", body[:8].ljust(8, b"\xff"))
        check_count(packed_size, len(body) - 8, "compressed bytes")
        check_count(points, min(size, packed_size * _LZF_BEST_RATIO) // _row_bytes(fields))
        try:
            plain = _lzf().decompress(body[8 : 8 + packed_size], points * _row_bytes(fields))
        except ValueError:
            plain = b""
        if len(plain or b"") != size:
            raise ValueError("its compressed data is damaged")
    else:
        check_nothing_follows(body)
    arrays, start = [], 0
    for field in fields:
        array = np.frombuffer(plain, field.dtype, points * field.width, start)
        arrays.append(array.reshape(points, field.width))
        start += array.nbytes
    return arrays


def _with_colours_unpacked(columns: Columns) -> Columns:
    """PCL packs a colour into the bits of one number."""
    for name, channels in _PACKED.items():
        if name not in columns or columns[name].ndim != 1 or "red" in columns:
            continue
        packed = columns.pop(name)
        from_text = packed.dtype == np.float64
        as_integers = from_text and ((packed >= 0) & (packed < 2**32) & (packed % 1 == 0)).all()
        if packed.dtype.kind == "f" and not as_integers:
            packed = packed.astype(np.float32).view(np.uint32)
        for channel, shift in zip(channels, _SHIFTS):
            columns[channel] = (packed.astype(np.uint32) >> shift).astype(np.uint8)
    return columns


def _with_colours_packed(columns: Columns, header: Header, encoding: str) -> Columns:
    stored = header.get("names", {})
    name = "rgba" if "rgba" in stored and "alpha" in columns else "rgb"
    channels = _PACKED[name]
    are_bytes = all(c in columns and columns[c].dtype == np.uint8 for c in channels)
    if name in columns or "red" in stored or not are_bytes:
        return columns
    packed = np.bitwise_or.reduce([columns[c].astype("u4") << s for c, s in zip(channels, _SHIFTS)])
    if header.get("types", {}).get(name) == "f4" and encoding != "ascii":
        packed = packed.view("f4")
    columns = {other: array for other, array in columns.items() if other not in channels}
    return in_order({**columns, name: packed}, stored)
