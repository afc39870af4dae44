"""PLY. Read here because trimesh rounds text to float32 and refuses mixed binary polygons."""

import itertools
import re
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from ._cells import is_number
from ._columns import (
    XYZ,
    Columns,
    Header,
    as_declared,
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
from ._lines import Lines, lines_of
from ._lists import NO_LISTS, Lists, parse_lists, spans
from ._numbers import parse_columns
from ._text_writer import write_rows

_NAMES = {"i1": "char", "u1": "uchar", "i2": "short", "u2": "ushort"}
_NAMES |= {"i4": "int", "u4": "uint", "f4": "float", "f8": "double"}
_TYPES = {alias: code for code, name in _NAMES.items() for alias in (name, np.dtype(code).name)}
_TYPES |= {"int64": "i8", "uint64": "u8"}
_BYTE_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}
_HEADER_END = re.compile(rb"(?<=[\r\n])[ \t]*end_header[ \t]*(\r?\n|\r|\Z)")
_BLOCK = 2**14  # rows

_Values = dict[str, np.ndarray | Lists]  # by property; [rows, K] for binary lists of one length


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
    data = path.read_bytes()
    end = _HEADER_END.search(data)
    head = lines_of(data[: end.start() if end else 100])
    if not head or head.at(0).strip().lower() != "ply":
        raise ValueError("it is not a PLY file: it does not start with 'ply'")
    if not end:
        raise ValueError("its header has no 'end_header': the file is truncated or damaged")
    encoding, elements = _parse_header(head[1:])
    wanted = ("vertex", "face") if with_faces else ("vertex",)
    if encoding == "ascii":
        found = _read_ascii(lines_of(data[end.end() :], head.numbers[-1] + 2), elements, wanted)
    else:
        found = _read_binary(data, end.end(), elements, wanted)

    vertices = {k: v for k, v in found.get("vertex", {}).items() if isinstance(v, np.ndarray)}
    columns, header = spelled(list(vertices), vertices.values())
    types = {p.name: p.dtype.str[1:] for e in elements if e.name == "vertex" for p in e.properties}
    header["types"] = dict(zip(columns, map(types.get, vertices)))
    header["comments"] = [text for text in head if text.startswith(("comment", "obj_info"))]
    header["encoding"] = "ascii" if encoding == "ascii" else "binary"
    faces = found.get("face", {})
    corners = faces.get("vertex_indices", faces.get("vertex_index", NO_LISTS))
    if isinstance(corners, np.ndarray):
        corners = Lists(corners.ravel(), np.full(len(corners), corners[:1].size))
    return columns, header, corners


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


def _parse_header(lines: Lines) -> tuple[str, list[_Element]]:
    encoding = ""
    elements: list[_Element] = []
    for row, text in enumerate(lines):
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
            raise lines.fault(row, "is not valid in a PLY header") from None
    return encoding, elements


def _rows_of(element: _Element) -> str:
    return "points" if element.name == "vertex" else f"rows of {element.name}"


def _read_ascii(
    lines: Lines, elements: list[_Element], wanted: tuple[str, ...]
) -> dict[str, _Values]:
    found = {}
    for element in elements:
        check_count(element.rows, len(lines), _rows_of(element))
        if element.name in wanted:
            found[element.name] = _ascii_values(lines[: element.rows], element.properties)
        lines = lines[element.rows :]
    for number, text in zip(lines.numbers, lines):
        if all(map(is_number, text.split())):
            raise ValueError(f"line {number} is a row more than its header counts: {text[:60]!r}")
    return found


def _ascii_values(lines: Lines, properties: list[_Property]) -> _Values:
    if not any(p.length_dtype for p in properties):
        columns = parse_columns(lines, len(properties))
        return {p.name: as_declared(column, p.dtype) for p, column in zip(properties, columns)}
    numbers, widths = parse_lists(lines)
    ends = np.cumsum(widths)
    positions = ends - widths
    values: _Values = {}
    for p in properties:
        first = numbers.take(positions, mode="clip").astype(np.float64)
        lengths = first if p.length_dtype else np.zeros(len(lines))
        if (wrong := ~((lengths >= 0) & (positions + lengths < ends))).any():
            raise lines.fault(int(wrong.argmax()), "is cut short or damaged")
        lengths = lengths.astype(np.int64)
        lists = Lists(numbers[spans(positions + 1, lengths)], lengths)
        values[p.name] = lists if p.length_dtype else as_declared(first, p.dtype)
        positions += 1 + lengths
    return values


