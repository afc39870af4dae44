"""Turns a user's file, cloud or tensor into the columns that a network was trained on."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._warn import warn
from ..data import PointCloud, read_points
from ..data.lidar._scan import ScanColumns
from ._run import PathLike

CloudLike = PathLike | PointCloud | Tensor | np.ndarray
Scaling = Mapping[str, Sequence[float]]  # (offset, scale) by feature
INTENSITY_FIELDS = ("intensity", "reflectance", "remission", "reflectivity", "scalar_intensity")
FARTHEST_MEDIAN = 200.0  # metres; a scan that lies farther out is in a map's frame
_UNIT = 1.5  # a feature within this of zero is left as it is


class Columns(NamedTuple):
    """Views of a cloud, in its own dtypes, so that a large one is not copied."""

    xyz: np.ndarray  # [P, 3]
    features: list[np.ndarray]  # each [P]
    name: str  # for messages


class Features:
    """The fields that a network reads besides x, y and z, and how they are scaled."""

    def __init__(
        self, names: Sequence[str], scaling: Scaling | None, rescale_above: float | None = None
    ) -> None:
        self.names, self.rescale_above = feature_names(names), rescale_above
        self.scaling = {name: tuple((scaling or {}).get(name, (0, 1))) for name in self.names}

    def columns(self, cloud: CloudLike, name: str = "the cloud", strict: bool = True) -> Columns:
        """Unless `strict`, a missing intensity is the training data's usual one, with a warning."""
        if not isinstance(cloud, PointCloud):
            table = as_table(cloud)
            if table.shape[1] == 3 + len(self.names):
                return Columns(table[:, :3], list(table[:, 3:].T), name)
            if table.shape[1] != 3 or strict or self.names != ("intensity",):
                wanted = ", ".join(["x", "y", "z", *self.names])
                raise ValueError(f"points must have the columns {wanted}, got {list(table.shape)}")
            cloud = PointCloud(torch.from_numpy(table))
        columns = []
        for feature, field in zip(self.names, self.fields_of(cloud)):
            if field is not None:
                columns.append(as_numbers(cloud[field], f"{name}: {field}"))
            elif feature == "intensity" and not strict:
                warn(f"{name} has no intensity, so {self.scaling[feature][0]:g} is used")
                columns.append(np.full(len(cloud), self.scaling[feature][0], np.float32))
            else:
                raise ValueError(f"{name} has no {feature}; it has: {fields_listed(cloud)}")
        return Columns(as_table(cloud.xyz), columns, name)

    def fields_of(self, cloud: PointCloud) -> list[str | None]:
        own = list(cloud.fields)
        # Columns that have no name on one side go by position.
        alike = all(a == b or "column_" in (a[:7], b[:7]) for a, b in zip(self.names, own))
        if alike and len(own) == len(self.names) and self.rescale_above != 1:
            return list(own)
        return [field_of(cloud, name) for name in self.names]

    def for_prediction(self, columns: Columns) -> Columns:
        """Warns of features unlike the training data's, and rescales intensities if that is set."""
        features = list(columns.features)
        for position, (name, values) in enumerate(zip(self.names, features)):
            if values.dtype.kind == "f" and (gaps := ~np.isfinite(values)).any():
                if count := int(np.isfinite(columns.xyz[gaps]).all(1).sum()):
                    warn(f"{columns.name} has no {name} for {count:,} points")
                values = np.where(gaps, self.scaling[name][0], values)
            if name == "intensity" and self.rescale_above and (values > self.rescale_above).any():
                highest = 65535 if (values > 255).any() else 255
                warn(f"{columns.name} has intensities above 1, so they are divided by {highest}")
                values = values.astype(np.float32) / np.float32(highest)
            features[position] = values
            offset, scale = self.scaling[name]
            some = (values[:: max(len(values) // 10_000, 1)].astype(np.float64) - offset) / scale
            if len(some) > 100 and (abs(some.mean()) > 5 or (scale != 1 and 0 < some.std() < 0.01)):
                warn(
                    f"{columns.name} has {name} from {values.min():g} to {values.max():g}, unlike "
                    f"the training data's {offset:g} ± {scale:g}: is it in other units?"
                )
        return columns._replace(features=features)

    def scaled(self, columns: Columns, rows: np.ndarray | slice = slice(None)) -> Tensor:
        """float32 `[rows, C]`. A value that is not finite becomes the usual one."""
        table = np.empty((len(columns.xyz[:, 0][rows]), len(self.names)), np.float32)
        for own, values, (offset, scale) in zip(table.T, columns.features, self.scaling.values()):
            own[:] = (values[rows].astype(np.float64) - offset) / scale
        return torch.from_numpy(table).nan_to_num(0, 0, 0)

    def scan(self, columns: Columns, sensor: Sequence[float] | None = None) -> Tensor:
        """float32 `[P, 3 + C]`: x, y and z from the sensor, then the scaled features."""
        xyz = columns.xyz if sensor is None else columns.xyz.astype(np.float64) - sensor
        return torch.cat([torch.tensor(xyz, dtype=torch.float32), self.scaled(columns)], 1)


class Reading(NamedTuple):
    """How the training files were read, which holds for later files of their format."""

    suffix: str = ""
    columns: ScanColumns = None
    decimal: str | None = None

    def options(self, suffix: str, columns: ScanColumns, decimal: str | None) -> dict[str, Any]:
        own = self if suffix.lower() == self.suffix else Reading()
        return {"columns": columns or own.columns, "decimal": decimal or own.decimal}

    def options_for(
        self, path: Path, columns: ScanColumns, decimal: str | None, optional: str = ""
    ) -> dict[str, Any]:
        """For a file to predict on, which may lack the training files' `optional` column."""
        options = self.options(path.suffix, columns, decimal)
        if columns is None and isinstance(names := options["columns"], list):
            try:  # names would skip the check of a .bin's width
                read_points(path, columns=len(names), decimal=options["decimal"])
            except ValueError:
                options["columns"] = [name for name in names if name.lower() != optional]
                read_points(path, columns=len(options["columns"]), decimal=options["decimal"])
        return options

    def opened(
        self, cloud: CloudLike, columns: ScanColumns, decimal: str | None
    ) -> tuple[CloudLike, str]:
        """The cloud, read if it is a path, and its name for messages."""
        if not isinstance(cloud, str | os.PathLike):
            return cloud, "the cloud"
        return read_points(cloud, **self.options_for(Path(cloud), columns, decimal)), str(cloud)


def feature_names(names: Sequence[str]) -> tuple[str, ...]:
    given = names.replace(",", " ").split() if isinstance(names, str) else names
    return tuple(dict.fromkeys(n.lower() for n in given if n.lower() not in ("x", "y", "z", "xyz")))


def numbered_features(count: int) -> list[str]:
    """The names of a tensor's columns after x, y and z."""
    return ["intensity", *(f"column_{k}" for k in range(4, 3 + count))][:count]


def field_of(cloud: PointCloud, name: str) -> str | None:
    names = INTENSITY_FIELDS if name == "intensity" else (name, f"scalar_{name}")
    return next((own for own in names if own in cloud), None)


def fields_listed(cloud: PointCloud) -> str:
    """The file's too, because only some fields of a large one are read."""
    names = dict.fromkeys([*cloud.header.get("names", ()), *cloud.fields])
    return ", ".join(name for name in names if name not in ("x", "y", "z")) or "only xyz"


def fitted_scaling(names: Sequence[str], samples: Sequence[Columns]) -> dict[str, Any]:
    """The settings `scaling` and `rescale_above` that bring these clouds' features to unit size."""
    scaling = {}
    for position, name in enumerate(names):
        parts = [own.features[position][:: max(len(own.xyz) // 50_000, 1)] for own in samples]
        values = np.concatenate(parts).astype(np.float64)
        values = values[np.isfinite(values)]
        if np.abs(values).max(initial=0) > _UNIT:
            scaling[name] = [float(values.mean()), float(values.std()) or 1.0]
    # After training on intensities from 0 to 1, far larger ones can only be a sensor's raw counts.
    unit = "intensity" in names and "intensity" not in scaling
    return {"scaling": scaling, "rescale_above": 10 if unit else None}


def check_near_sensor(columns: Columns, sensor: Sequence[float] | None, reach: float) -> None:
    if sensor is not None and (np.shape(sensor) != (3,) or not np.isfinite(sensor).all()):
        raise ValueError(f"sensor must be a finite x, y and z, got {sensor}")
    usable = columns.xyz[np.isfinite(columns.xyz).all(1)]
    if len(usable) == 0:
        return
    middle = np.median(usable, 0)
    if (distance := np.linalg.norm(middle - (0 if sensor is None else np.array(sensor)))) > reach:
        place = " ".join(f"{value:.1f}" for value in middle)
        raise ValueError(
            f"{columns.name} lies around {place}, {distance:,.0f} m from the sensor. It must be in "
            "metres, and the sensor's place in it must be given: --sensor X Y Z, or sensor="
        )


def check_has_points(xyz: np.ndarray, name: str) -> None:
    if not any(np.isfinite(xyz[k : k + 2**16]).all(1).any() for k in range(0, len(xyz), 2**16)):
        raise ValueError(f"{name} has no finite point")


def as_table(points: object) -> np.ndarray:
    if isinstance(points, Tensor):
        points = points.detach().cpu()
        points = (points.float() if points.dtype == torch.bfloat16 else points).numpy()
    if not isinstance(points, np.ndarray):
        raise TypeError(f"expected a path, PointCloud or tensor, got {type(points).__name__}")
    if points.ndim != 2 or points.shape[1] < 3 or points.dtype.kind not in "iuf":
        raise ValueError(f"points must be numbers of shape [P, 3 + C], got {list(points.shape)}")
    return points if points.dtype in (np.float32, np.float64) else points.astype(np.float64)


def as_numbers(field: Tensor | np.ndarray, name: str) -> np.ndarray:
    values = field.detach().cpu().numpy() if isinstance(field, Tensor) else np.asarray(field)
    if values.ndim != 1 or values.dtype.kind not in "biuf":
        raise ValueError(f"{name} must be one number a point")
    return values


def device_of(cloud: CloudLike) -> torch.device:
    """Where a prediction for it belongs."""
    points = cloud.xyz if isinstance(cloud, PointCloud) else cloud
    return points.device if isinstance(points, Tensor) else torch.device("cpu")
