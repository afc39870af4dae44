"""A spinning LiDAR at the origin, in a world of upright prisms.

A ray is (cos azimuth, sin azimuth, tan elevation) times its horizontal range. Where it enters and
leaves a prism's footprint then depends on its column alone, and where it enters and leaves the
prism's height on its beam alone, so each ray and prism costs one maximum and one minimum.
"""

from typing import NamedTuple

import numpy as np


class Prism(NamedTuple):
    x: float
    y: float
    heading: float
    length: float
    width: float
    bottom: float
    top: float
    rounded: bool  # the footprint is an ellipse, else a rectangle
    label: int
    reflectance: float
    owner: int  # the object that it is a part of, or -1
    porosity: float  # the share of rays that pass through: foliage and glass


class Hits(NamedTuple):
    distance: np.ndarray  # [columns, beams], horizontal; inf for a miss
    prism: np.ndarray  # [columns, beams]; -1 for a miss
    in_line: np.ndarray  # [owners]: the rays that would hit each if nothing stood before it


def cast(
    prisms: list[Prism], azimuths: np.ndarray, slopes: np.ndarray, rng: np.random.Generator
) -> Hits:
    table = np.array(prisms, np.float32)
    x, y, heading, length, width, bottom, top, rounded = table.T[:8, :, None]
    with np.errstate(divide="ignore", invalid="ignore"):
        near, far = _footprint_spans(x, y, heading, length, width, rounded, azimuths)
        low, high = (
            np.minimum(bottom / slopes, top / slopes),
            np.maximum(bottom / slopes, top / slopes),
        )
    crossed = (near < far) & (far > 0)
    shape = (len(azimuths), len(slopes))
    distance = np.full(shape, np.inf, np.float32)
    first = np.full(shape, -1, np.int16)
    in_line = np.zeros((max(prism.owner for prism in prisms) + 1, *shape), bool)
    # A slice from a prism's first column to its last is a view, which is updated in place.
    starts, stops = crossed.argmax(1).tolist(), (shape[0] - crossed[:, ::-1].argmax(1)).tolist()
    near, far = near[:, :, None], far[:, :, None]
    for index in np.flatnonzero(crossed.any(1)).tolist():
        prism, columns = prisms[index], slice(starts[index], stops[index])
        enter = np.maximum(near[index, columns], low[index])
        hit = (enter < np.minimum(far[index, columns], high[index])) & (enter > 0)
        if prism.porosity:
            hit &= rng.random(hit.shape, np.float32) >= prism.porosity
        if prism.owner >= 0:
            in_line[prism.owner, columns] |= hit
        hit &= enter < distance[columns]
        np.copyto(distance[columns], enter, where=hit)
        np.copyto(first[columns], index, where=hit)
    return Hits(distance, first, np.array([np.count_nonzero(rays) for rays in in_line], np.int64))


def _footprint_spans(
    x: np.ndarray,
    y: np.ndarray,
    heading: np.ndarray,
    length: np.ndarray,
    width: np.ndarray,
    rounded: np.ndarray,
    azimuths: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """`[prisms, columns]` ranges of entry and exit, found where the footprint is of unit size."""
    cos, sin = np.cos(heading), np.sin(heading)
    u, v = -2 * (x * cos + y * sin) / length, 2 * (x * sin - y * cos) / width
    du, dv = 2 * np.cos(azimuths - heading) / length, 2 * np.sin(azimuths - heading) / width
    middle_u, half_u, middle_v, half_v = -u / du, 1 / np.abs(du), -v / dv, 1 / np.abs(dv)
    speed = du * du + dv * dv
    middle = -(u * du + v * dv) / speed
    half = np.sqrt(np.maximum(speed - (u * dv - v * du) ** 2, 0)) / speed
    near = np.where(rounded, middle - half, np.fmax(middle_u - half_u, middle_v - half_v))
    far = np.where(rounded, middle + half, np.fmin(middle_u + half_u, middle_v + half_v))
    return near, far
