"""Reads the scans that KITTI and SemanticKITTI share."""

from pathlib import Path

from torch import Tensor

from ..files import read_points

_COLUMNS = ("x", "y", "z", "intensity")


def read_scan(path: Path) -> Tensor:
    """float32 `[P, 4]`."""
    return read_points(path, columns=_COLUMNS).stack(*_COLUMNS)
