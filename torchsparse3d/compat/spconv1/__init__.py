"""Stands in for spconv 1: `import torchsparse3d.compat.spconv1 as spconv`."""

from ..spconv import (
    AddTable,
    ConcatTable,
    ConvAlgo,
    Identity,
    JoinTable,
    RemoveGrid,
    SparseModule,
    ToDense,
)
from . import _layers
from ._layers import *

__all__ = [
    "AddTable",
    "ConcatTable",
    "ConvAlgo",
    "Identity",
    "JoinTable",
    "RemoveGrid",
    "SparseModule",
    "ToDense",
]
__all__ += _layers.__all__
