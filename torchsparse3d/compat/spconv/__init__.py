"""Stands in for `spconv.pytorch`: `import torchsparse3d.compat.spconv as spconv`."""

from torch import Tensor as _Tensor

from . import conv, core, functional, identity, modules, ops, pool, tables, utils
from .conv import *
from .core import ConvAlgo, SparseConvTensor
from .identity import Identity
from .modules import *
from .modules import SparseModule
from .pool import *
from .tables import *
from .utils import PointToVoxel

__all__ = [
    "ConvAlgo",
    "Identity",
    "PointToVoxel",
    "RemoveGrid",
    "SparseConvTensor",
    "ToDense",
    "conv",
    "core",
    "functional",
    "identity",
    "modules",
    "ops",
    "pool",
    "tables",
    "utils",
]
__all__ += conv.__all__
__all__ += modules.__all__
__all__ += pool.__all__
__all__ += tables.__all__


class ToDense(SparseModule):
    """`[B, C, *spatial_shape]`."""

    def forward(self, x: SparseConvTensor) -> _Tensor:
        return core.checked_input(x).dense()


class RemoveGrid(SparseModule):
    """Drops the `grid`, which nothing reads."""

    def forward(self, x: SparseConvTensor) -> SparseConvTensor:
        x.grid = None
        return x
