"""Reads some fields of a LAS file and replaces one, in parts, for files too large to hold whole."""

from collections.abc import Collection
from pathlib import Path

import numpy as np
import torch

from . import _las_header as las_header
from ._cloud import PointCloud
from ._columns import XYZ, check_count, naming, spelled
from ._las import check_bounds, import_laspy, opened_las
from ._points import written_whole

_POINTS_AT_ONCE = 2**20


def read_las_fields(path: Path, wanted: Collection[str]) -> PointCloud:
    """With the wanted fields that it has, as arrays of the file's dtypes. The header names all."""
    with naming(path), opened_las(path) as (reader, _):
        own = reader.header
        names = [*XYZ, *(n for n in own.point_format.dimension_names if n not in ("X", "Y", "Z"))]
        _, header = spelled(names, [np.empty(0)] * len(names))
        kept = {name: spelling for name, spelling in header["names"].items() if name in wanted}
        try:
            xyz, fields, done = np.empty((own.point_count, 3)), {}, 0
        except MemoryError:
            raise ValueError(f"its {own.point_count:,} points do not fit in memory") from None
        for part in reader.chunk_iterator(_POINTS_AT_ONCE):
            rows = slice(done, done := done + len(part))
            xyz[rows] = np.column_stack([part.x, part.y, part.z])
            for name, spelling in kept.items():
                values = np.asarray(part[spelling])
                if name not in fields:
                    fields[name] = np.empty((len(xyz), *values.shape[1:]), values.dtype)
                fields[name][rows] = values
        check_count(len(xyz), done)
        check_bounds(path, list(xyz.T), own)
    return PointCloud(torch.from_numpy(xyz), fields, header)


def replace_las_field(source: Path, target: Path, name: str, values: np.ndarray) -> bool:
    """Copies a file with new whole numbers in one field. False if its layout cannot hold them."""
    with naming(source), opened_las(source) as (reader, header):
        own = reader.header
        field = next((d for d in own.point_format.dimensions if d.name.lower() == name), None)
        # Whether waveforms survive compression is for the whole writer to judge.
        if field is None or field.scales is not None or own.point_format.has_waveform_packet:
            return False
        if (
            values.dtype.kind not in "iu"
            or not field.min <= values.min() <= values.max() <= field.max
        ):
            return False
        compressed = target.suffix.lower() == ".laz"
        laspy = import_laspy(compressed)
        version = f"1.{max(header['version'][1], 2)}"
        layout = laspy.LasHeader(version=version, point_format=own.point_format)
        layout.vlrs.clear()
        layout.extra_vlr_bytes = las_header.packed(header["records"]) + header["padding"]
        layout.scales, layout.offsets, done = own.scales, own.offsets, 0
        with written_whole(target) as file:
            with laspy.LasWriter(file, layout, do_compress=compressed, closefd=False) as writer:
                for part in reader.chunk_iterator(_POINTS_AT_ONCE):
                    rows = slice(done, done := done + len(part))
                    part[field.name] = values[rows].astype(field.dtype or np.uint8)
                    writer.write_points(part)
            las_header.finish(file, header, compressed)
    return True
