"""Batch norm and an optional ReLU, for eager CPU and CUDA tensors.

The forward kernel updates the running statistics in place, so these are not registered operators;
other devices and the compiler use torch's own batch norm.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ._native import cpu, cuda
from ._precision import accumulator_dtype


class Statistics(NamedTuple):
    """The running statistics of a batch norm, and what a call does with them."""

    mean: Tensor | None
    variance: Tensor | None
    batches: Tensor | None
    momentum: float  # negative for a cumulative average
    epsilon: float
    from_batch: bool


def batch_norm(
    x: Tensor,
    count: Tensor | None,
    gamma: Tensor | None,
    beta: Tensor | None,
    statistics: Statistics,
    relu: bool,
) -> tuple[Tensor, Tensor]:
    """The output, and the per-channel values that the gradient needs."""
    out = torch.empty_like(x)
    saved = x.new_empty(4, x.shape[1], dtype=accumulator_dtype(x.dtype))
    native = cuda if x.is_cuda else cpu
    native.batch_norm(x, count, gamma, beta, *statistics, None, relu, out, saved)
    return out, saved


def batch_norm_grad(
    out_grad: Tensor,
    x: Tensor,
    count: Tensor | None,
    saved: Tensor,
    from_batch: bool,
    relu: bool,
    gamma: Tensor | None,
    beta: Tensor | None,
) -> tuple[Tensor | None, ...]:
    """The gradients of x, gamma and beta."""
    x_grad = torch.empty_like(x)
    gamma_grad = None if gamma is None else torch.empty_like(gamma)
    beta_grad = None if beta is None else torch.empty_like(beta)
    results = (x_grad, None, gamma_grad, beta_grad, None)
    native = cuda if x.is_cuda else cpu
    native.batch_norm_grad(out_grad, x, None, count, saved, from_batch, relu, *results)
    return x_grad, gamma_grad, beta_grad
