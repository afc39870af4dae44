"""Data sets for completion. A sample depends on the data set's arguments and its index alone."""

import functools
import operator
import os
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from ..._checks import as_int, check_choice
from ..._warn import warn
from .._folders import files_below, survives_float32
from ..files import read_mesh, read_points
from ._assemblies import ASSEMBLIES
from ._families import FAMILIES
from ._solids import turned
from ._surface import bounding_sphere, corners_of, sample_surface, scan_surface

_MESH_SUFFIXES = (".ply", ".obj", ".off", ".stl", ".glb", ".gltf")
_CLOUD_SUFFIXES = (".pcd", ".ply", ".npy", ".npz", ".xyz", ".pts", ".txt", ".las", ".laz")
# These are often a folder's notes, so they count only where they pair up.
_TABLE_SUFFIXES = (".bin", ".csv", ".tsv", ".asc", ".xyzn", ".xyzrgb")
_UNREAD_MESH_SUFFIXES = (".fbx", ".dae", ".3ds", ".3mf", ".step", ".stp", ".usd", ".usdz", ".wrl")
_UNREAD_CLOUD_SUFFIXES = (".obj", ".off", ".stl", ".h5", ".hdf5", ".e57", ".mat", ".pt", ".pth")
_HELD_OUT_EVERY = 4
# With 12 families and 4 kinds of assembly, one varied shape in five is of a plain family.
_ASSEMBLY_TURNS = 12


class Shape(NamedTuple):
    """A partial scan and the whole shape. The points of both are in random order.

    Attributes:
        partial: `[partial_size, 3]`. A scan with fewer points repeats some.
        complete: `[complete_size, 3]`. Both are float32, unless the data set has another `dtype`.
        name: the shape's name in its data set.
    """

    partial: Tensor
    complete: Tensor
    name: str


class _Shapes(Dataset[Shape]):
    _dtype = torch.float32

    def __init__(self, count: int, partial_size: int, complete_size: int, seed: int) -> None:
        self._count = count
        self.partial_size = as_int("partial_size", partial_size)
        self.complete_size = as_int("complete_size", complete_size)
        self.seed = as_int("seed", seed, 0, 2**63)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Shape:
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"index must be below {len(self)}, got {index}")
        index = operator.index(index) % len(self)
        random = np.random.default_rng([self.seed, index])
        partial, complete, name = self._make(index, random)
        return Shape(
            _resized(partial, self.partial_size, random).to(self._dtype),
            _resized(complete, self.complete_size, random).to(self._dtype),
            name,
        )

    def _make(self, index: int, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray, str]:
        raise NotImplementedError

    def _scanned(
        self, corners: np.ndarray, random: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Turns the mesh about y, gives its bounding box a diagonal of 1, and scans it once."""
        corners = turned(corners, 1, random.uniform(0, 2 * np.pi))
        center, radius = bounding_sphere(corners)
        corners = (corners - center) / (2 * radius)
        # A shape covers about a quarter of the image.
        resolution = max(32, round(2 * self.partial_size**0.5))
        for _ in range(20):
            height, azimuth = random.uniform(-0.5, 0.85), random.uniform(0, 2 * np.pi)
            level = np.sqrt(1 - height**2)
            camera = np.array([level * np.cos(azimuth), height, level * np.sin(azimuth)])
            partial = scan_surface(corners, camera * random.uniform(1.2, 3), resolution)
            if len(partial) >= 16:
                return partial, sample_surface(corners, self.complete_size, random)
            resolution = min(2 * resolution, 2048)
        raise ValueError("the mesh is too thin to be seen by a depth camera")


class ProceduralShapes(_Shapes):
    """Simulated furniture, vehicles, vessels, animals and tools, each seen by one depth camera.

    Shapes are centred, with a bounding-box diagonal of 1. Most stand upright along y, and one in
    five lies on its side.

    Args:
        count: the number of shapes.
        partial_size, complete_size: the points of an item's scan and of its whole surface.
        seed: different seeds give different shapes.
        varied: makes most shapes random assemblies of parts. They are harder to learn, and prepare
            a network for objects of other kinds.
    """

    def __init__(
        self,
        count: int,
        *,
        partial_size: int = 2048,
        complete_size: int = 16384,
        seed: int = 0,
        varied: bool = False,
    ) -> None:
        super().__init__(as_int("count", count, 0), partial_size, complete_size, seed)
        self._families = FAMILIES + _ASSEMBLY_TURNS * ASSEMBLIES if varied else FAMILIES

    def _make(self, index: int, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray, str]:
        family = self._families[index % len(self._families)]
        corners = np.concatenate(family(random))
        if random.random() < 0.2:
            corners = turned(
                corners, 2 * int(random.integers(2)), random.choice([-1, 1]) * np.pi / 2
            )
        return *self._scanned(corners, random), f"{family.__name__}-{index}"


class MeshShapes(_Shapes):
    """The meshes in a folder and below it, placed and scanned as `ProceduralShapes` are.

    Args:
        split: "val" is every fourth file in name order, "train" the others, and "all" both.
        views: scans of each mesh.
        up: the meshes' vertical axis, about which they are turned.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        split: str = "all",
        *,
        views: int = 8,
        up: str = "y",
        partial_size: int = 2048,
        complete_size: int = 16384,
        seed: int = 0,
    ) -> None:
        check_choice("split", split, ("train", "val", "all"))
        check_choice("up", up, ("x", "y", "z"))
        self._turn = 1 - "xyz".index(up)
        self.folder = Path(folder)
        found = files_below(self.folder, _MESH_SUFFIXES + _UNREAD_MESH_SUFFIXES)
        paths = list(filter(_may_be_read, found))
        if not paths:
            raise ValueError(f"{folder} holds no meshes ({', '.join(_MESH_SUFFIXES)})")
        read = {path.with_suffix("") for path in paths}
        if passed := [path for path in found if path.with_suffix("") not in read]:
            warn(
                f"{len(passed):,} files, such as {passed[0]}, are left out: they have no faces, or "
                f"are not one of {', '.join(_MESH_SUFFIXES)}"
            )
        if split == "train" and len(paths) == 1:
            raise ValueError(f"{folder} holds only one mesh, which is held out; training needs two")
        self.paths = [
            path
            for number, path in enumerate(paths)
            if split == "all" or (number % _HELD_OUT_EVERY == 0) == (split == "val")
        ]
        count = len(self.paths) * as_int("views", views)
        super().__init__(count, partial_size, complete_size, seed)

    def _make(self, index: int, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray, str]:
        path = self.paths[index % len(self.paths)]
        mesh = read_mesh(path)
        try:
            clouds = self._scanned(np.roll(corners_of(mesh), self._turn, 2), random)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
        partial, complete = (np.roll(cloud, -self._turn, 1) for cloud in clouds)
        return partial, complete, _name(path, self.folder)


