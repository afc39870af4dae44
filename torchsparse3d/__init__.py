"""Sparse 3D deep learning for PyTorch."""

from . import data, metrics, models, nn
from ._version import __version__
from .data.collate import sparse_collate, sparse_collate_fn
from .tensor import SparseTensor, cat

__all__ = [
    "SparseTensor",
    "__version__",
    "cat",
    "data",
    "metrics",
    "models",
    "nn",
    "sparse_collate",
    "sparse_collate_fn",
]
