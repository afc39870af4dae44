"""Batch norm, and a ReLU after it, over the rows of a feature matrix."""

from typing import Any

import torch
from torch import Tensor

from ..._eager import is_eager
from ..._torch import is_nvidia
from ...backend import batch_norm as native
from ...backend.batch_norm import Statistics
from ._amp import wants_grad


def batch_norm(
    feats: Tensor,
    count: Tensor | None,
    gamma: Tensor | None,
    beta: Tensor | None,
    statistics: Statistics,
    relu: bool = False,
) -> Tensor:
    """On fewer than two rows the result is finite and the running statistics stay as they are."""
    if not _has_kernel(feats, gamma, statistics):
        out = _with_torch(feats, gamma, beta, statistics)
        return out.relu() if relu else out
    if not is_nvidia(feats) and feats.element_size() == 2:
        return batch_norm(feats.float(), count, gamma, beta, statistics, relu).to(feats.dtype)
    feats = feats.contiguous()
    if wants_grad(feats, gamma, beta):
        return _BatchNorm.apply(feats, gamma, beta, count, statistics, relu)
    return native.batch_norm(feats, count, gamma, beta, statistics, relu)[0]


def _has_kernel(feats: Tensor, gamma: Tensor | None, statistics: Statistics) -> bool:
    if not is_eager():
        return False
    held = gamma if gamma is not None else statistics.mean
    return is_nvidia(feats) or (feats.is_cpu and (held is None or held.element_size() > 2))


def _with_torch(
    feats: Tensor, gamma: Tensor | None, beta: Tensor | None, statistics: Statistics
) -> Tensor:
    mean, variance, batches, momentum, epsilon, from_batch = statistics
    if from_batch and feats.shape[0] < 2:
        out = feats - feats
        out = out if gamma is None else out * gamma
        return (out if beta is None else out + beta).to(feats.dtype)
    if from_batch and batches is not None:
        batches.add_(1)
        momentum = momentum if momentum >= 0 else 1 / float(batches)
    return torch.nn.functional.batch_norm(
        feats, mean, variance, gamma, beta, from_batch, max(momentum, 0.0), epsilon
    )


class _BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        feats: Tensor,
        gamma: Tensor | None,
        beta: Tensor | None,
        count: Tensor | None,
        statistics: Statistics,
        relu: bool,
    ) -> Tensor:
        out, saved = native.batch_norm(feats, count, gamma, beta, statistics, relu)
        ctx.save_for_backward(feats, saved, gamma, beta)
        ctx.options = (count, statistics.from_batch, relu)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        feats, saved, gamma, beta = ctx.saved_tensors
        count, from_batch, relu = ctx.options
        if torch.is_grad_enabled():
            grads = _differentiable_grads(grad, feats, saved, gamma, from_batch, relu)
        else:
            norm = (count, saved, from_batch, relu, gamma, beta)
            grads = native.batch_norm_grad(grad.contiguous(), feats, *norm)
        needed = [g if need else None for g, need in zip(grads, ctx.needs_input_grad)]
        return (*needed, None, None, None)


def _differentiable_grads(
    grad: Tensor,
    feats: Tensor,
    saved: Tensor,
    gamma: Tensor | None,
    from_batch: bool,
    relu: bool,
) -> tuple[Tensor | None, ...]:
    """The kernel's gradients in torch ops, for a backward pass that is itself differentiated."""
    mean, inverse, scale, beta = saved
    grad, feats = grad.to(saved.dtype), feats.to(saved.dtype)
    if relu:
        grad = grad.masked_fill((feats - mean) * scale + beta <= 0, 0)
    if from_batch and len(feats):
        # Recomputed, to depend on the features; epsilon is recovered from the saved values.
        variance, mean = torch.var_mean(feats, 0, correction=0)
        inverse = (variance - variance.detach() + inverse**-2).rsqrt()
    normal = (feats - mean) * inverse
    inner = grad - grad.mean(0) - normal * (grad * normal).mean(0) if from_batch else grad
    feats_grad = inner * (inverse if gamma is None else inverse * gamma)
    return feats_grad, (grad * normal).sum(0), grad.sum(0)
