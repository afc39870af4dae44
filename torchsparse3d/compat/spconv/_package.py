"""The modules beside `spconv.pytorch` that model code reaches into."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np
import torch

from .._unsupported import unsupported
from .core import ConvAlgo
from .utils import PointToVoxel

_VERSION = "2.3.8"


class VoxelGeneratorV2:
    """spconv 1's NumPy voxeliser. Data loaders look for it first, and then need no `cumm`."""

    def __init__(
        self,
        voxel_size: Sequence[float],
        point_cloud_range: Sequence[float],
        max_num_points: int,
        max_voxels: int = 20000,
    ) -> None:
        self.voxel_size = np.array(voxel_size, np.float32)
        self.point_cloud_range = np.array(point_cloud_range, np.float32)
        self.max_num_points_per_voxel = max_num_points
        self._max_voxels = max_voxels
        self.grid_size = np.array(self._voxeliser(3, max_voxels).grid_size[::-1])

    def _voxeliser(self, channels: int, max_voxels: int) -> PointToVoxel:
        grid = (self.voxel_size.tolist(), self.point_cloud_range.tolist())
        return PointToVoxel(*grid, channels, max_voxels, self.max_num_points_per_voxel)

    def generate(self, points: np.ndarray, max_voxels: int | None = None) -> dict[str, Any]:
        voxeliser = self._voxeliser(points.shape[-1], max_voxels or self._max_voxels)
        voxels, indices, counts = voxeliser(torch.from_numpy(np.array(points, order="C")))
        return {
            "voxels": voxels.numpy(),
            "coordinates": indices.numpy(),
            "num_points_per_voxel": counts.numpy(),
            "voxel_num": len(counts),
        }


def outer_modules() -> dict[str, ModuleType]:
    """By import name, parents first."""
    advice = "it takes cumm tensors; use spconv.pytorch.utils.PointToVoxel"
    voxelisers = [f"Point2Voxel{kind}{n}d" for kind in ("CPU", "GPU") for n in (1, 2, 3, 4)]
    contents: dict[str, dict[str, Any]] = {
        "spconv": {
            "__path__": [],
            "__version__": _VERSION,
            "SPCONV_VERSION_NUMBERS": [int(part) for part in _VERSION.split(".")],
            "ConvAlgo": ConvAlgo,
        },
        "spconv.core": {"ConvAlgo": ConvAlgo},
        # Scripts set these to tune spconv. Nothing reads them.
        "spconv.constants": {"SPCONV_ALLOW_TF32": False, "SPCONV_USE_DIRECT_TABLE": True},
        "spconv.utils": {
            "VoxelGeneratorV2": VoxelGeneratorV2,
            **{name: unsupported(name, advice) for name in voxelisers},
        },
    }
    modules = {name: ModuleType(name) for name in contents}
    for name, module in modules.items():
        vars(module).update(contents[name])
    return modules
