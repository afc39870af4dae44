"""Lays out a random street as prisms, in the sensor's frame."""

import math
from typing import NamedTuple

import numpy as np

from ._raycast import Prism

# The first three are the kinds of object, in the order of the detection classes.
LABELS = (
    *("car", "pedestrian", "cyclist", "road", "sidewalk", "terrain"),
    *("building", "fence", "vegetation", "trunk", "pole"),
)
CAR, PEDESTRIAN, CYCLIST, ROAD, SIDEWALK, TERRAIN, BUILDING, FENCE, VEGETATION, TRUNK, POLE = range(
    11
)
_KERB = 0.13
_SIZES = {CAR: (3.9, 1.63, 1.53), PEDESTRIAN: (0.8, 0.62, 1.75), CYCLIST: (1.76, 0.6, 1.73)}


class _Part(NamedTuple):
    """In shares of its object's box: the centre along it, then length, width and heights."""

    along: float
    length: float
    width: float
    bottom: float
    top: float
    rounded: bool = False
    porosity: float = 0.0


_PARTS = {
    CAR: (
        _Part(0, 1, 0.86, 0.16, 0.48),  # bumpers
        _Part(-0.02, 0.9, 1, 0.14, 0.6),  # body
        _Part(-0.1, 0.62, 0.9, 0.6, 0.8, porosity=0.45),  # windows
        _Part(-0.12, 0.48, 0.8, 0.8, 0.95, porosity=0.45),
        _Part(-0.12, 0.42, 0.76, 0.94, 1),  # roof
        _Part(0.3, 0.13, 0.97, 0, 0.2),  # wheels
        _Part(-0.3, 0.13, 0.97, 0, 0.2),
    ),
    PEDESTRIAN: (
        _Part(0.3, 0.4, 0.4, 0, 0.35, True),  # legs
        _Part(-0.3, 0.4, 0.4, 0, 0.35, True),
        _Part(0, 0.6, 0.65, 0.3, 0.55, True),
        _Part(0, 0.42, 1, 0.5, 0.85, True),  # torso
        _Part(0.03, 0.27, 0.3, 0.85, 1, True),  # head
    ),
    CYCLIST: (
        _Part(0, 1, 0.12, 0, 0.45, porosity=0.35),  # bicycle
        _Part(-0.05, 0.25, 0.7, 0.15, 0.58, True),  # legs
        _Part(0.02, 0.35, 1, 0.56, 0.86, True),  # torso
        _Part(0.13, 0.13, 0.32, 0.86, 1, True),  # head
    ),
}


