"""The compiled kernels and their registration as torch operators. Not a public interface.

Each module beside this one holds the operators of one family: flat tensors in, flat tensors out.
"""

from ._native import has_cuda, kernels
from ._precision import accumulator_dtype, kernel_ready, widened
from ._registry import operator

__all__ = ["accumulator_dtype", "has_cuda", "kernel_ready", "kernels", "operator", "widened"]
