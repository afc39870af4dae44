"""Convolution over a neighbour table, and its weight gradient."""

from typing import Any

import torch
from torch import Tensor

from ._native import cpu, cuda
from ._precision import widened
from ._registry import operator
from ._workspace import run_with_workspace


def convolutions_use_tf32() -> bool:
    """Whether torch's own float32 convolution would."""
    cudnn: Any = torch.backends.cudnn
    setting = cudnn.conv if cudnn.enabled else torch.backends.cuda.matmul
    return bool(setting.fp32_precision == "tf32")


def _empty_output(
    x: Tensor, weight: Tensor, table: Tensor, rows: int, groups: int, transposed: bool, *_: Any
) -> Tensor:
    return x.new_empty(rows, weight.shape[1] * groups if transposed else weight.shape[0])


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
    if bias is not None:
        bias = bias.contiguous()
    if not x.is_cuda:
        wide = widened(x)
        out = _empty_output(wide, weight, table, rows, groups, transposed)
        affine = map(widened, (bias, gamma, beta, mean, variance))
        layout = (table, groups, transposed, mirrored)
        cpu.conv(
            wide,
            widened(weight.to(x.dtype)),
            *layout,
            *affine,
            epsilon,
            widened(residual),
            relu,
            out,
        )
        return out.to(x.dtype)
    if residual is not None:
        residual = residual.contiguous()
    x, weight = x.contiguous(), weight.contiguous()
    out = _empty_output(x, weight, table, rows, groups, transposed)
    tf32 = x.dtype == torch.float32 and convolutions_use_tf32()
    problem = (x, weight, table, groups, transposed, mirrored, tf32)
    run_with_workspace(
        cuda.conv, *problem, bias, gamma, beta, mean, variance, epsilon, residual, relu, out
    )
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
    run_with_workspace(cuda.conv_weight_grad, *operands, table, groups, transposed, tf32, grad)
    return grad