class Street:
    """`prisms`, and the `boxes` and `classes` of its objects.

    It is built in its own frame, with s along the road and t across it. The sensor stands on the
    road at s = 0, turned a little.
    """

    def __init__(self, rng: np.random.Generator, start: float, end: float) -> None:
        self.prisms: list[Prism] = []
        self.boxes: list[tuple[float, ...]] = []
        self.classes: list[int] = []
        self._rng, self._start, self._end = rng, start, end
        self._half_road = half = self._between(4.5, 9)
        self._offset = self._between(3.2 - half, half - 3.2)
        self._turn = self._between(-0.2, 0.2)
        self._ground = self._between(-1.78, -1.62)
        self._taken = [(0.0, self._offset, 2.5, 1.1)]  # centres and half sizes, from our own car
        self._add(TERRAIN, 0, 0, 400, 400, -1, -0.02)
        self._add(ROAD, 0, 0, 400, 2 * half, -1, 0)
        for side in (-1, 1):
            self._roadside(side)
        self._traffic()

    def _between(self, low: float, high: float) -> float:
        return low + (high - low) * self._rng.random()

    def _spots(self, least_gap: float, most_gap: float) -> list[float]:
        spots = [self._start + self._between(0, most_gap)]
        while spots[-1] < self._end:
            spots.append(spots[-1] + self._between(least_gap, most_gap))
        return spots[:-1]

    def _place(self, s: float, t: float) -> tuple[float, float]:
        cos, sin, t = math.cos(self._turn), math.sin(self._turn), t - self._offset
        return s * cos - t * sin, s * sin + t * cos

    def _add(
        self,
        label: int,
        s: float,
        t: float,
        length: float,
        width: float,
        bottom: float,
        top: float,
        rounded: bool = False,
        porosity: float = 0.0,
    ) -> None:
        reflectance = self._between(0.1, 0.3) if label == ROAD else self._between(0.15, 0.55)
        heights = (self._ground + bottom, self._ground + top)
        shape = (*self._place(s, t), self._turn, length, width, *heights, rounded)
        self.prisms.append(Prism(*shape, label, reflectance, -1, porosity))

    def _claim(self, s: float, t: float, half_s: float, half_t: float) -> bool:
        for other_s, other_t, other_half_s, other_half_t in self._taken:
            if (
                abs(s - other_s) < half_s + other_half_s
                and abs(t - other_t) < half_t + other_half_t
            ):
                return False
        self._taken.append((s, t, half_s, half_t))
        return True

    def _roadside(self, side: int) -> None:
        between, kerb = self._between, self._half_road
        walk, garden = between(2, 4), between(2.5, 9)
        edge = kerb + walk
        self._add(SIDEWALK, 0, side * (kerb + walk / 2), 400, walk, -1, _KERB)
        for s in self._spots(14, 26):
            t = side * (edge + garden + between(0, 3) + 5)
            self._add(BUILDING, s, t, between(9, 20), 10, 0, between(4, 12))
        for s in self._spots(12, 35):
            if between(0, 1) < 0.55:
                self._add(
                    FENCE,
                    s,
                    side * (edge + 0.1),
                    between(5, 11),
                    0.08,
                    0,
                    between(0.9, 1.8),
                    porosity=between(0, 0.4),
                )
            else:
                self._add(
                    VEGETATION,
                    s,
                    side * (edge + 0.9),
                    between(1.5, 6),
                    between(1, 1.7),
                    0,
                    between(0.7, 1.8),
                    True,
                    0.15,
                )
        for s in self._spots(8, 28):
            t, size, crown = (
                side * (edge + between(0.7, garden - 1)),
                between(2.5, 5),
                between(1.8, 2.8),
            )
            girth = between(0.25, 0.55)
            self._add(TRUNK, s, t, girth, girth, 0, crown + 0.5, True)
            self._add(VEGETATION, s, t, 0.7 * size, 0.7 * size, crown, crown + size, True, 0.3)
            self._add(VEGETATION, s, t, size, size, crown + 0.5, crown + 0.8 * size, True, 0.5)
        for s in self._spots(12, 30):
            t, girth = side * (kerb + 0.4), between(0.1, 0.2)
            self._claim(s, t, 0.2, 0.2)
            self._add(POLE, s, t, girth, girth, 0, between(2.5, 7), True)
        for s in self._spots(2, 30):
            self._object(
                PEDESTRIAN,
                s,
                side * between(kerb + 0.7, edge - 0.6),
                between(-math.pi, math.pi),
                _KERB,
            )

    def _traffic(self) -> None:
        between, half = self._between, self._half_road
        for side in (-1, 1):
            forward = math.pi * (side > 0)
            for s in self._spots(5, between(10, 35)):
                self._object(
                    CAR, s, side * (half - between(1.1, 1.4)), forward + between(-0.08, 0.08)
                )
            for s in self._spots(6, 50):
                self._object(
                    CYCLIST, s, side * between(half - 3.4, half - 0.7), forward + between(-0.3, 0.3)
                )
            for s in self._spots(7, 45):
                turn = between(-math.pi, math.pi) if between(0, 1) < 0.3 else between(-0.1, 0.1)
                self._object(CAR, s, side * between(0.5, half - 2.4), forward + turn)

    def _object(self, kind: int, s: float, t: float, turn: float, base: float = 0.0) -> None:
        scale = self._between(0.92, 1.08)
        length, width, height = (size * scale * self._between(0.95, 1.05) for size in _SIZES[kind])
        cos, sin = abs(math.cos(turn)), abs(math.sin(turn))
        half_s, half_t = (length * cos + width * sin) / 2, (length * sin + width * cos) / 2
        if not self._claim(s, t, half_s + 0.15, half_t + 0.15):
            return
        (x, y), bottom = self._place(s, t), self._ground + base
        heading = (turn + self._turn + math.pi) % math.tau - math.pi
        reflectance, owner = self._between(0.05, 0.6), len(self.boxes)
        for part in _PARTS[kind]:
            along = part.along * length
            centre = (x + along * math.cos(heading), y + along * math.sin(heading))
            heights = (bottom + part.bottom * height, bottom + part.top * height)
            shape = (*centre, heading, part.length * length, part.width * width, *heights)
            self.prisms.append(Prism(*shape, part.rounded, kind, reflectance, owner, part.porosity))
        self.boxes.append((x, y, bottom + height / 2, length, width, height, heading))
        self.classes.append(kind)
