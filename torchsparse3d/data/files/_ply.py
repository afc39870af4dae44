"""PLY. Read here because trimesh rounds text to float32 and refuses mixed binary polygons."""

import re
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from ._columns import (
    XYZ,
    Columns,
    Header,
    as_records,
    check_count,
    check_nothing_follows,
    exactly_as,
    fits_float32,
    flattened,
    spelled,
    spelling,
    xyz_of,
)
from ._numbers import Line, as_declared, is_number, lines_of, parse_columns, write_rows

_NAMES = {"i1": "char", "u1": "uchar", "i2": "short", "u2": "ushort"}
_NAMES |= {"i4": "int", "u4": "uint", "f4": "float", "f8": "double"}
_TYPES = {alias: code for code, name in _NAMES.items() for alias in (name, np.dtype(code).name)}
_TYPES |= {"int64": "i8", "uint64": "u8"}
_BYTE_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}
_HEADER_END = re.compile(rb"(?<=[\r\n])[ \t]*end_header[ \t]*(\r?\n|\r|\Z)")

Lists = np.ndarray | list[Sequence[float]]  # one list for each row; an array if equally long


class _Property(NamedTuple):
    name: str
    dtype: np.dtype
    length_dtype: np.dtype | None  # set for a list


class _Element(NamedTuple):
    name: str
    rows: int
    properties: list[_Property]


def read_ply(path: Path, with_faces: bool = False) -> tuple[Columns, Header, Lists]:
    """The vertices' columns and, if wanted, the corners of each face."""
    found: dict[str, dict[str, Lists]] = {}
    for name, values in _elements(path.read_bytes(), with_faces):
        found[name] = values
    vertices = {k: v for k, v in found.get("vertex", {}).items() if isinstance(v, np.ndarray)}
    faces = found.get("face", {})
    corners = faces.get("vertex_indices", faces.get("vertex_index", []))
    return *spelled(list(vertices), vertices.values()), corners


def write_ply(file: BinaryIO, columns: Columns, header: Header, encoding: str) -> None:
    columns = {name: _storable(name, array) for name, array in flattened(columns).items()}
    types = {name: array.dtype.str[1:] for name, array in columns.items()}
    for name, stored in header.get("types", {}).items() if encoding == "ascii" else ():
        if (stored, types.get(name)) == ("f4", "f8") and (
            name not in XYZ or fits_float32(xyz_of(columns))
        ):
            types[name] = stored  # text keeps every digit, whatever its type
    lines = [
        "ply",
        f"format {'ascii' if encoding == 'ascii' else 'binary_little_endian'} 1.0",
        *header.get("comments", []),
        f"element vertex {len(columns['x'])}",
        *(
            f"property {_NAMES[types[n]]} {own}"
            for n, own in zip(columns, spelling(columns, header))
        ),
        "end_header\n",
    ]
    file.write("\n".join(lines).encode())
    if encoding == "ascii":
        write_rows(file, columns)
    else:
        file.write(as_records(columns).tobytes())


def _storable(name: str, array: np.ndarray) -> np.ndarray:
    """PLY has no 64-bit integers."""
    if array.dtype.str[1:] in _NAMES:
        return array
    for dtype in ("i4", "u4", "f8"):
        if (cast := exactly_as(array, dtype)) is not None:
            return cast
    raise ValueError(f"PLY cannot hold the 64-bit integers of {name!r}: use .npz or .pcd")


def _elements(data: bytes, with_faces: bool) -> Iterator[tuple[str, dict[str, Lists]]]:
    end = _HEADER_END.search(data)
    header = lines_of(data[: end.start() if end else 100])
    if not header or header[0][1].strip().lower() != "ply":
        raise ValueError("it is not a PLY file: it does not start with 'ply'")
    if not end:
        raise ValueError("its header has no 'end_header': the file is truncated or damaged")
    encoding, elements = _parse_header(header[1:])
    lines = lines_of(data[end.end() :], header[-1][0] + 2) if encoding == "ascii" else []
    position = 0 if encoding == "ascii" else end.end()
    for element in elements:
        what = "points" if element.name == "vertex" else f"rows of {element.name}"
        if encoding != "ascii":
            values, position = _binary(data, position, element, what)
            yield element.name, values
            continue
        check_count(element.rows, len(lines) - position, what)
        if element.name == "vertex" or (with_faces and element.name == "face"):
            yield element.name, _ascii(lines[position : position + element.rows], element)
        position += element.rows
    if encoding != "ascii":
        check_nothing_follows(data[position:])
    for number, text in lines[position:]:
        if all(map(is_number, text.split())):
            raise ValueError(f"line {number} is a row more than its header counts: {text[:60]!r}")


