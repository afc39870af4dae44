"""Linear layers of few channels with their batch norms (csrc/norm/linear_norm.cu), in eager mode.

A weight is `[outputs, inputs]`, or `[groups, outputs, inputs]` for rows that hold their groups side
by side. Each layer has its own input, and their outputs are laid end to end.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ._native import cuda
from .batch_norm import Statistics
from .boxes import bits_of

_MOST_WEIGHTS = 4096
_MOST_CHANNELS = 128


class Layer(NamedTuple):
    """A linear layer and its batch norm."""

    weight: Tensor
    gamma: Tensor
    beta: Tensor
    statistics: Statistics


def takes_channels(inputs: int, outputs: int) -> bool:
    return (
        inputs % 4 == outputs % 4 == 0
        and max(inputs, outputs) <= _MOST_CHANNELS
        and inputs * outputs <= _MOST_WEIGHTS
    )


def aligned(rows: Tensor) -> Tensor:
    """Contiguous, and starting where vector loads can."""
    rows = rows.contiguous()
    return rows.clone() if rows.data_ptr() % 16 else rows


def linear_norm(
    xs: list[Tensor], layers: Sequence[Layer], relu: bool, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """The output; and for the gradient, the linear layers' output and the norms' statistics."""
    width = layers[0].gamma.shape[0]
    raw = xs[0].new_empty((sum([x.shape[0] for x in xs]), width), dtype=dtype)
    out, saved = torch.empty_like(raw), raw.new_empty((4 * len(xs), width), dtype=torch.float32)
    tensors: list[Tensor | None] = []
    settings: list[int] = []
    for weight, gamma, beta, (mean, variance, batches, momentum, epsilon, from_batch) in layers:
        tensors += weight, gamma, beta, mean, variance, batches
        settings += from_batch, *bits_of((momentum, epsilon))
    cuda.linear_norm(raw, xs, tensors, settings, relu, out, saved)
    return out, raw, saved


def linear_norm_grad(
    grad: Tensor,
    xs: list[Tensor],
    parameters: Sequence[Tensor],
    from_batch: Sequence[bool],
    relu: bool,
    raw: Tensor,
    saved: Tensor,
    wanted: Sequence[bool],
) -> tuple[list[Tensor | None], list[Tensor]]:
    """The gradients of the `wanted` inputs, and of `parameters`: each weight, gamma and beta."""
    x_grads = [torch.empty_like(x) if is_wanted else None for x, is_wanted in zip(xs, wanted)]
    grads = [torch.empty_like(parameter) for parameter in parameters]
    layers = (xs, list(parameters[::3]), from_batch, relu, raw, saved)
    cuda.linear_norm_grad(aligned(grad), *layers, x_grads, grads)
    return x_grads, grads
