"""The voxelized inputs of the convolution benchmarks."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

import torchsparse3d as ts3
import torchsparse3d.nn.functional as F

SECOND_RANGE = (0, -40, -3, 70.4, 40, 1)
SECOND_SHAPE = (1408, 1600, 41)


class Voxels(NamedTuple):
    """Raw tensors, from which every iteration builds its own sparse tensor."""

    feats: torch.Tensor
    coords: torch.Tensor
    shape: tuple[int, ...]
    batch_size: int
    bounded: bool = False  # spconv always needs the shape; we take it where the network does

    def ours(self) -> ts3.SparseTensor:
        return ts3.SparseTensor(
            self.feats,
            self.coords,
            spatial_shape=self.shape if self.bounded else None,
            batch_size=self.batch_size,
        )

    def to(self, dtype: torch.dtype) -> "Voxels":
        return self._replace(feats=self.feats.to(dtype))


def voxelized(clouds: list[torch.Tensor], voxel_size: float, device: str) -> Voxels:
    """Shifted by a multiple of 16 to be non-negative, as spconv needs."""
    points = torch.cat(clouds).to(device)
    batch = torch.repeat_interleave(torch.tensor([len(cloud) for cloud in clouds])).to(device)
    x, _ = F.voxelize(points[:, :3], points, voxel_size, batch=batch)
    coords = x.coords.clone()
    coords[:, 1:] -= coords[:, 1:].amin(0) // 16 * 16
    shape = (coords[:, 1:].amax(0) // 16 + 1) * 16
    return Voxels(x.feats, coords, tuple(shape.tolist()), len(clouds))


def kitti_scan(data: Path, number: int) -> torch.Tensor:
    path = data / "kitti" / "training" / "velodyne" / f"{number:06}.bin"
    return torch.from_numpy(np.fromfile(path, np.float32).reshape(-1, 4))


def kitti_batches(data: Path, network: str, batch_size: int, device: str) -> list[Voxels]:
    """Three inputs, from KITTI scans 000000 to 000002 and their mirror images."""
    scans = [kitti_scan(data, number) for number in range(3)]
    scans += [scan * torch.tensor([1, -1, 1, 1]) for scan in scans]
    batches = [scans[first : first + batch_size] for first in range(3)]
    if network == "MinkUNet":
        return [voxelized(clouds, 0.05, device) for clouds in batches]
    return [_second_voxels(clouds, device) for clouds in batches]


def _second_voxels(clouds: list[torch.Tensor], device: str) -> Voxels:
    samples = [
        F.voxelize(cloud[:, :3], cloud, (0.05, 0.05, 0.1), point_range=SECOND_RANGE, max_points=5)[
            0
        ]
        for cloud in clouds
    ]
    x = ts3.sparse_collate(samples)
    return Voxels(x.feats.to(device), x.coords.to(device), SECOND_SHAPE, len(clouds), True)


def indoor_frame(data: Path, device: str) -> Voxels:
    """A SUN RGB-D depth frame at 2 cm."""
    path = min((data / "indoor").rglob("*.bin"))
    return voxelized([torch.from_numpy(np.fromfile(path, np.float32)).view(-1, 6)], 0.02, device)


def mesh_surface(data: Path, device: str, side: int = 512) -> Voxels:
    """The voxels of a mesh's surface in a cube, from ten million random points on it."""
    vertices, triangles = ts3.data.read_mesh(data / "shapes" / "free_meshes" / "spot.ply")
    vertices = (vertices - vertices.amin(0)).float().to(device)
    a, b, c = (vertices * (side - 1) / vertices.max())[triangles].unbind(1)
    torch.manual_seed(0)
    faces = torch.multinomial(torch.linalg.cross(b - a, c - a).norm(dim=1), 10**7, True)
    across, along = torch.rand(2, len(faces), 1, device=device)
    points = a[faces].lerp(b[faces].lerp(c[faces], across), along.sqrt())
    return voxelized([points], 1.0, device)
