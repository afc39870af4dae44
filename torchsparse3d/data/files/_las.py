"""LAS and LAZ, through laspy."""

import math
import struct
from pathlib import Path
from types import ModuleType
from typing import BinaryIO

import numpy as np

from ..._optional import require
from ._cloud import RGB, XYZ, Columns, check_count, flattened, named, xyz_of

_CHUNK = 1_000_000  # reading in parts keeps a false count from allocating
_SMALLEST_HEADER, _SMALLEST_RECORD = 227, 54


def read_las(path: Path) -> Columns:
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(_SMALLEST_HEADER)
    if not start.startswith(b"LASF") or len(start) < _SMALLEST_HEADER:
        raise ValueError("it is not a LAS file, or is truncated: it has no whole 'LASF' header")
    points_start, records, point_format = struct.unpack_from("<IIB", start, 96)
    check_count(points_start, size, "bytes before its points")
    check_count(records, points_start // _SMALLEST_RECORD, "variable-length records")
    compressed = point_format >= 128
    laspy = _laspy(compressed)
    try:
        with laspy.open(path, laz_backend=laspy.LazBackend.Lazrs, read_evlrs=False) as reader:
            header = reader.header
            held = min(size, header.start_of_first_evlr or size) - points_start
            if not compressed:
                check_count(header.point_count, held // header.point_format.size)
            if not header.point_count and held >= header.point_format.size:
                raise ValueError(
                    f"its header counts no points, but {held:,} bytes follow it: "
                    "the writer may not have finished"
                )
            parts = list(reader.chunk_iterator(_CHUNK))
    except (laspy.LaspyException, RuntimeError, struct.error) as error:
        raise ValueError(
            f"it is truncated or damaged, or its header claims too many points ({error})"
        ) from error
    check_count(header.point_count, sum(map(len, parts)))
    parts = parts or [laspy.ScaleAwarePointRecord.zeros(0, header=header)]
    names = [*XYZ, *(n for n in header.point_format.dimension_names if n not in ("X", "Y", "Z"))]
    return named(names, (np.concatenate([np.asarray(p[name]) for p in parts]) for name in names))


def write_las(file: BinaryIO, columns: Columns, compressed: bool) -> None:
    laspy = _laspy(compressed)
    xyz = xyz_of(columns).astype(np.float64)
    if not np.isfinite(xyz).all():
        raise ValueError("LAS cannot hold NaN or infinite coordinates: drop them, or use .ply")
    fields = {name: array for name, array in flattened(columns).items() if name not in XYZ}
    header = laspy.LasHeader(version="1.4", point_format=7 if {*RGB} & {*fields} else 6)
    low, high = (xyz.min(0), xyz.max(0)) if len(xyz) else (np.zeros(3), np.zeros(3))
    header.offsets = ((low + high) / 2).round()
    # The finest power of ten at which the coordinates fit 32 bits.
    header.scales = [10.0 ** math.ceil(math.log10((span / 2 + 1) / 2e9)) for span in high - low]
    standard = {dimension.name: dimension for dimension in header.point_format.dimensions}
    for name, array in fields.items():
        if name not in standard:
            header.add_extra_dim(laspy.ExtraBytesParams(name, array.dtype))
        elif name != "gps_time":
            lowest, highest = standard[name].min, standard[name].max
            if not ((array >= lowest) & (array <= highest) & (array % 1 == 0)).all():
                raise ValueError(
                    f"LAS stores {name} as integers from {lowest} to {highest}, got "
                    f"{array.min()} to {array.max()}: scale and round it, or give it another name"
                )
            fields[name] = array.astype(standard[name].dtype or np.uint8)
    las = laspy.LasData(header, laspy.ScaleAwarePointRecord.zeros(len(xyz), header=header))
    if len(xyz):
        las.x, las.y, las.z = xyz.T
        for name, array in fields.items():
            las[name] = array
    las.write(file, do_compress=compressed)


def _laspy(compressed: bool) -> ModuleType:
    if compressed:
        require("lazrs", "LAZ", "laspy[lazrs]")
    return require("laspy", "LAS", "laspy[lazrs]")
