"""The import hook that serves other packages' names with our stand-ins.

`run` loads this file alone as each process starts, so it imports only the standard library.
"""

import importlib
import sys
from collections.abc import Iterable, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import NoReturn

PACKAGE = "torchsparse3d.compat"
STARTUP_VARIABLE = "TS3D_STAND_INS"

# Whole libraries, by their import names. `install` enters all their submodules at once.
LIBRARIES = {
    "spconv": "spconv",
    "torchsparse": "torchsparse",
    "torchsparse14": "torchsparse",
    "minkowski": "MinkowskiEngine",
}

_KITTI_IOU = "pcdet.datasets.kitti.kitti_object_eval_python.rotate_iou"
# For each interface, the module of `_extensions` behind each import name.
EXTENSIONS = {
    "pcdet": {
        "pcdet.version": "pcdet.version",
        "pcdet.ops.bev_pool.bev_pool_ext": "pcdet.bev_pool",
        "pcdet.ops.ingroup_inds.ingroup_inds_cuda": "pcdet.ingroup",
        "pcdet.ops.iou3d_nms.iou3d_nms_cuda": "pcdet.iou_nms",
        "pcdet.ops.pointnet2.pointnet2_batch.pointnet2_batch_cuda": "pcdet.batch",
        "pcdet.ops.pointnet2.pointnet2_stack.pointnet2_stack_cuda": "pcdet.stack",
        "pcdet.ops.roiaware_pool3d.roiaware_pool3d_cuda": "pcdet.roiaware",
        "pcdet.ops.roipoint_pool3d.roipoint_pool3d_cuda": "pcdet.roipoint",
        _KITTI_IOU: "pcdet.kitti_iou",
    },
    "pointnet2": {
        "pointnet2_ops": "pointnet2",
        "pointnet2_ops._ext": "pointnet2.kernels",
        "pointnet2_ops._version": "pointnet2",
        "pointnet2_ops.pointnet2_modules": "pointnet2.pointnet2_modules",
        "pointnet2_ops.pointnet2_utils": "pointnet2.pointnet2_utils",
        "pointnet2": "pointnet2",
        "pointnet2._ext": "pointnet2.kernels",
        "pointnet2_cuda": "pcdet.batch",
    },
    "chamfer": {
        **dict.fromkeys(["chamfer", "chamfer_2D", "chamfer_3D", "chamfer_5D"], "chamfer"),
        **dict.fromkeys(["cubic_feature_sampling", "gridding", "gridding_distance"], "grnet"),
    },
    "emd": {"emd": "emd", "emd_cuda": "emd_cuda"},
    "knn_cuda": {"knn_cuda": "knn_cuda"},
    "pointops": {"pointops": "pointops"},
    "torch_scatter": dict.fromkeys(["torch_scatter", "torch_scatter.composite"], "torch_scatter"),
    "torch_cluster": {"torch_cluster": "torch_cluster"},
    "flash_attn": dict.fromkeys(["flash_attn", "flash_attn.flash_attn_interface"], "flash_attn"),
}
INTERFACES = (*LIBRARIES, *EXTENSIONS)
# We have only a part of these, so an installed copy is the better one.
PARTIAL = ("torch_scatter", "torch_cluster", "flash_attn")


def import_names(interface: str) -> list[str]:
    return [LIBRARIES[interface]] if interface in LIBRARIES else list(EXTENSIONS[interface])


def is_preferred(other: ModuleSpec, interface: str) -> bool:
    """Whether a module that Python would find without us is to be imported in place of ours."""
    if other.origin is None or interface in LIBRARIES or other.name == _KITTI_IOU:
        return False
    path = Path(other.origin)
    installed = {"site-packages", "dist-packages"} & set(path.parts)
    return interface in PARTIAL or (path.suffix == ".py" and not installed)


class StandIns:
    """A finder for `sys.meta_path`, and the loader of what it finds."""

    def __init__(self) -> None:
        self.interface_of: dict[str, str] = {}

    def serve(self, interfaces: Iterable[str]) -> None:
        for interface in interfaces:
            self.interface_of |= dict.fromkeys(import_names(interface), interface)
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.interface_of:
            return None
        finders = (f for f in sys.meta_path if f is not self and hasattr(f, "find_spec"))
        other = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        if other is not None and is_preferred(other, self.interface_of[name]):
            return other
        spec = ModuleSpec(name, self, origin=PACKAGE, is_package=True)  # type: ignore[arg-type]
        if other is not None and other.origin is None:  # a plain folder keeps its Python files
            spec.submodule_search_locations = list(other.submodule_search_locations or ())
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        interface = self.interface_of[name]
        if interface in LIBRARIES:
            importlib.import_module(f"{PACKAGE}._install").enter_library(interface)
            return
        ours = importlib.import_module(f"{PACKAGE}._extensions.{EXTENSIONS[interface][name]}")
        vars(module).update({key: getattr(ours, key) for key in ours.__all__})

        def refuse(attribute: str) -> NoReturn:
            raise AttributeError(
                f"torchsparse3d's stand-in for {name} has no {attribute!r}: use one of "
                f"{', '.join(ours.__all__)}, or build the real {name} and leave {interface!r} out "
                "of the stand-ins (`run --with`, `compat.install`)"
            )

        vars(module).update(__doc__=ours.__doc__, __getattr__=refuse)
        for child in self.interface_of:
            if child.rpartition(".")[0] == name:
                importlib.import_module(child)


STAND_INS = StandIns()
