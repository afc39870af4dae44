"""Batch norm + residual + ReLU, for eager CPU and CUDA tensors.

The forward kernel updates the running statistics in place, so these are not registered operators;
other devices and the compiler use torch's own batch norm.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ._native import kernels
from ._precision import accumulator_dtype


class Statistics(NamedTuple):
    """The running statistics of a batch norm, and what a call does with them."""

    mean: Tensor | None
    variance: Tensor | None
    batches: Tensor | None
    momentum: float  # negative for a cumulative average
    epsilon: float
    from_batch: bool


def _workspace(x: Tensor) -> Tensor | None:
    size = kernels(x).batch_norm_workspace_bytes(x.shape[1])
    return x.new_empty(size, dtype=torch.uint8) if size else None


def batch_norm(
    x: Tensor,
    count: Tensor | None,
    gamma: Tensor | None,
    beta: Tensor | None,
    statistics: Statistics,
    residual: Tensor | None,
    relu: bool,
) -> tuple[Tensor, Tensor]:
    """The output, and the per-channel values that the gradient needs."""
    out = torch.empty_like(x)
    saved = x.new_empty(4, x.shape[1], dtype=accumulator_dtype(x.dtype))
    kernels(x).batch_norm(
        x, count, gamma, beta, *statistics, residual, relu, out, saved, _workspace(x)
    )
    return out, saved


def batch_norm_grad(
    out_grad: Tensor,
    x: Tensor,
    out: Tensor | None,
    count: Tensor | None,
    saved: Tensor,
    from_batch: bool,
    relu: bool,
    gamma: Tensor | None,
    beta: Tensor | None,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor]:
    """Gradients of x, gamma, beta and the residual. `out` is given if a ReLU followed a residual."""
    x_grad = torch.empty_like(x)
    gated = None if out is None else torch.empty_like(x)
    gamma_grad = None if gamma is None else torch.empty_like(gamma)
    beta_grad = None if beta is None else torch.empty_like(beta)
    results = (x_grad, gated, gamma_grad, beta_grad)
    kernels(x).batch_norm_grad(
        out_grad, x, out, count, saved, from_batch, relu, *results, _workspace(x)
    )
    return x_grad, gamma_grad, beta_grad, out_grad if gated is None else gated
