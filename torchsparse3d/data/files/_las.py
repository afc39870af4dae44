"""Reading LAS and LAZ, through laspy."""

import contextlib
import io
import struct
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from ..._optional import require
from ..._warn import warn
from ._columns import XYZ, Columns, Header, check_count, spelled
from ._las_header import DATE_AT, read_header

_UNCHUNKED = 1  # the compressor of LASzip 1
_LAYERS = {10: 9, 11: 1, 12: 2, 13: 1}  # by kind of item; extra bytes have one each
_BYTES_AT_ONCE = 2**25  # reading in parts keeps a false count from allocating


def read_las(path: Path) -> tuple[Columns, Header]:
    with opened_las(path) as (reader, header):
        own = reader.header
        parts = list(reader.chunk_iterator(_BYTES_AT_ONCE // own.point_format.size))
    check_count(own.point_count, sum(map(len, parts)))
    parts = parts or [import_laspy(False).ScaleAwarePointRecord.zeros(0, header=own)]
    names = [*XYZ, *(n for n in own.point_format.dimension_names if n not in ("X", "Y", "Z"))]
    arrays = [np.concatenate([np.asarray(part[name]) for part in parts]) for name in names]
    check_bounds(path, arrays[:3], own)
    columns, spellings = spelled(names, arrays)
    extra = list(columns)[len(names) - len(list(own.point_format.extra_dimensions)) :]
    return columns, {**spellings, **header, "extra_bytes": extra}


@contextlib.contextmanager
def opened_las(path: Path) -> Iterator[tuple[Any, Header]]:
    """laspy's reader and our header. Damage, also that met while reading, raises `ValueError`."""
    try:
        reader, header = _open(path)
        with reader:
            yield reader, header
    except BaseException as error:
        # A panic of lazrs is no Exception, and its class cannot be imported.
        damage = isinstance(error, RuntimeError | ArithmeticError | struct.error)
        if not damage and type(error).__module__ not in ("pyo3_runtime", "laspy.errors"):
            raise
        raise ValueError(
            f"it is truncated or damaged, or its header claims too many points ({error!r})"
        ) from error


def import_laspy(compressed: bool) -> ModuleType:
    if compressed:
        require("lazrs", "LAZ", "laspy[lazrs]")
    return require("laspy", "LAS", "laspy[lazrs]")


def _open(path: Path) -> tuple[Any, Header]:
    data = path.read_bytes()
    header, points_end, laszip = read_header(data)
    if not np.isfinite([*header["scales"], *header["offsets"]]).all():
        raise ValueError("it is damaged: its scale or offset is not finite")
    laspy = import_laspy(laszip is not None)
    stream = io.BytesIO(data)
    stream.getbuffer()[DATE_AT : DATE_AT + 4] = bytes(4)  # laspy overflows on day 0 of year 1
    if laszip and laszip[0] == _UNCHUNKED:  # lazrs panics unless this too states a chunk size
        at = data.index(laszip) + 12
        stream.getbuffer()[at : at + 4] = struct.pack("<I", 2**32 - 2)
    reader = laspy.open(stream, laz_backend=laspy.LazBackend.Lazrs, read_evlrs=False)
    own = reader.header
    held, size = points_end - own.offset_to_point_data, own.point_format.size
    if laszip is None:
        check_count(own.point_count, held // size)
    elif own.point_count:
        _check_compression(data, laszip, own.offset_to_point_data, size)
    if not own.point_count and held >= size:
        raise ValueError(
            f"its header counts no points, but {held:,} bytes follow it: "
            "the writer may not have finished"
        )
    return reader, header


def _check_compression(data: bytes, laszip: bytes, start: int, point_size: int) -> None:
    """lazrs panics on these, or allocates gigabytes for a false count and ends the process."""
    compressor, count = struct.unpack_from("<H30xH", laszip)
    items = [struct.unpack_from("<2H", laszip, 34 + 6 * k) for k in range(count)]
    if sum(size for _, size in items) != point_size or compressor not in (1, 2, 3):
        raise ValueError("it is damaged: the record of its compression does not fit its points")
    if compressor == _UNCHUNKED:
        return
    (table,) = struct.unpack_from("<q", data, start)
    if table == -1:  # written to a stream
        (table,) = struct.unpack_from("<q", data, len(data) - 8)
    if start < table <= len(data) - 8:
        check_count(struct.unpack_from("<I", data, table + 4)[0], table - start, "chunks")
    # From format 6 on, a chunk is one plain point, a count, and the sizes and bytes of its layers.
    layers = sum(_LAYERS.get(kind, size) for kind, size in items if kind >= min(_LAYERS))
    position, head = start + 8, struct.Struct(f"<{point_size + 4}x{layers}I")
    while layers and position + head.size <= min(table, len(data)):
        size = sum(head.unpack_from(data, position))
        check_count(size, len(data) - position, "bytes in a chunk")
        position += head.size + size


def check_bounds(path: Path, xyz: list[np.ndarray], own: Any) -> None:
    """LAZ has no checksum, and a damaged chunk decodes to points that wander off."""
    if not own.are_points_compressed:
        return
    lows, highs = own.mins - own.scales, own.maxs + own.scales
    outside = np.any([(v < low) | (v > high) for v, low, high in zip(xyz, lows, highs)], 0)
    if outside.any() and not outside[0]:  # else the writer left the bounds unset
        warn(
            f"{path}: {outside.sum():,} points lie outside the bounds in its header, from point "
            f"{outside.argmax():,} on: the file may be damaged"
        )
