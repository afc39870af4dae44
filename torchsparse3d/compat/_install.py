"""Makes the peers' import names resolve to our modules."""

import importlib
import pkgutil
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

from .._checks import check_choice
from ._finder import INTERFACES, LIBRARIES, STAND_INS, import_names, is_preferred
from ._rows import Duplicates

# torchsparse has a file for each op, and model code imports from some of them.
_TORCHSPARSE_FILES = {
    "nn.functional": "activation conv count crop devoxelize downsample hash pooling query voxelize",
    "nn": "modules",
    "nn.modules": "activation bev conv crop norm pooling",
    "nn.utils": "apply kernel",
    "utils": "utils",
}
_MINKOWSKI_FILES = """
    Broadcast ChannelwiseConvolution Common Convolution CoordinateManager Interpolation
    KernelGenerator Network Nonlinearity Normalization Ops Pooling Pruning SparseTensor Tensor
    TensorField Union
"""
_installed: dict[str, ModuleType] = {}


def install(*interfaces: str, strict: bool = False) -> None:
    """Makes `import spconv.pytorch`, `import torchsparse` and others give our stand-ins.

    It holds for this process. Call it before the model's code is imported.

    Args:
        interfaces: any of "spconv", one of "torchsparse" (2.1) and "torchsparse14" (1.4 and 2.0),
            "minkowski", "pcdet", "pointnet2", "chamfer", "emd", "knn_cuda", "pointops",
            "torch_scatter", "torch_cluster" and "flash_attn". By default, the first two.
        strict: duplicate coordinates raise `ValueError` instead of warning, in every interface.
    """
    interfaces = interfaces or ("spconv", "torchsparse")
    check_interfaces(interfaces)
    for interface in interfaces:
        for name in import_names(interface):
            present = sys.modules.get(name)
            if present is not None and _is_in_the_way(present, interface):
                raise RuntimeError(
                    f"cannot install {interface!r}: {name} is imported already, as {present!r}. "
                    "Call install before the first import, and for one version only"
                )
    for interface in interfaces:
        if interface not in LIBRARIES:
            STAND_INS.serve([interface])
        elif LIBRARIES[interface] not in sys.modules:
            enter_library(interface)
    Duplicates.strict = bool(strict)


def check_interfaces(interfaces: Sequence[str]) -> None:
    for interface in interfaces:
        check_choice("interfaces", interface, INTERFACES)
    if {"torchsparse", "torchsparse14"} <= set(interfaces):
        raise ValueError("only one of 'torchsparse' and 'torchsparse14' can be installed")


def enter_library(interface: str) -> None:
    own = {"spconv": _spconv, "minkowski": _minkowski}.get(interface)
    modules = own() if own else _torchsparse(interface)
    sys.modules.update(modules)
    _installed[interface] = modules[LIBRARIES[interface]]


def _is_in_the_way(present: ModuleType, interface: str) -> bool:
    if interface in LIBRARIES:
        return present is not _installed.get(interface)
    spec = present.__spec__
    if spec is None or spec.origin is None or spec.loader is STAND_INS:
        return False
    return not is_preferred(spec, interface)


def _public_tree(interface: str, alias: str) -> dict[str, ModuleType]:
    root = importlib.import_module(f"{__package__}.{interface}")
    modules = {alias: root}
    for found in pkgutil.walk_packages(root.__path__, f"{root.__name__}."):
        tail = found.name.removeprefix(root.__name__)
        if "._" not in tail:
            modules[alias + tail] = importlib.import_module(found.name)
    return modules


def _spconv() -> dict[str, ModuleType]:
    from .spconv._package import outer_modules

    modules = outer_modules() | _public_tree("spconv", "spconv.pytorch")
    for name, module in modules.items():
        module.__spec__ = module.__spec__ or ModuleSpec(name, None)  # for importlib.util.find_spec
        if name.rpartition(".")[0] == "spconv":
            setattr(modules["spconv"], name.removeprefix("spconv."), module)
    return modules


def _minkowski() -> dict[str, ModuleType]:
    """The peer puts its own folder on `sys.path`, so its files have two names each."""
    modules = _public_tree("minkowski", "MinkowskiEngine")
    root = modules["MinkowskiEngine"]
    for file in (f"Minkowski{name}" for name in _MINKOWSKI_FILES.split()):
        modules[file] = modules[f"MinkowskiEngine.{file}"] = root
        vars(root).setdefault(file, root)
    for file in ("collation", "init", "quantization"):
        modules[f"MinkowskiEngine.utils.{file}"] = root.utils
        vars(root.utils).setdefault(file, root.utils)
    return modules | dict.fromkeys(["MinkowskiEngineBackend", "MinkowskiEngineBackend._C"], root)


def _torchsparse(interface: str) -> dict[str, ModuleType]:
    modules = _public_tree(interface, "torchsparse")
    for package, files in _TORCHSPARSE_FILES.items():
        module = modules[f"torchsparse.{package}"]
        for file in files.split():
            modules[f"torchsparse.{package}.{file}"] = module
            vars(module).setdefault(file, module)
    return modules
