"""Headerless rows of float32, as KITTI and nuScenes store them."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ._columns import Columns, column_names, flattened, named

_FIELDS = {4: ("intensity",), 5: ("intensity", "ring")}
_WIDTHS = range(3, 17)
_SAMPLE, _BINS = 200_000, 8


def read_raw(path: Path, columns: int | Sequence[str] | None) -> Columns:
    width = len(columns) if isinstance(columns, Sequence) else columns or _usual_width(path)
    size = path.stat().st_size
    values = np.fromfile(path, "<f4")
    if size % 4 == 0 and not isinstance(columns, Sequence):
        _check_plausible(values, width)
    if size % (4 * width):
        raise ValueError(
            f"its {size:,} bytes are not whole rows of {width} float32 columns: "
            "it is truncated, or needs another columns="
        )
    given = columns if isinstance(columns, Sequence) else None
    usual = _FIELDS.get(width, ()) if width == _usual_width(path) else ()
    return named(column_names(given, width, usual), values.reshape(-1, width).T)


def write_raw(file: BinaryIO, columns: Columns, path: Path) -> None:
    columns = flattened(columns)
    for name, array in columns.items():
        finite = array[np.isfinite(array)].astype(np.float64)
        error = np.abs(finite.astype(np.float32) - finite).max(initial=0)
        if error > 5e-4:
            raise ValueError(
                f".bin holds float32, which would change {name} by up to {error:.3g}: "
                "subtract an origin first, or use .ply, .las or .npz"
            )
    arrays = list(columns.values())
    arrays += [np.zeros(len(columns["x"]))] * (_usual_width(path) - len(arrays))
    file.write(np.stack(arrays, 1).astype("<f4").tobytes())


def _usual_width(path: Path) -> int:
    return 5 if path.name.lower().endswith(".pcd.bin") else 4


def _check_plausible(values: np.ndarray, width: int) -> None:
    rows = min(len(values), _SAMPLE) // width
    sample = values[: rows * width]
    sizes = np.abs(sample.reshape(rows, width)[:, :3])
    with np.errstate(invalid="ignore"):
        wild = ((sizes > 1e10) & (sizes < np.inf)) | ((sizes > 0) & (sizes < 1e-30))
    if wild.sum() > 0.02 * wild.size:
        raise ValueError(
            f"read as {width} float32 columns it has coordinates such as {sizes[wild][0]:.3g}: "
            "it holds another type, such as float64, or has another width"
        )
    if rows < 50:
        return
    # A whole number as float64 is a zero and then a plausible float32.
    if not sample[::2].any() and sample[1::2].any():
        raise ValueError(
            "every other float32 in it is zero, so it seems to hold another type, float64: "
            "pass a list of names in columns= to skip this check"
        )
    if _holds_halves(sample.reshape(rows, width)[:, :3]):
        raise ValueError(
            "it seems to hold another type, float16: convert it to float32, or pass a list of "
            "names in columns= to skip this check"
        )
    likely = _likelier_width(sample, width)
    if likely:
        raise ValueError(
            f"it looks like {likely} float32 columns, not {width}: pass columns={likely}, "
            "or a list of the columns' names to skip this check"
        )


def _holds_halves(xyz: np.ndarray) -> bool:
    """Two float16 make a float32 of wildly varying size, whose low bits are not random."""
    low = np.unique(np.ascontiguousarray(xyz).view("<f2")[:, ::2])
    # One in eight random patterns is a float16 that is larger than this, or not a number.
    if len(low) < 100 or not (np.abs(low) < 8192).all():
        return False
    small, large = np.quantile(np.abs(xyz), (0.1, 0.9), axis=0, method="nearest")
    return bool((large / 1000 > small).any())


def _likelier_width(sample: np.ndarray, width: int) -> int | None:
    """Columns differ in their values, so at the true width position says most about value."""
    sample = np.nan_to_num(sample, posinf=0, neginf=0)
    bins = np.searchsorted(np.quantile(sample, np.arange(1, _BINS) / _BINS), sample)
    scores = {other: _information(bins, other) for other in {*_WIDTHS, width}}
    rivals = []
    for other in _WIDTHS:
        if other % width:
            is_rival = scores[other] > scores[width] + 0.03
        else:
            # Interleaved lasers make rows alternate too, but never in x, y and z so sharply.
            cycle = other // width
            xyz = bins.reshape(-1, width).T[:3]
            sharpness = min(_information(column, cycle) for column in xyz)
            is_rival = cycle > 1 and sharpness > 0.35 * math.log(cycle)
            is_rival |= cycle > 1 and _rows_take_turns(sample.reshape(-1, width), cycle)
        if is_rival:
            rivals.append(other)
    best = max((scores[other] for other in rivals), default=0)
    return next((other for other in rivals if scores[other] >= best - 0.02), None)


def _rows_take_turns(rows: np.ndarray, cycle: int) -> bool:
    """Some rows spread far less than their neighbours, which unlike lasers also point elsewhere."""
    rows = rows[: min(len(rows), 6000) // cycle * cycle, :2].astype(np.float64)
    spreads = np.ptp(np.quantile(rows.reshape(-1, cycle, 2), (0.05, 0.95), axis=0), axis=0)
    agreement = np.median(np.cos(np.diff(np.arctan2(rows[:, 1], rows[:, 0]))))
    return bool((spreads.max(0) > 4 * spreads.min(0)).any() and agreement < 0.999)


def _information(bins: np.ndarray, period: int) -> float:
    """Nats that a value's position modulo `period` tells of its bin, less a charge for chance."""
    cells = np.arange(len(bins)) % period * _BINS + bins
    joint = np.bincount(cells, minlength=period * _BINS).reshape(period, _BINS) / len(bins)
    apart = joint.sum(1, keepdims=True) * joint.sum(0)
    seen = joint > 0
    mutual = (joint[seen] * np.log(joint[seen] / apart[seen])).sum()
    return float(mutual - 2 * (period - 1) * (_BINS - 1) / len(bins))
