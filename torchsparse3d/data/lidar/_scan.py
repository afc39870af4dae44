"""Reads the scans of a data set."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from ..._warn import warn
from .._folders import survives_float32
from ..files import PointCloud, read_points

ScanColumns = int | Sequence[str] | None


class ScanReader:
    def __init__(
        self,
        columns: ScanColumns,
        decimal: str | None = None,
        features: Sequence[str] | None = None,
    ) -> None:
        self._columns, self._decimal, self._features = columns, decimal, features
        # Judging a .bin's width takes far longer than reading it, and given names skip that.
        self._judged: dict[Path, list[str]] = {}

    def read(self, path: Path) -> Tensor:
        """float32 `[P, C]`: x, y, z, then the features."""
        cloud = self._cloud(path)
        finite = cloud.xyz.isfinite().all(1)
        if not finite.any():
            warn(f"{path} holds no finite point")
        elif cloud.xyz.dtype == torch.float64 and not survives_float32(cloud.xyz[finite].numpy()):
            raise ValueError(
                f"{path} lies too far from the origin for float32: subtract the sensor's "
                "position from its points and its boxes"
            )
        return cloud.stack("x", "y", "z", *self._names(cloud, path))

    def settle_features(self, path: Path) -> tuple[str, ...]:
        """Makes this file's features those of all."""
        self._features = tuple(self._names(self._cloud(path), path))
        return self._features

    def _cloud(self, path: Path) -> PointCloud:
        columns = self._judged.get(path, self._columns)
        cloud = read_points(path, columns=columns, decimal=self._decimal)
        if isinstance(columns, int | None) and path.suffix.lower() == ".bin":
            self._judged[path] = ["x", "y", "z", *cloud.fields]
        return cloud

    def _names(self, cloud: PointCloud, path: Path) -> Sequence[str]:
        """By default the intensity, then any other columns of numbers in their order."""
        own = [n for n, field in cloud.fields.items() if torch.is_tensor(field) and field.ndim == 1]
        if self._features is None:
            return sorted(own, key=lambda name: name != "intensity")
        if missing := [name for name in self._features if name not in own]:
            raise ValueError(f"{path} has no {missing[0]}; it has: {', '.join(own) or 'only xyz'}")
        return self._features

    def count(self, path: Path) -> int:
        """The points, by the file's size. A file that is cut short raises as reading it does."""
        width = len(self._columns) if isinstance(self._columns, list | tuple) else self._columns
        if isinstance(width, int | None):
            count, rest = divmod(path.stat().st_size, 4 * (width or 4))
            if not rest:
                return count
        return len(self.read(path))
