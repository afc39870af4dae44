"""Layer norm of short rows on CUDA (csrc/norm/layer_norm.cu), in eager mode."""

import torch
from torch import Tensor

from ._native import cuda
from .linear_norm import aligned

_MOST_CHANNELS = 512
_MOST_BLOCKS = 1024
_VALUES_PER_BLOCK = 4096


def takes(x: Tensor) -> bool:
    channels = x.shape[1]
    return x.element_size() < 8 and channels % 4 == 0 and 0 < channels <= _MOST_CHANNELS


def layer_norm(
    x: Tensor,
    count: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    epsilon: float,
    residual: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    out = x.new_empty(x.shape, dtype=dtype)
    added = None if residual is None else aligned(residual)
    cuda.layer_norm(aligned(x), count, aligned(weight), aligned(bias), epsilon, added, out)
    return out


def layer_norm_grad(
    x: Tensor, count: Tensor | None, weight: Tensor, epsilon: float, out_grad: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradient of x, and float32 `[2, C]`: those of the weight and the bias."""
    blocks = min(x.numel() // _VALUES_PER_BLOCK + 1, _MOST_BLOCKS)
    grad, sums = x.new_empty(x.shape), x.new_empty(blocks, 2, x.shape[1], dtype=torch.float32)
    cuda.layer_norm_grad(aligned(x), count, aligned(weight), epsilon, aligned(out_grad), grad, sums)
    return grad, sums.sum(0)
