"""Triangle meshes."""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._optional import require
from ._columns import naming, xyz_of
from ._lists import Lists, spans
from ._ply import read_ply
from ._polygons import read_obj, read_off

POLYGON_READERS = {".ply": read_ply, ".obj": read_obj, ".off": read_off}
_TRIMESH_SUFFIXES = (".stl", ".glb", ".gltf")


class Mesh(NamedTuple):
    """A triangle mesh.

    Attributes:
        vertices: `[V, 3]`; float32 where the file stores that in binary, else float64.
        triangles: int64 `[T, 3]`, rows of `vertices`.
    """

    vertices: Tensor
    triangles: Tensor


def read_mesh(path: str | os.PathLike[str]) -> Mesh:
    """Reads a PLY, OBJ or OFF mesh, or (with trimesh) STL, GLB or glTF.

    A polygon becomes a fan of triangles around its first corner. A file without faces, or a damaged
    one, raises `ValueError` with its name and the reason.

    Args:
        path: its suffix names the format.

    Returns:
        `vertices` `[V, 3]`, and `triangles` `[T, 3]`, which are their rows.
    """
    path = Path(path)
    suffix = path.suffix.lower()
    with naming(path):
        if suffix in POLYGON_READERS:
            columns, _, faces = POLYGON_READERS[suffix](path, True)
            vertices = xyz_of(columns)
        elif suffix in _TRIMESH_SUFFIXES:
            vertices, faces = _read_with_trimesh(path)
        else:
            known = ", ".join([*POLYGON_READERS, *_TRIMESH_SUFFIXES])
            raise ValueError(f"the suffix of a mesh must be one of {known}, got {suffix!r}")
        triangles = _fans(faces)
        if not len(triangles):
            raise ValueError("it has no faces; read_points reads a cloud of points")
        wrong = ~((triangles >= 0) & (triangles < len(vertices)))
        if triangles.dtype.kind == "f":
            wrong |= triangles != np.floor(triangles)
        if wrong.any():
            raise ValueError(
                f"a face refers to vertex {triangles[wrong][0]:.12g}, of {len(vertices):,} in all"
            )
    return Mesh(torch.from_numpy(vertices), torch.from_numpy(triangles.astype(np.int64)))


def _fans(faces: Lists) -> np.ndarray:
    corners, lengths = faces
    if len(lengths) and (lengths == 3).all():
        return corners.reshape(-1, 3)
    starts, counts = np.cumsum(lengths) - lengths, np.maximum(lengths - 2, 0)
    second = spans(starts + 1, counts)
    return corners[np.stack([np.repeat(starts, counts), second, second + 1], 1)]


def _read_with_trimesh(path: Path) -> tuple[np.ndarray, Lists]:
    trimesh = require("trimesh", f"reading {path.suffix}")
    path.stat()  # a missing file raises as it does for the other formats
    try:
        mesh = trimesh.load_mesh(path, process=False, skip_materials=True)
    except Exception as error:  # its parsers raise whatever a damaged file leads them to
        raise ValueError(f"it is truncated or damaged ({error!r})") from error
    return np.array(mesh.vertices), Lists(np.ravel(mesh.faces), np.full(len(mesh.faces), 3))