def _read_binary(
    data: bytes, start: int, elements: list[_Element], wanted: tuple[str, ...]
) -> dict[str, _Values]:
    found = {}
    for element in (element for element in elements if element.properties):
        smallest_row = sum((p.length_dtype or p.dtype).itemsize for p in element.properties)
        check_count(element.rows, (len(data) - start) // smallest_row, _rows_of(element))
        if rows := _equal_rows(data, start, element):
            found[element.name], start = rows
        elif element.name in wanted:
            starts: list[int] = []
            start = _walk(data, start, element, starts.append)
            found[element.name] = _binary_values(data, np.array(starts), element.properties)
        else:
            start = _skip(data, start, element)
    check_nothing_follows(data[start:])
    return found


def _equal_rows(data: bytes, start: int, element: _Element) -> tuple[_Values, int] | None:
    """The values and their end, if all rows are laid out like the first, as in most files."""
    _walk(data, start, element._replace(rows=min(element.rows, 1)))
    first = _binary_values(data, np.array([start][: element.rows], int), element.properties)
    lengths = {name: len(value.values) for name, value in first.items() if isinstance(value, Lists)}
    layout: list[tuple] = []
    for p in element.properties:
        if p.length_dtype:
            layout += [(f"{p.name} length", p.length_dtype), (p.name, p.dtype, (lengths[p.name],))]
        else:
            layout.append((p.name, p.dtype))
    end = start + element.rows * np.dtype(layout).itemsize
    if end <= len(data):
        rows = np.frombuffer(data, layout, element.rows, start)
        if all((rows[f"{name} length"] == length).all() for name, length in lengths.items()):
            return {p.name: rows[p.name] for p in element.properties}, end
    return None


def _skip(data: bytes, position: int, element: _Element) -> int:
    """Where the rows end. Only the blocks that hold an odd row are walked."""
    for done in range(0, element.rows, _BLOCK):
        block = element._replace(rows=min(element.rows - done, _BLOCK))
        equal = _equal_rows(data, position, block)
        position = equal[1] if equal else _walk(data, position, block)
    return position


def _walk(
    data: bytes, position: int, element: _Element, visit: Callable[[int], None] | None = None
) -> int:
    """Where the rows end. Each row's start depends on the lengths of all lists before it."""
    lists, fixed = [], 0
    for p in element.properties:
        if p.length_dtype:
            # Unsigned, so that a damaged length runs past the end.
            unsigned = np.dtype(p.length_dtype.str.replace("i", "u"))
            read = (
                data.__getitem__ if unsigned.itemsize == 1 else _at_each_byte(data, unsigned).item
            )
            lists.append((read, fixed, p.dtype.itemsize))
        fixed += (p.length_dtype or p.dtype).itemsize
    try:
        if len(lists) == 1 and not visit:  # as in most meshes
            ((read, offset, size),) = lists
            position += offset
            for _ in itertools.repeat(None, element.rows):
                position += read(position) * size + fixed
            position -= offset
        else:
            for _ in range(element.rows):
                if visit:
                    visit(position)
                for read, offset, size in lists:
                    position += read(position + offset) * size
                position += fixed
    except (IndexError, OverflowError):
        position = len(data) + 1
    if position > len(data):
        raise ValueError(f"it ends inside its {element.name} rows: the file is truncated")
    return position


def _binary_values(data: bytes, positions: np.ndarray, properties: list[_Property]) -> _Values:
    values: _Values = {}
    for p in properties:
        items = _at_each_byte(data, p.dtype)
        if p.length_dtype:
            lengths = _at_each_byte(data, p.length_dtype)[positions].astype(np.int64)
            if (lengths < 0).any():
                raise ValueError(f"it is damaged: a list of {p.name} has a negative length")
            positions = positions + p.length_dtype.itemsize
            values[p.name] = Lists(items[spans(positions, lengths, p.dtype.itemsize)], lengths)
            positions = positions + lengths * p.dtype.itemsize
        else:
            values[p.name], positions = items[positions], positions + p.dtype.itemsize
    return values


def _at_each_byte(data: bytes, dtype: np.dtype) -> np.ndarray:
    """A view whose item k is the number that starts at byte k."""
    return np.ndarray(len(data) - dtype.itemsize + 1, dtype, data, strides=1)