def _parse_header(lines: Sequence[Line]) -> tuple[str, list[_Element]]:
    encoding = ""
    elements: list[_Element] = []
    for number, text in lines:
        try:
            match text.split():
                case ["format", encoding, _]:
                    order = _BYTE_ORDERS[encoding]
                case ["element", name, rows] if encoding:
                    elements.append(_Element(name, int(rows), []))
                case ["property", "list", length, kind, name] if elements:
                    length_dtype = np.dtype(order + _TYPES[length].replace("f", "i"))
                    dtype = np.dtype(order + _TYPES[kind])
                    elements[-1].properties.append(_Property(name, dtype, length_dtype))
                case ["property", kind, name] if elements:
                    dtype = np.dtype(order + _TYPES[kind])
                    elements[-1].properties.append(_Property(name, dtype, None))
                case ["format" | "element" | "property", *_]:
                    raise ValueError
        except (KeyError, ValueError):
            raise ValueError(f"line {number} is not valid in a PLY header: {text[:60]!r}") from None
    return encoding, elements


def _ascii(lines: Sequence[Line], element: _Element) -> dict[str, Lists]:
    properties = element.properties
    if all(p.length_dtype is None for p in properties):
        columns = parse_columns(lines, len(properties))
        return {p.name: as_declared(column, p.dtype) for p, column in zip(properties, columns)}
    values: dict[str, list] = {p.name: [] for p in properties}
    for number, text in lines:
        words = iter(text.split())
        try:
            for p in properties:
                length = 1 if p.length_dtype is None else int(next(words))
                values[p.name].append([float(next(words)) for _ in range(length)])
        except (StopIteration, ValueError):
            raise ValueError(f"line {number} is cut short or damaged: {text[:60]!r}") from None
    return _with_scalars_as_arrays(values, properties)


def _binary(data: bytes, start: int, element: _Element, what: str) -> tuple[dict[str, Lists], int]:
    """An element's values, and where it ends."""
    properties = element.properties
    smallest_row = sum((p.length_dtype or p.dtype).itemsize for p in properties)
    if not smallest_row:
        return {}, start
    check_count(element.rows, (len(data) - start) // smallest_row, what)

    # Most files have lists of one length, so that every row is laid out like the first.
    first, _ = _walk(data, start, element._replace(rows=min(element.rows, 1)))
    lengths = {p.name: sum(map(len, first[p.name])) for p in properties if p.length_dtype}
    layout: list[tuple] = []
    for p in properties:
        if p.length_dtype:
            layout += [(f"{p.name} length", p.length_dtype), (p.name, p.dtype, (lengths[p.name],))]
        else:
            layout.append((p.name, p.dtype))
    end = start + element.rows * np.dtype(layout).itemsize
    if end <= len(data):
        rows = np.frombuffer(data, layout, element.rows, start)
        if all((rows[f"{name} length"] == length).all() for name, length in lengths.items()):
            return {p.name: rows[p.name] for p in properties}, end
    values, end = _walk(data, start, element)
    return _with_scalars_as_arrays(values, properties), end


def _walk(data: bytes, position: int, element: _Element) -> tuple[dict[str, list], int]:
    def take(dtype: np.dtype, count: int) -> tuple:
        nonlocal position
        start, position = position, position + count * dtype.itemsize
        if not start <= position <= len(data):
            raise ValueError(f"it ends inside its {element.name} rows: the file is truncated")
        code = {"i8": "q", "u8": "Q"}.get(dtype.str[1:], dtype.char)
        return struct.unpack_from(f"{dtype.str[0].replace('|', '=')}{count}{code}", data, start)

    values: dict[str, list] = {p.name: [] for p in element.properties}
    for _ in range(element.rows):
        for p in element.properties:
            values[p.name].append(
                take(p.dtype, take(p.length_dtype, 1)[0] if p.length_dtype else 1)
            )
    return values, position


def _with_scalars_as_arrays(
    values: dict[str, list], properties: Sequence[_Property]
) -> dict[str, Lists]:
    scalars = {
        p.name: as_declared(np.array(values[p.name], float).reshape(-1), p.dtype)
        for p in properties
        if p.length_dtype is None
    }
    return {**values, **scalars}
