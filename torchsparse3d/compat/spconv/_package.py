"""The modules beside `spconv.pytorch` that model code reaches into."""

import importlib.util
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numpy as np
import torch

from .._unsupported import unsupported
from . import __all__ as _LAYERS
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


class _Pickled:
    """Holds the state of a timer or an enum that spconv leaves in its pickles."""

    def __setstate__(self, state: Any) -> None:
        self._state = state

    def __int__(self) -> int:
        return int(self._state)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Pickled, (), self._state


def _version_1_names(module: str, error: type[Exception]) -> Callable[[str], Any]:
    """A module's `__getattr__`. Callers that try both versions catch `error`."""

    def missing(name: str) -> Any:
        if name not in _LAYERS:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        raise error(
            f"{module}.{name} is spconv 1's. Write `import spconv.pytorch as spconv`, and "
            "`x = x.replace_feature(f)` for `x.features = f`. Load its state_dict() through "
            'torchsparse3d.compat.convert_state_dict(state_dict, model, "spconv1")'
        )

    return missing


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
            "__getattr__": _version_1_names("spconv", AttributeError),
        },
        **{
            name: {"__getattr__": _version_1_names(name, ImportError)}
            for name in ("spconv.conv", "spconv.modules", "spconv.pool")
        },
        "spconv.tools": {"CUDAKernelTimer": _Pickled},
        "spconv.core": {"ConvAlgo": ConvAlgo},
        # Scripts set these to tune spconv. Nothing reads them.
        "spconv.constants": {"SPCONV_ALLOW_TF32": False, "SPCONV_USE_DIRECT_TABLE": True},
        "spconv.utils": {
            "VoxelGeneratorV2": VoxelGeneratorV2,
            **{name: unsupported(name, advice) for name in voxelisers},
        },
    }
    if importlib.util.find_spec("cumm") is None:
        contents["cumm"], contents["cumm.core_cc"] = {"__path__": []}, {"__path__": []}
        contents["cumm.core_cc.tensorview_bind"] = {"Activation": _Pickled}
    modules = {name: ModuleType(name) for name in contents}
    for name, module in modules.items():
        vars(module).update(contents[name])
    return modules
