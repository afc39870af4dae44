"""Reads the scans of a data set."""

from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from ..._warn import warn
from ..files import read_points

ScanColumns = int | Sequence[str] | None


class ScanReader:
    def __init__(self, columns: ScanColumns) -> None:
        self._columns = columns
        # Judging a file's width takes far longer than reading it, and given names skip that.
        self._judged: dict[Path, list[str]] = {}

    def read(self, path: Path) -> Tensor:
        """float32 `[P, C]`: x, y, z, then the intensity, then any other columns in their order."""
        cloud = read_points(path, columns=self._judged.get(path, self._columns))
        if isinstance(self._columns, int | None):
            self._judged[path] = ["x", "y", "z", *cloud.fields]
        if not cloud.xyz.isfinite().all(1).any():
            warn(f"{path} holds no finite point")
        others = sorted(cloud.fields, key=lambda name: name != "intensity")
        return cloud.stack("x", "y", "z", *others)

    def count(self, path: Path) -> int:
        """The points, by the file's size. A file that is cut short raises as reading it does."""
        width = len(self._columns) if isinstance(self._columns, list | tuple) else self._columns
        if isinstance(width, int | None):
            count, rest = divmod(path.stat().st_size, 4 * (width or 4))
            if not rest:
                return count
        return len(self.read(path))
