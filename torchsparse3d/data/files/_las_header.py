"""The parts of a LAS file around its points, kept byte for byte.

laspy rewrites the records that it knows, and fails on some dates and texts that real files have.
"""

import datetime
import struct
from typing import Any, BinaryIO

from ..._version import __version__
from ._columns import Header, check_count

Record = dict[str, Any]  # user_id, record_id, description and data

WKT_BIT = 16
EXTRA_BYTES, WAVEFORMS = ("LASF_Spec", 4), ("LASF_Spec", 65535)
WKT, GEOTIFF = ("LASF_Projection", 2112), ("LASF_Projection", 34735)
LASZIP = ("laszip encoded", 22204)
DATE_AT = 90

_SMALLEST_HEADER = 227
_IDENTITY = struct.Struct("<HH16sBB32s32sHH")  # after the signature
_RECORD = {False: struct.Struct("<2x16sHH32s"), True: struct.Struct("<2x16sHQ32s")}
_BYTE_OFFSETS = (LASZIP, ("copc", 1), ("copc", 1000), ("LAStools", 30))  # of this one file


def new_header() -> Header:
    today = datetime.date.today()
    return {
        "version": [1, 4],
        "point_format": 6,
        "file_source_id": 0,
        "global_encoding": WKT_BIT,
        "project_id": bytes(16),
        "system_identifier": "OTHER",
        "generating_software": f"torchsparse3d {__version__}",
        "creation_day": today.timetuple().tm_yday,
        "creation_year": today.year,
        "records": [],
        "extended_records": [],
        "padding": b"",
    }


def read_header(data: bytes) -> tuple[Header, int, bytes | None]:
    """The header, where the points end, and the record that says how they are compressed."""
    if not data.startswith(b"LASF") or len(data) < _SMALLEST_HEADER:
        raise ValueError("it is not a LAS file, or is truncated: it has no whole 'LASF' header")
    source, flags, project, *version, system, software, day, year = _IDENTITY.unpack_from(data, 4)
    size, points_start, count, point_format = struct.unpack_from("<HIIB", data, 94)
    check_count(points_start, len(data), "bytes before its points")
    records, end = _read_records(data[:points_start], size, count, extended=False)
    points_end, count = 0, 0
    if version[1] >= 4:
        points_end, count = struct.unpack_from("<QI", data, 235)
    elif version[1] == 3 and flags & 2:  # waveforms, which tools often strip and leave the flag
        (points_end,) = struct.unpack_from("<Q", data, 227)
        count = int(points_start <= points_end < len(data))
    header = {
        "version": version,
        "point_format": point_format & 63,
        "scales": list(struct.unpack_from("<3d", data, 131)),
        "offsets": list(struct.unpack_from("<3d", data, 155)),
        "file_source_id": source,
        "global_encoding": flags,
        "project_id": project,
        "system_identifier": _text(system),
        "generating_software": _text(software),
        "creation_day": day,
        "creation_year": year,
        "records": records,
        "extended_records": _read_records(data, points_end, count, extended=True)[0],
        "padding": data[end:points_start],
    }
    laszip = find(header, LASZIP)
    if point_format >= 128 and not laszip:
        raise ValueError("it is damaged: its points are compressed, but no record says how")
    for key in ("records", "extended_records"):
        header[key] = [record for record in header[key] if kind(record) not in _BYTE_OFFSETS]
    return (
        header,
        points_end if count else len(data),
        laszip["data"] if laszip and point_format >= 128 else None,
    )


def finish(file: BinaryIO, header: Header, compressed: bool) -> None:
    """Completes a file that laspy wrote with the `packed` records as its padding."""
    start, waveforms = file.seek(0, 2), 0
    for record in header["extended_records"]:
        waveforms = file.tell() if kind(record) == WAVEFORMS else waveforms
        file.write(packed([record], extended=True))
    texts = (header[key].encode("latin-1") for key in ("system_identifier", "generating_software"))
    first = (header[key] for key in ("file_source_id", "global_encoding", "project_id"))
    date = header["creation_day"], header["creation_year"]
    patches = {
        4: _IDENTITY.pack(*first, *header["version"], *texts, *date),
        100: struct.pack("<I", len(header["records"]) + compressed),
    }
    if count := len(header["extended_records"]):
        patches[227] = struct.pack("<Q", waveforms if header["version"][1] >= 4 else start)
        if header["version"][1] >= 4:
            patches[235] = struct.pack("<QI", start, count)
    for position, patch in patches.items():
        file.seek(position)
        file.write(patch)


def packed(records: list[Record], extended: bool = False) -> bytes:
    parts = []
    for record in records:
        user, description = (record[key].encode("latin-1") for key in ("user_id", "description"))
        if len(record["data"]) >= 2**16 and not extended:
            raise ValueError(f"the record {record['description']!r} is over LAS's limit of 64 KiB")
        parts += [
            _RECORD[extended].pack(user, record["record_id"], len(record["data"]), description)
        ]
        parts += [record["data"]]
    return b"".join(parts)


def kind(record: Record) -> tuple[str, int]:
    return record["user_id"], record["record_id"]


def find(header: Header, wanted: tuple[str, int]) -> Record | None:
    records = header["records"] + header["extended_records"]
    return next((record for record in records if kind(record) == wanted), None)


def _read_records(data: bytes, start: int, count: int, extended: bool) -> tuple[list[Record], int]:
    layout, records = _RECORD[extended], []
    check_count(count, max(len(data) - start, 0) // layout.size, "variable-length records")
    for _ in range(count):
        user, number, size, description = layout.unpack_from(data, start)
        start += layout.size + size
        check_count(size, len(data) - start + size, "bytes in a record")
        record = {"user_id": _text(user), "record_id": number, "description": _text(description)}
        records.append(record | {"data": data[start - size : start]})
    return records, start


def _text(data: bytes) -> str:
    return data.partition(b"\0")[0].decode("latin-1")  # which gives every byte back
