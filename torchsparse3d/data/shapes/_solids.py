"""Simple solids as triangles, `[T, 3 corners, 3]`. y is up."""

import functools
from collections.abc import Sequence

import numpy as np

Vector = Sequence[float]


def lathe(radii: Vector | np.ndarray, heights: Vector | np.ndarray, sides: int = 16) -> np.ndarray:
    """A profile turned about y."""
    angles = (np.arange(sides + 1) + 0.5) * 2 * np.pi / sides
    r, y = np.asarray(radii, float)[:, None], np.asarray(heights, float)[:, None]
    grid = np.stack(np.broadcast_arrays(r * np.cos(angles), y, r * np.sin(angles)), 2)
    a, b, c, d = grid[:-1, :-1], grid[1:, :-1], grid[1:, 1:], grid[:-1, 1:]
    return np.stack([a, b, c, a, c, d], 2).reshape(-1, 3, 3)


@functools.cache
def _unit(kind: str) -> np.ndarray:
    if kind == "ball":
        angles = np.linspace(0, np.pi, 9)
        return lathe(np.sin(angles) / 2, np.cos(angles) / 2, 14)
    radius, sides = (0.5**0.5, 4) if kind == "box" else (0.5, 12)
    return lathe([0, radius, radius, 0], [-0.5, -0.5, 0.5, 0.5], sides)


def solid(kind: str, size: Vector | np.ndarray, at: Vector = (0, 0, 0)) -> np.ndarray:
    """A "box", "ball" or upright "rod" with these full sides, centred `at`."""
    return _unit(kind) * size + at


def ring(radius: float, thickness: float) -> np.ndarray:
    angles = np.linspace(0, 2 * np.pi, 7)
    return lathe(radius + thickness / 2 * np.cos(angles), thickness / 2 * np.sin(angles), 14)


def turned(corners: np.ndarray, axis: int, angle: float) -> np.ndarray:
    i, j = (axis + 1) % 3, (axis + 2) % 3
    out = corners.copy()
    out[..., i] = np.cos(angle) * corners[..., i] - np.sin(angle) * corners[..., j]
    out[..., j] = np.sin(angle) * corners[..., i] + np.cos(angle) * corners[..., j]
    return out


def mirrored(corners: np.ndarray, *axes: int) -> np.ndarray:
    """The solid with its mirror images."""
    for axis in axes:
        corners = np.concatenate([corners, corners * (1 - 2 * np.eye(3)[axis])])
    return corners
