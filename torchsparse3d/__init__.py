"""Sparse 3D deep learning for PyTorch."""

from . import compat, data, metrics, models, nn, pictures, tasks
from ._version import __version__
from .data.collate import sparse_collate, sparse_collate_fn
from .engine.capture import capture
from .engine.explain import explain
from .engine.optimize import optimize
from .tensor import SparseTensor, cat

__all__ = [
    "SparseTensor",
    "__version__",
    "capture",
    "cat",
    "compat",
    "data",
    "explain",
    "metrics",
    "models",
    "nn",
    "optimize",
    "pictures",
    "sparse_collate",
    "sparse_collate_fn",
    "tasks",
]
