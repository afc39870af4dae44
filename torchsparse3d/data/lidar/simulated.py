"""Labelled street scenes from a ray-casting LiDAR simulator."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from ..._checks import as_int
from ._raycast import cast
from ._street import LABELS, VEGETATION, Street

_ELEVATIONS = (-24.8, 2.0)  # degrees, as on the sensor that recorded KITTI
_RANGE_NOISE = 0.015
_FOLIAGE_DEPTH = 0.35
_LOST_RETURNS = 0.03


class StreetScene(NamedTuple):
    points: Tensor  # float32 [P, 4]: x (forward), y (left), z (up), intensity
    labels: Tensor  # int64 [P], into `SimulatedStreets.label_names`
    boxes: Tensor  # float32 [M, 7], of the objects that have a point
    classes: Tensor  # int64 [M], into `SimulatedStreets.class_names`
    visibility: Tensor  # float32 [M]: the share of each object that nothing hides


class SimulatedStreets(Dataset[StreetScene]):
    """Random streets, scanned on demand. A scene depends only on `seed` and its index.

    Args:
        length: the number of scenes.
        seed: data sets with different seeds share no scene.
        beams: lasers, spread from 24.8 degrees below the horizon to 2 above.
        columns: firings in a full turn.
        field_of_view: in degrees, centred on +x.
        max_range: in metres.
    """

    label_names = LABELS
    class_names = ("Car", "Pedestrian", "Cyclist")

    def __init__(
        self,
        length: int,
        seed: int = 0,
        *,
        beams: int = 64,
        columns: int = 2048,
        field_of_view: float = 360.0,
        max_range: float = 70.0,
    ) -> None:
        self._length, self._seed = as_int("length", length, 0), as_int("seed", seed, 0, 2**63)
        if not 0 < field_of_view <= 360:
            raise ValueError(f"field_of_view must be over 0 and at most 360, got {field_of_view}")
        if not 0 < max_range <= 200:
            raise ValueError(f"max_range must be over 0 and at most 200, got {max_range}")
        fired = math.ceil(as_int("columns", columns, 1, 2**14) * field_of_view / 360)
        degrees = ((np.arange(fired) + 0.5) / fired - 0.5) * field_of_view
        self._azimuths = np.radians(degrees).astype(np.float32)
        elevations = np.linspace(*_ELEVATIONS, as_int("beams", beams, 1, 512))
        self._slopes = np.tan(np.radians(elevations)).astype(np.float32)
        self._reach = (-max_range if field_of_view > 150 else -5.0, max_range)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> StreetScene:
        rng = np.random.default_rng([self._seed, range(self._length)[index]])
        street = Street(rng, *self._reach)
        hits = cast(street.prisms, self._azimuths, self._slopes, rng)
        label_of, reflectance_of, owner_of = np.array([p[8:11] for p in street.prisms]).T
        owner_of = owner_of.astype(np.int64)

        def per_object(prisms: np.ndarray) -> np.ndarray:
            return np.bincount(owner_of[prisms] + 1, minlength=len(street.boxes) + 1)[1:]

        returned = rng.random(hits.distance.shape, np.float32) >= _LOST_RETURNS
        returned &= hits.distance * np.hypot(1, self._slopes) < self._reach[1]
        column, beam = returned.nonzero()
        prism, distance = hits.prism[returned], hits.distance[returned]
        labels = label_of.astype(np.int64)[prism]
        noise = rng.standard_normal((2, len(prism)), np.float32)
        distance += np.where(
            labels == VEGETATION, abs(noise[0]) * _FOLIAGE_DEPTH, noise[0] * _RANGE_NOISE
        )
        columns = [
            distance * np.cos(self._azimuths)[column],
            distance * np.sin(self._azimuths)[column],
            distance * self._slopes[beam],
            (reflectance_of[prism] + 0.06 * noise[1]).clip(0, 1),
        ]
        seen = per_object(prism) > 0
        visibility = per_object(hits.prism[hits.prism >= 0])[seen] / hits.in_line[seen]
        return StreetScene(
            torch.from_numpy(np.stack(columns, 1, dtype=np.float32)),
            torch.from_numpy(labels),
            torch.from_numpy(np.array(street.boxes, np.float32).reshape(-1, 7)[seen]),
            torch.from_numpy(np.array(street.classes, np.int64)[seen]),
            torch.from_numpy(visibility.astype(np.float32)),
        )
