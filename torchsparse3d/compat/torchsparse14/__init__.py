"""Stands in for torchsparse 1.4 and 2.0: (x, y, z, batch), in the finest level's units."""

from .._torchsparse.tuning import tune
from . import backends, nn, operators, tensor, utils
from .operators import cat
from .tensor import PointTensor, SparseTensor

__version__ = "1.4.0"
__all__ = [
    "PointTensor",
    "SparseTensor",
    "backends",
    "cat",
    "nn",
    "operators",
    "tensor",
    "tune",
    "utils",
]
