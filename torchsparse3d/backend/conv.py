"""Convolution over a neighbour table, and its weight gradient."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from .._torch import convolutions_use_tf32
from ._native import cpu, cuda
from ._precision import widened
from ._registry import operator

_SLOT_MULTIPLE = 256
# The norm, residual and ReLU, which only programs put in the same kernel.
_UNFUSED = (None, None, None, None, 0.0, None, False)


def out_channels(weight: Tensor, groups: int, transposed: bool) -> int:
    """A weight has torch's five dimensions, or is channels-last: `[leading, taps, trailing]`."""
    shape = weight.shape
    return shape[2 if len(shape) == 3 else 1] * groups if transposed else shape[0]


def _empty_output(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    table: Tensor,
    rows: int,
    groups: int,
    transposed: bool,
    *_: object,
) -> Tensor:
    return x.new_empty(rows, out_channels(weight, groups, transposed))


@operator(fake=_empty_output)
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    table: Tensor,
    rows: int,
    groups: int,
    transposed: bool,
    mirrored: bool,
) -> Tensor:
    """In x's dtype, to which the weight is rounded."""
    layout = (table, groups, transposed, mirrored)
    if not x.is_cuda:
        wide = widened(x)
        out = _empty_output(wide, weight, bias, table, rows, groups, transposed)
        cpu.conv(wide, widened(weight.to(x.dtype)), *layout, False, widened(bias), *_UNFUSED, out)
        return out.to(x.dtype)
    out = x.new_empty(rows, out_channels(weight, groups, transposed))
    tf32 = x.dtype is torch.float32 and convolutions_use_tf32()
    bias = None if bias is None else bias.contiguous()
    cuda.conv(x.contiguous(), weight.contiguous(), *layout, tf32, bias, *_UNFUSED, out)
    return out


def _empty_weight(
    x: Tensor, out_grad: Tensor, table: Tensor, shape: list[int], dtype: torch.dtype, *_: Any
) -> Tensor:
    return x.new_empty(shape, dtype=dtype)


@operator(fake=_empty_weight)
def conv_weight_grad(
    x: Tensor,
    out_grad: Tensor,
    table: Tensor,
    shape: list[int],
    dtype: torch.dtype,
    groups: int,
    transposed: bool,
) -> Tensor:
    if not x.is_cuda:
        x = widened(x)
        grad = x.new_empty(shape)
        cpu.conv_weight_grad(x, widened(out_grad), table, groups, transposed, False, grad)
        return grad.to(dtype)
    grad = x.new_empty(shape, dtype=dtype)
    tf32 = x.dtype == torch.float32 and convolutions_use_tf32()
    operands = (x.contiguous(), out_grad.contiguous())
    cuda.conv_weight_grad(*operands, table, groups, transposed, tf32, grad)
    return grad


def _flops(table: Tensor, rows: int, weight_shape: Sequence[int]) -> int:
    """Each linked pair of rows multiplies by one tap of the weight."""
    taps = weight_shape[1] if len(weight_shape) == 3 else math.prod(weight_shape[2:])
    if type(table) is not Tensor:  # the compiler's estimate, which has no values to count
        pairs = taps * rows
    elif table.dtype == torch.uint8:  # it starts with [taps, slots]; see conv_table.cuh
        slots = -(-rows // _SLOT_MULTIPLE) * _SLOT_MULTIPLE
        pairs = int((table[: 4 * taps * slots].view(torch.int32) >= 0).count_nonzero())
    else:
        pairs = int((table >= 0).count_nonzero())
    return 2 * pairs * (math.prod(weight_shape) // taps)


def _conv_flops(
    x: Tensor, weight: Tensor, bias: object, table: Tensor, rows: int, *_: Any, **__: Any
) -> int:
    return _flops(table, rows, weight.shape)


def _weight_grad_flops(
    x: Tensor, out_grad: Tensor, table: Tensor, shape: list[int], *_: Any, **__: Any
) -> int:
    return _flops(table, out_grad.shape[0], shape)


# `register_flop_formula` does nothing on torch 2.4.
flop_registry[torch.ops.torchsparse3d.conv] = _conv_flops
flop_registry[torch.ops.torchsparse3d.conv_weight_grad] = _weight_grad_flops
