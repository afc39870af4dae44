"""Convolution over a neighbour table, and its weight gradient."""

from typing import Any

import torch
from torch import Tensor

from .._torch import convolutions_use_tf32
from ._native import cpu, cuda
from ._precision import widened
from ._registry import map_tensors, operator


def _out_channels(weight: Tensor, groups: int, transposed: bool) -> int:
    """A weight has torch's five dimensions, or is channels-last: `[leading, taps, trailing]`."""
    shape = weight.shape
    return shape[2 if len(shape) == 3 else 1] * groups if transposed else shape[0]


def _empty_output(
    x: Tensor, weight: Tensor, table: Tensor, rows: int, groups: int, transposed: bool, *_: Any
) -> Tensor:
    return x.new_empty(rows, _out_channels(weight, groups, transposed))


@operator(fake=_empty_output)
def conv(
    x: Tensor,
    weight: Tensor,
    table: Tensor,
    rows: int,
    groups: int,
    transposed: bool,
    mirrored: bool,
    bias: Tensor | None,
    gamma: Tensor | None,
    beta: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    epsilon: float,
    residual: Tensor | None,
    relu: bool,
) -> Tensor:
    """relu(batch_norm(conv(x) + bias) + residual), in x's dtype, to which the weight is rounded."""
    if x.is_cuda:
        shape = (rows, _out_channels(weight, groups, transposed))
        epilogue = (gamma, beta, mean, variance, epsilon, residual, relu)
        return conv_on_cuda(x, weight, bias, shape, (table, groups, transposed, mirrored), epilogue)
    wide = widened(x)
    out = _empty_output(wide, weight, table, rows, groups, transposed)
    problem = (wide, widened(weight.to(x.dtype)), table, groups, transposed, mirrored)
    affine = [widened(vector) for vector in (bias, gamma, beta, mean, variance)]
    cpu.conv(*problem, *affine, epsilon, widened(residual), relu, out)
    return out.to(x.dtype)


def conv_on_cuda(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    shape: tuple[int, int],
    layout: tuple[Tensor, int, bool, bool],
    epilogue: tuple[Any, ...],
) -> Tensor:
    """`conv` without the operator's cost. Its arguments from `gamma` on are the `epilogue`."""
    out = x.new_empty(shape)
    tf32 = x.dtype is torch.float32 and convolutions_use_tf32()
    arguments: Any = (x, weight, *layout, tf32, bias, *epilogue, out)
    try:
        cuda.conv(*arguments)
    except ValueError:  # cheaper than asking each tensor first; any other fault is raised again
        cuda.conv(*map_tensors(Tensor.contiguous, arguments))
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
        cpu.conv_weight_grad(x, widened(out_grad), table, groups, transposed, grad)
        return grad.to(dtype)
    grad = x.new_empty(shape, dtype=dtype)
    tf32 = x.dtype == torch.float32 and convolutions_use_tf32()
    operands = (x.contiguous(), out_grad.contiguous())
    cuda.conv_weight_grad(*operands, table, groups, transposed, tf32, grad)
    return grad
