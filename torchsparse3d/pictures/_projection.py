"""An orthographic camera, and the outlines of cubes and boxes."""

import itertools
import math

import numpy as np

_CORNERS = np.array(list(itertools.product((-0.5, 0.5), repeat=3)))
_EDGES = [(a, b) for a, b in itertools.combinations(range(8), 2) if (a ^ b).bit_count() == 1]
_SQUARE = np.array([(-0.5, -0.5), (0.5, -0.5), (0.5, 0.5), (-0.5, 0.5)])


def camera(azimuth: float, elevation: float, up: int) -> np.ndarray:
    """`[3, 3]`: the columns point right, up the page, and towards the viewer."""
    a, e = math.radians(azimuth), math.radians(elevation)
    towards = np.array([math.cos(e) * math.cos(a), math.cos(e) * math.sin(a), math.sin(e)])
    right = np.array([-math.sin(a), math.cos(a), 0.0])
    axes = np.stack([right, np.cross(towards, right), towards], 1).round(12)  # cos 90° is 0
    return np.roll(axes, up - 2, axis=0)


def cube_faces(sides: np.ndarray, view: np.ndarray, up: int) -> tuple[np.ndarray, np.ndarray]:
    """The visible faces of a cube at the origin, `[F, 4, 2]` on the page, and their brightness."""
    faces, brightness = [], []
    for turn, light in enumerate((1.0, 0.8, 0.62)):
        axis = (up + turn) % 3
        if abs(view[axis, 2]) > 1e-9:
            face = np.insert(_SQUARE, axis, math.copysign(0.5, view[axis, 2]), axis=1)
            faces.append((face * sides) @ view[:, :2])
            brightness.append(light)
    return np.stack(faces), np.array(brightness)


def box_segments(boxes: np.ndarray) -> np.ndarray:
    """`[R, 13, 2, 3]`: twelve edges, and a stroke from the centre of the top to its front."""
    unit = np.concatenate([_CORNERS[_EDGES], [[(0, 0, 0.5), (0.5, 0, 0.5)]]])
    boxes = boxes[:, None, None]
    x, y, z = np.moveaxis(unit * boxes[..., 3:6], -1, 0)
    cos, sin = np.cos(boxes[..., 6]), np.sin(boxes[..., 6])
    return np.stack([x * cos - y * sin, x * sin + y * cos, z], -1) + boxes[..., :3]
