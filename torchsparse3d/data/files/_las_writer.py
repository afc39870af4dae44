"""Writing LAS and LAZ: as the cloud's own file was laid out, or else as version 1.4."""

import math
import struct
from types import ModuleType
from typing import BinaryIO

import numpy as np

from ..._warn import warn
from . import _las_header as las_header
from ._columns import RGB, XYZ, Columns, Header, exactly_as, flattened, spelling, xyz_of
from ._las import import_laspy
from ._las_header import EXTRA_BYTES, GEOTIFF, WKT, WKT_BIT, find, kind

_WITH_TIME = {0: 1, 2: 3}
_WITH_COLOURS = {0: 2, 1: 3, 4: 5, 6: 7, 9: 10}
_WITH_WIDE_CLASSES = {0: 6, 1: 6, 2: 7, 3: 7, 4: 9, 5: 10}
_OLDEST_MINOR_VERSION = (0, 0, 2, 2, 3, 3, 4, 4, 4, 4, 4)  # of each point format
_NARROW = {"classification": 31, "return_number": 7, "number_of_returns": 7}  # below format 6
_EXTRA_TYPES = ("u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f4", "f8")
_DESCRIPTOR = struct.Struct("<2xBB32s76x3d3d32x")  # type, options, name, scales, offsets
_SCALED, _SHIFTED = 8, 16


def write_las(file: BinaryIO, columns: Columns, header: Header, compressed: bool) -> None:
    laspy = import_laspy(compressed)
    xyz = xyz_of(columns).astype(np.float64)
    if not np.isfinite(xyz).all():
        raise ValueError("LAS cannot hold NaN or infinite coordinates: drop them, or use .ply")
    header = las_header.new_header() | header
    fields = {name: array for name, array in columns.items() if name not in XYZ}
    _choose_format(header, fields)
    point_format = laspy.PointFormat(header["point_format"])
    values = _take_standard_fields(laspy, header, fields)
    channels = np.unique(values.get("scanner_channel", 0)) if "wavepacket_size" in values else ()
    if compressed and len(channels) > 1 and values["wavepacket_size"].any():
        raise ValueError("lazrs garbles the waveforms of several scanner channels: use .las")
    ones = np.ones(len(xyz), np.uint8)  # returns are counted from 1
    values.setdefault("number_of_returns", np.maximum(values.setdefault("return_number", ones), 1))
    for position, array in enumerate(_describe_extra_bytes(header, fields)):
        values[f"extra {position}"] = array
        dtype = np.dtype((array.dtype, array.shape[1:]))
        point_format.add_extra_dimension(laspy.ExtraBytesParams(f"extra {position}", dtype))

    layout = laspy.LasHeader(version=f"1.{max(header['version'][1], 2)}", point_format=point_format)
    layout.vlrs.clear()
    layout.extra_vlr_bytes = las_header.packed(header["records"]) + header["padding"]
    for axis, name in enumerate("XYZ"):
        values[name], layout.scales[axis], layout.offsets[axis] = _grid(xyz[:, axis], header, axis)
    points = laspy.PackedPointRecord.zeros(len(xyz), point_format)
    for name, array in values.items() if len(xyz) else ():
        points[name] = array
    with laspy.LasWriter(file, layout, do_compress=compressed, closefd=False) as writer:
        writer.write_points(points)
    las_header.finish(file, header, compressed)


def _choose_format(header: Header, fields: Columns) -> None:
    """Keeps the point format, unless only a larger one holds these fields."""
    number = own = header["point_format"]
    added = {*fields} - {*header.get("extra_bytes", ())}
    if "gps_time" in added:
        number = _WITH_TIME.get(number, number)
    if {*RGB} & added:
        number = _WITH_COLOURS.get(number, number)
    wide = [n for n, top in _NARROW.items() if n in fields and fields[n].max(initial=0) > top]
    if wide:
        number = _WITH_WIDE_CLASSES.get(number, number)
    if number == 7 and "nir" in added and _whole(fields["nir"], 0, 65535):
        number = 8
    is_geotiff = find(header, GEOTIFF) and not find(header, WKT)
    if own < 6 <= number and is_geotiff:
        warn(
            f"{wide[0]} above {_NARROW[wide[0]]} needs point format {number}, in which most "
            "programs ignore this file's GeoTIFF coordinate system: assign it again afterwards"
        )
    if number >= 6 and (own < 6 or not is_geotiff):
        header["global_encoding"] |= WKT_BIT
    header["point_format"] = number
    header["version"] = [1, max(header["version"][1], _OLDEST_MINOR_VERSION[number])]


