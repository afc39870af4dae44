"""All the layers of `RoIGridPool` as one autograd node. Layer by layer, the host is the limit."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....backend import accumulator_dtype
from ....backend import grid_pool as native
from ....backend.batch_norm import Statistics, batch_norm, batch_norm_grad
from ....backend.boxes import as_dtype
from ....backend.narrow_linear import narrow_linear, narrow_linear_grad
from .._amp import amp_function, wants_grad
from ._arguments import refuse_second_derivative
from .neighbors import GridNeighbours


class Layer(NamedTuple):
    """A linear layer and its batch norm."""

    weight: Tensor
    gamma: Tensor
    beta: Tensor
    statistics: Statistics


def grid_layers(
    feats: Sequence[Tensor], layers: Sequence[Layer], neighbours: GridNeighbours, dtype: torch.dtype
) -> Tensor:
    """`[Q, levels * C]`. The `layers` are each level's, then the offsets', then the output's."""
    tensors = [*feats, *(tensor for layer in layers for tensor in layer[:3])]
    options = ([layer.statistics for layer in layers], neighbours, dtype)
    return _apply(*tensors, options) if wants_grad(*tensors) else _forward(tensors, *options)[0]


def _forward(
    tensors: Sequence[Tensor],
    statistics: Sequence[Statistics],
    neighbours: GridNeighbours,
    dtype: torch.dtype,
) -> tuple[Tensor, list[Tensor]]:
    """The output, and what the backward pass needs: six tensors, then six for each layer."""
    levels = len(statistics) - 2
    layers = [tensors[first : first + 3] for first in range(levels, len(tensors), 3)]
    kept: list[Tensor] = []

    def normalized(layer: int, feats: Tensor, relu: bool) -> Tensor:
        weight, gamma, beta = layers[layer]
        raw = narrow_linear(feats, weight, dtype)
        out, saved = batch_norm(raw, None, gamma, beta, statistics[layer], None, relu)
        kept.extend((feats, weight, gamma, beta, raw, saved))
        return out

    projected = torch.cat([normalized(level, tensors[level], False) for level in range(levels)])
    rows, offsets, moments = neighbours
    offsets, count = as_dtype(offsets, accumulator_dtype(dtype)), rows.shape[1] * rows.shape[2]
    affine, folded = native.offset_affine(layers[-2], statistics[-2], moments, count, offsets.dtype)
    pooled, winners = native.grid_pool(projected, affine, rows, offsets)
    out = normalized(-1, pooled, True)
    return out, [rows, offsets, winners, *layers[-2][:2], folded, *kept]


def _layer_backward(
    grad: Tensor, kept: Sequence[Tensor], statistics: Statistics, last: bool, to_input: bool
) -> tuple[Tensor | None, tuple[Any, ...]]:
    """The gradient of a layer's input, and those of its weight, gamma and beta.

    Only the `last` layer has a ReLU.
    """
    feats, weight, gamma, beta, raw, saved = kept
    raw_grad = torch.empty_like(raw) if last else grad  # the last layer's is the caller's
    norm = (None, saved, statistics.from_batch, last, gamma, beta)
    gamma_grad, beta_grad, _ = batch_norm_grad(grad, raw, None, *norm, raw_grad, None)
    feats_grad, weight_grad = narrow_linear_grad(raw_grad, feats, weight, to_input)
    return feats_grad, (weight_grad, gamma_grad, beta_grad)


class _RoIGridLayers:
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        out, kept = _forward(arguments[:-1], *arguments[-1])
        ctx.save_for_backward(*kept)
        ctx.statistics = arguments[-1][0]
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("RoIGridPool")
        rows, offsets, winners, weight, gamma, folded, *kept = ctx.saved_tensors
        *levels, last = (kept[first : first + 6] for first in range(0, len(kept), 6))
        pooled_grad, last_grads = _layer_backward(
            grad.contiguous(), last, ctx.statistics[-1], True, True
        )
        assert pooled_grad is not None
        sizes = [level[0].shape[0] for level in levels]
        rows_grad, affine_grad = native.grid_pool_backward(
            pooled_grad, winners, rows, offsets, sum(sizes)
        )
        feats_grads: list[Tensor | None] = []
        parameter_grads: list[Tensor] = []
        for part, level, statistics, wanted in zip(
            rows_grad.split_with_sizes(sizes), levels, ctx.statistics, ctx.needs_input_grad
        ):
            feats_grad, grads = _layer_backward(part, level, statistics, False, wanted)
            feats_grads.append(feats_grad)
            parameter_grads += grads
        offset_grads = native.offset_affine_backward(affine_grad, weight, gamma, folded)
        return *feats_grads, *parameter_grads, *offset_grads, *last_grads, None


_apply = amp_function(_RoIGridLayers)
