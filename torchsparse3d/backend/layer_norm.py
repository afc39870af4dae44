"""Layer norm of short rows on CUDA (csrc/norm/layer_norm.cu), in eager mode.

total = residual + gate * inner_norm(x)        out = outer_norm(total)
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ._native import cuda
from .linear_norm import aligned

_MOST_CHANNELS = 512
_MOST_BLOCKS = 512
_VALUES_PER_BLOCK = 4096


class Norm(NamedTuple):
    weight: Tensor
    bias: Tensor
    epsilon: float


class Grads(NamedTuple):
    x: Tensor
    residual: Tensor  # or x's again, if it was not asked for
    # float32 [C]: the gradients of the norms' parameters, and the sum of the rows of x's gradient.
    inner_weight: Tensor
    inner_bias: Tensor
    outer_weight: Tensor
    outer_bias: Tensor
    x_sum: Tensor


def takes(x: Tensor) -> bool:
    channels = x.shape[1]
    return x.element_size() < 8 and channels % 4 == 0 and 0 < channels <= _MOST_CHANNELS


def layer_norm(
    x: Tensor,
    count: Tensor | None,
    *,
    inner: Norm | None = None,
    gate: Tensor | None = None,
    residual: Tensor | None = None,
    total: Tensor | None = None,
    outer: Norm | None = None,
    out: Tensor | None = None,
) -> None:
    """Writes `total` and `out`, if given. `gate` is float32 `[N]`."""
    summed = (*_fields(inner), gate, _aligned(residual), total)
    cuda.layer_norm(aligned(x), count, *summed, *_fields(outer), out)


def layer_norm_grad(
    total_grad: Tensor,
    count: Tensor | None,
    dtype: torch.dtype,
    *,
    x: Tensor | None = None,
    inner: Norm | None = None,
    gate: Tensor | None = None,
    residual_dtype: torch.dtype | None = None,
    total: Tensor | None = None,
    outer: Norm | None = None,
    out_grad: Tensor | None = None,
) -> Grads:
    """`dtype` is x's. The inner norm needs `x`, and the outer one `total` and `out_grad`."""
    shape = total_grad.shape
    x_grad = total_grad.new_empty(shape, dtype=dtype)
    residual_grad = x_grad.new_empty(shape, dtype=residual_dtype) if residual_dtype else None
    blocks = min(shape.numel() // _VALUES_PER_BLOCK + 1, _MOST_BLOCKS)
    sums = total_grad.new_empty(blocks, 5, shape[1], dtype=torch.float32)
    operands = (
        _aligned(x),
        count,
        *_fields(inner)[::2],
        gate,
        _aligned(total),
        *_fields(outer)[::2],
    )
    given = (aligned(total_grad), _aligned(out_grad))
    cuda.layer_norm_grad(*operands, *given, x_grad, residual_grad, sums)
    return Grads(x_grad, x_grad if residual_grad is None else residual_grad, *sums.sum(0))


def _aligned(rows: Tensor | None) -> Tensor | None:
    return None if rows is None else aligned(rows)


def _fields(norm: Norm | None) -> tuple[Tensor | None, Tensor | None, float]:
    return (
        (None, None, 0.0)
        if norm is None
        else (aligned(norm.weight), aligned(norm.bias), norm.epsilon)
    )
