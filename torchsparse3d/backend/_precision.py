"""The CPU kernels compute in float32 or float64; these widen what is narrower."""

from typing import overload

import torch
from torch import Tensor


def accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype == torch.float64 else torch.float32


@overload
def widened(tensor: Tensor) -> Tensor: ...
@overload
def widened(tensor: None) -> None: ...
def widened(tensor: Tensor | None) -> Tensor | None:
    """Contiguous, and float32 unless it is float64."""
    return None if tensor is None else tensor.to(accumulator_dtype(tensor.dtype)).contiguous()


def kernel_ready(tensor: Tensor) -> Tensor:
    """Contiguous, and in a dtype that its device's kernels read."""
    return tensor.contiguous() if tensor.is_cuda else widened(tensor)
