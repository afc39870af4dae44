"""Points from triangles: all over the surface, or only where a depth camera sees it."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..._checks import INTEGERS, as_int, check_tensor

# Pairs of a triangle and a pixel that are tested at once.
_CHUNK = 1 << 20


def sample_mesh(mesh: tuple[Tensor, Tensor], count: int, *, seed: int = 0) -> Tensor:
    """Draws points from a mesh's surface, uniformly by area.

    Args:
        mesh: `(vertices, triangles)`, as `read_mesh` gives.

    Returns:
        `[count, 3]`, in the vertices' dtype.
    """
    random = np.random.default_rng(as_int("seed", seed, 0, 2**63))
    points = sample_surface(corners_of(mesh), as_int("count", count, 0), random)
    return torch.from_numpy(points).to(mesh[0])


def scan_mesh(
    mesh: tuple[Tensor, Tensor], camera: Sequence[float] | Tensor, *, resolution: int = 128
) -> Tensor:
    """Simulates a pinhole depth camera that frames the mesh.

    Args:
        camera: its position, outside the sphere around the mesh's bounding box.
        resolution: pixels along a side of the square image.

    Returns:
        `[P, 3]`: the first hit of each pixel's ray that has one.
    """
    position = torch.as_tensor(camera, dtype=torch.float64).cpu()
    check_tensor("camera", position, (3,))
    resolution = as_int("resolution", resolution, 1, 8192)
    return torch.from_numpy(scan_surface(corners_of(mesh), position.numpy(), resolution)).to(
        mesh[0]
    )


def corners_of(mesh: tuple[Tensor, Tensor]) -> np.ndarray:
    """float64 `[T, 3 corners, 3]`."""
    if not isinstance(mesh, tuple | list) or len(mesh) != 2:
        raise TypeError(f"mesh must be (vertices, triangles), got {type(mesh).__name__}")
    vertices, triangles = mesh
    check_tensor("the mesh's vertices", vertices, ("V", 3))
    check_tensor("the mesh's triangles", triangles, ("T", 3), INTEGERS)
    rows = triangles.cpu().numpy()
    if len(wrong := rows[(rows < 0) | (rows >= len(vertices))]):
        raise ValueError(f"the mesh has {len(vertices)} vertices, but a triangle uses {wrong[0]}")
    corners = vertices.detach().cpu().double().numpy()[rows]
    if not np.isfinite(corners).all() or not 0 < _areas(corners).sum() < np.inf:
        raise ValueError("the mesh must have finite vertices and some area")
    return corners


def bounding_sphere(corners: np.ndarray) -> tuple[np.ndarray, float]:
    """The centre and half diagonal of the bounding box."""
    axes = np.ascontiguousarray(corners.reshape(-1, 3).T)
    low, high = axes.min(1), axes.max(1)
    return (low + high) / 2, float(np.linalg.norm(high - low)) / 2


def sample_surface(corners: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    areas = _areas(corners)
    owners = np.repeat(np.arange(len(areas)), random.multinomial(count, areas / areas.sum()))
    a, b, c = corners.transpose(1, 2, 0).take(random.permutation(owners), axis=2)
    root, share = np.sqrt(random.random(count)), random.random(count)
    return np.ascontiguousarray((a + root * (b - a + share * (c - b))).T)


def scan_surface(corners: np.ndarray, camera: np.ndarray, resolution: int) -> np.ndarray:
    center, radius = bounding_sphere(corners)
    distance = float(np.linalg.norm(center - camera))
    if not 1.001 * radius < distance < np.inf:
        raise ValueError(
            f"camera must be more than {radius:.3g} from the mesh's centre, got {distance:.3g}"
        )
    forward = (center - camera) / distance
    right = np.cross(forward, np.eye(3)[np.abs(forward).argmin()])
    right /= np.linalg.norm(right)
    frame = np.stack([right, np.cross(forward, right), forward])
    focal = resolution / 2 * np.sqrt(distance**2 - radius**2) / radius
    middle = (resolution - 1) / 2
    x, y, depth = np.einsum("ij,tcj->ict", frame, corners - camera)
    nearness = _rasterize(x / depth * focal + middle, y / depth * focal + middle, depth, resolution)
    u, v = nearness.nonzero()
    rays = np.stack([(u - middle) / focal, (v - middle) / focal, np.ones(len(u))], 1)
    return camera + rays / nearness[u, v, None] @ frame


def _rasterize(u: np.ndarray, v: np.ndarray, depth: np.ndarray, resolution: int) -> np.ndarray:
    """The largest 1 / depth at each pixel, or 0, from the triangles' corners, each `[3, T]`."""
    du, dv = u[1:] - u[0], v[1:] - v[0]
    area = du[0] * dv[1] - du[1] * dv[0]
    left, top = (np.ceil(axis.min(0)).clip(0, resolution).astype(np.int64) for axis in (u, v))
    width, height = (
        (np.floor(axis.max(0)).clip(-1, resolution - 1).astype(np.int64) + 1 - first).clip(0)
        for axis, first in ((u, left), (v, top))
    )
    pixels = np.where(np.abs(area) > 1e-12, width * height, 0)
    ends = pixels.cumsum()
    image = np.zeros(resolution * resolution)
    cuts = np.searchsorted(ends, np.arange(_CHUNK, ends[-1], _CHUNK))
    for triangles in np.split(np.arange(len(pixels)), cuts):
        counts = pixels[triangles]
        t = np.repeat(triangles, counts)
        across, down = np.divmod(
            np.arange(len(t)) - np.repeat(counts.cumsum() - counts, counts), height[t]
        )
        across, down = across + left[t], down + top[t]
        pu, pv = across - u[0][t], down - v[0][t]
        b = (pu * dv[1][t] - pv * du[1][t]) / area[t]
        c = (pv * du[0][t] - pu * dv[0][t]) / area[t]
        # The slack keeps a ray from slipping between two triangles that share an edge.
        hits = np.flatnonzero((b >= -1e-9) & (c >= -1e-9) & (b + c <= 1 + 1e-9))
        t, b, c = t[hits], b[hits], c[hits]
        nearness = (1 - b - c) / depth[0][t] + b / depth[1][t] + c / depth[2][t]
        np.maximum.at(image, across[hits] * resolution + down[hits], nearness)
    return image.reshape(resolution, resolution)


def _areas(corners: np.ndarray) -> np.ndarray:
    normals = np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
    return np.linalg.norm(normals, axis=1) / 2