def _take_standard_fields(laspy: ModuleType, header: Header, fields: Columns) -> Columns:
    """Removes from `fields` those that the point format has a place for."""
    values: Columns = {}
    if header["point_format"] >= 6 and "scan_angle_rank" in fields:
        degrees = np.nan_to_num(fields["scan_angle_rank"]).clip(-180.0, 180.0)
        values["scan_angle"] = (degrees / 0.006).round().astype("i2")
    for dimension in list(laspy.PointFormat(header["point_format"]).dimensions)[3:]:
        name, is_float = dimension.name, dimension.kind == laspy.DimensionKind.FloatingPoint
        # PDAL says GpsTime, and CloudCompare scalar_Intensity.
        others = [
            other
            for other in fields
            if other.removeprefix("scalar_").replace("_", "") == name.replace("_", "")
            and other not in header.get("names", ())
            and name not in fields
        ]
        for given in [*others, name]:
            if given not in fields or fields[given].ndim != 1:
                continue
            if is_float or _whole(fields[given], dimension.min, dimension.max):
                values[name] = fields.pop(given).astype(dimension.dtype or np.uint8)
                break
            if given == name:
                raise ValueError(
                    f"LAS stores {name} as integers from {dimension.min} to {dimension.max}, got "
                    f"{fields[name].min()} to {fields[name].max()}: scale and round it, or give it "
                    "another name"
                )
    return values


def _whole(array: np.ndarray, lowest: int, highest: int) -> bool:
    with np.errstate(invalid="ignore"):
        return bool(((array >= lowest) & (array <= highest) & (array % 1 == 0)).all())


def _describe_extra_bytes(header: Header, fields: Columns) -> list[np.ndarray]:
    """The fields as they are stored. Their descriptors replace those in the header's records."""
    old = next((record for record in header["records"] if kind(record) == EXTRA_BYTES), None)
    data, size = old["data"] if old else b"", _DESCRIPTOR.size
    own = dict(
        zip(header.get("extra_bytes", ()), (data[k : k + size] for k in range(0, len(data), size)))
    )
    extras = []
    for name, array in fields.items():
        if name in own and (stored := _as_described(array, own[name])) is not None:
            extras.append((own[name], stored))
        elif name in header.get("extra_bytes", ()) and name not in own and array.dtype == np.uint8:
            # Bytes that the file left undescribed need a descriptor only if others follow.
            is_last = name == list(fields)[-1]
            extras.append(
                (
                    b"" if is_last else _descriptor("ExtraBytes", 0, math.prod(array.shape[1:])),
                    array,
                )
            )
        else:
            flat = flattened({name: array})
            for label, column in zip(spelling(flat, header), flat.values()):
                extras.append(
                    (_descriptor(label, _EXTRA_TYPES.index(column.dtype.str[1:]) + 1), column)
                )
    record = old or {"user_id": EXTRA_BYTES[0], "record_id": EXTRA_BYTES[1], "description": ""}
    data = b"".join(descriptor for descriptor, _ in extras)
    records = header["records"] if old else [*header["records"], record]
    header["records"] = [
        r | {"data": data} if r is record else r for r in records if data or r is not record
    ]
    return [array.astype(array.dtype.newbyteorder("<")) for _, array in extras]


def _descriptor(name: str, code: int, options: int = 0) -> bytes:
    if len(name.encode()) > 32:
        raise ValueError(f"a field's name in LAS has at most 32 bytes, got {name!r}")
    return _DESCRIPTOR.pack(code, options, name.encode(), *[0] * 6)


def _as_described(array: np.ndarray, descriptor: bytes) -> np.ndarray | None:
    code, options, _, *numbers = _DESCRIPTOR.unpack(descriptor)
    dtype, width = (_EXTRA_TYPES[(code - 1) % 10], (code + 9) // 10) if code else ("u1", options)
    if math.prod(array.shape[1:]) != width:
        return None
    if not code or not options & (_SCALED | _SHIFTED):
        return exactly_as(array, dtype)
    scale = np.array(numbers[:width]) if options & _SCALED else 1
    offset = np.array(numbers[3 : 3 + width]) if options & _SHIFTED else 0
    return _quantized(array, scale, offset, dtype)


def _quantized(
    values: np.ndarray, scale: np.ndarray | float, offset: np.ndarray | float, dtype: str
) -> np.ndarray | None:
    """None unless they give `values` back, but for the rounding of float64."""
    with np.errstate(all="ignore"):
        steps = (values - offset) / scale
        stored = (steps if dtype[0] == "f" else steps.round()).astype(dtype)
        slack = 1e-6 * np.abs(scale) + 4 * np.spacing(np.abs(values, dtype="f8") + np.abs(offset))
        return stored if (np.abs(stored * scale + offset - values) <= slack).all() else None


def _grid(values: np.ndarray, header: Header, axis: int) -> tuple[np.ndarray, float, float]:
    """One coordinate as integers, with their scale and offset."""
    if "scales" in header:
        scale, offset = header["scales"][axis], header["offsets"][axis]
        if (stored := _quantized(values, scale, offset, "i4")) is not None:
            return stored, scale, offset
    low, high = (values.min(), values.max()) if len(values) else (0, 0)
    offset = float(round((low + high) / 2))
    # The finest power of ten at which the coordinates fit 32 bits.
    scale = 10.0 ** math.ceil(math.log10(((high - low) / 2 + 1) / 2e9))
    return ((values - offset) / scale).round().astype("i4"), scale, offset
