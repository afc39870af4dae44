"""Stands in for MinkowskiEngine 0.5: `import torchsparse3d.compat.minkowski as ME`."""

import enum as _enum
from typing import NoReturn as _NoReturn

from . import MinkowskiFunctional, _joining, _rowwise, _samples, _windows, modules, utils
from ._joining import *
from ._kernel import KernelGenerator, RegionType
from ._manager import (
    CoordinateManager,
    CoordinateMapKey,
    SparseTensorOperationMode,
    clear_global_coordinate_manager,
    global_coordinate_manager,
    set_global_coordinate_manager,
    set_sparse_tensor_operation_mode,
    sparse_tensor_operation_mode,
)
from ._rowwise import *
from ._samples import *
from ._tensors import SparseTensor, SparseTensorQuantizationMode, TensorField
from ._windows import *

__version__ = "0.5.4"
__all__ = [
    "ConvolutionMode",
    "CoordinateManager",
    "CoordinateMapKey",
    "CoordinateMapType",
    "GPUMemoryAllocatorType",
    "KernelGenerator",
    "MinkowskiAlgorithm",
    "MinkowskiFunctional",
    "RegionType",
    "SparseTensor",
    "SparseTensorOperationMode",
    "SparseTensorQuantizationMode",
    "TensorField",
    "clear_global_coordinate_manager",
    "global_coordinate_manager",
    "modules",
    "set_global_coordinate_manager",
    "set_sparse_tensor_operation_mode",
    "sparse_tensor_operation_mode",
    "utils",
]
__all__ += _joining.__all__
__all__ += _rowwise.__all__
__all__ += _samples.__all__
__all__ += _windows.__all__

# Scripts pass these to tune the peer. Nothing reads them.
ConvolutionMode = _enum.Enum("ConvolutionMode", "DEFAULT DIRECT_GEMM COPY_GEMM")
CoordinateMapType = _enum.Enum("CoordinateMapType", "CPU CUDA")
GPUMemoryAllocatorType = _enum.Enum("GPUMemoryAllocatorType", "PYTORCH CUDA")
MinkowskiAlgorithm = _enum.Enum("MinkowskiAlgorithm", "DEFAULT MEMORY_EFFICIENT SPEED_OPTIMIZED")


def __getattr__(name: str) -> _NoReturn:
    raise AttributeError(
        f"torchsparse3d's stand-in for MinkowskiEngine has no {name!r}. It has the tensors and "
        "layers of version 0.5, without their autograd Functions: see docs/migration.md"
    )