class PairedShapes(_Shapes):
    """Scans stored with their complete shapes, in the files' own frame; one sample for each scan.

    `folder/complete/<name>.<suffix>` belongs to `folder/partial/<name>.<suffix>`, or to every file
    in `folder/partial/<name>/`. Names may have folders of their own, so `PCN/train`, `PCN/val` and
    `PCN/test` have this layout. Non-finite points are left out.

    Args:
        dtype: by default float32, or float64 if the first pair lies too far from the origin for
            that, as survey coordinates do. A pair that float32 would blur is refused.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        partial_size: int = 2048,
        complete_size: int = 16384,
        seed: int = 0,
        dtype: torch.dtype | None = None,
    ) -> None:
        if dtype not in (None, torch.float32, torch.float64):
            raise ValueError(f"dtype must be torch.float32 or torch.float64, got {dtype!r}")
        self.folder, self._given_dtype = Path(folder), dtype
        scans, shapes = self.folder / "partial", self.folder / "complete"
        by_name: dict[str, Path] = {}
        for path in files_below(shapes, _TABLE_SUFFIXES) + files_below(shapes, _CLOUD_SUFFIXES):
            other = by_name.get(_name(path, shapes))
            if other and other.suffix.lower() in _CLOUD_SUFFIXES:
                warn(f"{other} is left out, because {path.name} has the same name")
            by_name[_name(path, shapes)] = path
        self.paths: list[tuple[Path, Path]] = []
        for path in files_below(scans, _CLOUD_SUFFIXES + _TABLE_SUFFIXES):
            name = _name(path, scans)
            if complete := by_name.get(name) or by_name.get(name.rpartition("/")[0]):
                self.paths.append((path, complete))
            elif path.suffix.lower() in _CLOUD_SUFFIXES:
                raise ValueError(f"{path} has no complete shape in {shapes}")
            else:
                warn(f"{path} is left out: it has no complete shape in {shapes}")
        if not self.paths:
            raise ValueError(f"{scans} holds no point clouds ({', '.join(_CLOUD_SUFFIXES)})")
        read = {path.with_suffix("") for path, _ in self.paths}
        others = files_below(scans, _UNREAD_CLOUD_SUFFIXES)
        if passed := [path for path in others if path.with_suffix("") not in read]:
            warn(f"{len(passed):,} files, such as {passed[0]}, are left out: convert them to .ply")
        if unused := set(by_name.values()) - {complete for _, complete in self.paths}:
            warn(f"{len(unused):,} complete shapes, such as {min(unused)}, have no scan in {scans}")
        super().__init__(len(self.paths), partial_size, complete_size, seed)

    @functools.cached_property
    def _dtype(self) -> torch.dtype:  # type: ignore[override]
        """One for all samples, because a loader would round a mixed batch to its first one's."""
        if self._given_dtype:
            return self._given_dtype
        is_near = all(survives_float32(_finite_points(path)) for path in self.paths[0])
        return torch.float32 if is_near else torch.float64

    def _make(self, index: int, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray, str]:
        partial, complete = map(_finite_points, self.paths[index])
        for path, points in zip(self.paths[index], (partial, complete)):
            if self._dtype == torch.float32 and not survives_float32(points):
                raise ValueError(
                    f"{path} lies too far from the origin for float32: pass dtype=torch.float64"
                )
        return partial, complete, _name(self.paths[index][0], self.folder / "partial")


def _resized(points: np.ndarray, size: int, random: np.random.Generator) -> Tensor:
    rows = np.resize(random.permutation(len(points)), size)
    return torch.from_numpy(points.take(rows, axis=0))


def _name(path: Path, folder: Path) -> str:
    return path.relative_to(folder).with_suffix("").as_posix()


def _may_be_read(path: Path) -> bool:
    """False for an unknown format, and for a PLY whose header shows it to be a point cloud."""
    if path.suffix.lower() != ".ply":
        return path.suffix.lower() in _MESH_SUFFIXES
    with path.open("rb") as file:
        header, ended, _ = file.read(1 << 14).partition(b"end_header")
    return not ended or re.search(rb"element\s+(face|tristrips)\s+0*[1-9]", header) is not None


def _finite_points(path: Path) -> np.ndarray:
    points = read_points(path).xyz.numpy()
    points = points[np.isfinite(points).all(1)]
    if not len(points):
        raise ValueError(f"{path} holds no finite point")
    return points
