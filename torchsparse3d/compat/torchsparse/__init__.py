"""Stands in for torchsparse 2.1: (batch, x, y, z), in each level's own units."""

from .._torchsparse.tuning import tune
from . import backend, backends, nn, operators, tensor, utils
from .operators import cat, generative_add
from .tensor import PointTensor, SparseTensor

__version__ = "2.1.0"
__all__ = [
    "PointTensor",
    "SparseTensor",
    "backend",
    "backends",
    "cat",
    "generative_add",
    "nn",
    "operators",
    "tensor",
    "tune",
    "utils",
]
