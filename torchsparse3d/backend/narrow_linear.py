"""Linear layers with few channels (csrc/cuda/narrow_linear.cu), for eager CPU and CUDA tensors.

A weight is `[outputs, inputs]`, or `[groups, outputs, inputs]` for rows that hold their groups side
by side. What the kernels do not take goes to torch.
"""

import torch
from torch import Tensor

from ._native import cuda
from ._workspace import run_with_workspace
from .boxes import as_dtype

_MOST_WEIGHTS = 8192
_MOST_GROUPS = 1024


def narrow_linear(x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    if not _has_kernel(x, weight):
        return as_dtype(x, dtype).mm(_as_matrix(weight, dtype).t())
    out = x.new_empty((x.shape[0], weight.numel() // weight.shape[-1]), dtype=dtype)
    cuda.narrow_linear(x, weight, out)
    return out


def narrow_linear_grad(
    grad: Tensor, x: Tensor, weight: Tensor, to_input: bool
) -> tuple[Tensor | None, Tensor]:
    """The gradients of `x` and `weight`."""
    if _has_kernel(x, weight):
        x_grad, weight_grad = torch.empty_like(x) if to_input else None, torch.empty_like(weight)
        run_with_workspace(cuda.narrow_linear_grad, grad, x, weight, x_grad, weight_grad)
        return x_grad, weight_grad
    x_grad = grad.mm(_as_matrix(weight, grad.dtype)) if to_input else None
    weight_grad = grad.t().mm(as_dtype(x, grad.dtype))
    if weight.dim() == 3:
        groups, outputs, inputs = weight.shape
        blocks = weight_grad.view(groups, outputs, groups, inputs).diagonal(0, 0, 2)
        weight_grad = blocks.permute(2, 0, 1).contiguous()
    return x_grad, weight_grad


def _has_kernel(x: Tensor, weight: Tensor) -> bool:
    *groups, outputs, inputs = weight.shape
    return (
        x.is_cuda
        and x.dtype != torch.float64
        and x.is_contiguous()
        and (x.data_ptr() % 16, outputs % 4, inputs % 4) == (0, 0, 0)
        and outputs * inputs <= _MOST_WEIGHTS
        and sum(groups) <= _MOST_GROUPS
    )


def _as_matrix(weight: Tensor, dtype: torch.dtype) -> Tensor:
    return as_dtype(weight if weight.dim() == 2 else torch.block_diag(*weight), dtype)
