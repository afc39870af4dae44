"""The modules beside `spconv.pytorch` that model code reaches into."""

import importlib.util
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np
import torch

from .. import spconv1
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


class VoxelGenerator(VoxelGeneratorV2):
    """The same, with the voxels, coordinates and counts as a tuple."""

    def generate(self, points: np.ndarray, max_voxels: int | None = None) -> Any:
        return tuple(super().generate(points, max_voxels).values())[:3]


class _HostArray:
    """As much of a `cumm.tensorview` tensor as data loaders use."""

    def __init__(self, array: np.ndarray) -> None:
        self._array, self.shape = array, list(array.shape)

    def numpy(self) -> np.ndarray:
        return self._array.copy()

    def numpy_view(self) -> np.ndarray:
        return self._array


class Point2VoxelCPU(PointToVoxel):
    """`PointToVoxel` for `cumm.tensorview.from_numpy(points)`."""

    def point_to_voxel(self, points: _HostArray, clear_voxels: bool = True) -> list[_HostArray]:
        return self._voxels_of(points, False)

    def point_to_voxel_empty_mean(
        self, points: _HostArray, clear_voxels: bool = True
    ) -> list[_HostArray]:
        return self._voxels_of(points, True)

    def _voxels_of(self, points: _HostArray, empty_mean: bool) -> list[_HostArray]:
        parts = self(torch.from_numpy(points.numpy()), empty_mean=empty_mean)
        return [_HostArray(part.numpy()) for part in parts]


class _Pickled:
    """Holds the state of a timer or an enum that spconv leaves in its pickles."""

    def __setstate__(self, state: Any) -> None:
        self._state = state

    def __int__(self) -> int:
        return int(self._state)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Pickled, (), self._state


def outer_modules() -> dict[str, ModuleType]:
    """By import name, parents first."""
    advice = "use spconv.pytorch.utils.PointToVoxel"
    on_gpu = [f"Point2VoxelGPU{n}d" for n in (1, 2, 3, 4)]
    version_1 = {name: getattr(spconv1, name) for name in spconv1.__all__}
    contents: dict[str, dict[str, Any]] = {
        "spconv": {
            "__path__": [],
            "__version__": _VERSION,
            "SPCONV_VERSION_NUMBERS": [int(part) for part in _VERSION.split(".")],
            **version_1,
        },
        **dict.fromkeys(["spconv.conv", "spconv.modules", "spconv.pool"], version_1),
        "spconv.tools": {"CUDAKernelTimer": _Pickled},
        "spconv.core": {"ConvAlgo": ConvAlgo},
        # Scripts set these to tune spconv. Nothing reads them.
        "spconv.constants": {"SPCONV_ALLOW_TF32": False, "SPCONV_USE_DIRECT_TABLE": True},
        "spconv.utils": {
            "VoxelGeneratorV2": VoxelGeneratorV2,
            "VoxelGenerator": VoxelGenerator,
            **{f"Point2VoxelCPU{n}d": Point2VoxelCPU for n in (1, 2, 3, 4)},
            **{name: unsupported(name, advice) for name in on_gpu},
        },
    }
    if importlib.util.find_spec("cumm") is None:
        contents["cumm"], contents["cumm.core_cc"] = {"__path__": []}, {"__path__": []}
        contents["cumm.tensorview"] = {"from_numpy": _HostArray, "Tensor": _HostArray}
        contents["cumm.core_cc.tensorview_bind"] = {"Activation": _Pickled}
    modules = {name: ModuleType(name) for name in contents}
    for name, module in modules.items():
        vars(module).update(contents[name])
    return modules
