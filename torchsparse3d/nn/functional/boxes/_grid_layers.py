"""All the layers of `RoIGridPool` as one autograd node. Layer by layer, the host is the limit."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....backend import accumulator_dtype
from ....backend import grid_pool as native
from ....backend.batch_norm import Statistics, batch_norm, batch_norm_grad
from ....backend.boxes import as_dtype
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
    kept, projected = [], []
    for level in range(levels):
        weight, gamma, beta = tensors[levels + 3 * level : levels + 3 * level + 3]
        feats, weight = as_dtype(tensors[level], dtype), as_dtype(weight, dtype)
        raw = torch.nn.functional.linear(feats, weight)
        out, saved = batch_norm(raw, None, gamma, beta, statistics[level], None, False)
        projected.append(out)
        kept += (feats, weight, gamma, beta, raw, saved)
    *offset_layer, out_weight, gamma, beta = tensors[-6:]
    rows, offsets, moments = neighbours
    offsets = as_dtype(offsets, accumulator_dtype(dtype))
    count = rows.shape[1] * rows.shape[2]
    affine, matrix, folded = native.grid_weights(
        offset_layer, statistics[-2], moments, count, out_weight, dtype
    )
    pooled, winners = native.grid_pool(torch.cat(projected), affine, rows, offsets)
    raw = torch.nn.functional.linear(pooled, matrix)
    out, saved = batch_norm(raw, None, gamma, beta, statistics[-1], None, True)
    shared = [rows, offsets, winners, *offset_layer[:2], folded]
    return out, [*shared, pooled, matrix, gamma, beta, raw, saved, *kept]


def _layer_backward(
    grad: Tensor, kept: Sequence[Tensor], statistics: Statistics, relu: bool, to_input: bool
) -> tuple[Tensor | None, tuple[Any, ...]]:
    """The gradient of a layer's input, and those of its weight, gamma and beta."""
    feats, weight, gamma, beta, raw, saved = kept
    raw_grad = torch.empty_like(raw)
    norm = (None, saved, statistics.from_batch, relu, gamma, beta)
    gamma_grad, beta_grad, _ = batch_norm_grad(grad, raw, None, *norm, raw_grad, None)
    feats_grad = raw_grad.mm(weight) if to_input else None
    return feats_grad, (raw_grad.t().mm(feats), gamma_grad, beta_grad)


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
        last, *levels = (kept[first : first + 6] for first in range(0, len(kept), 6))
        pooled_grad, (matrix_grad, *norm_grads) = _layer_backward(
            grad.contiguous(), last, ctx.statistics[-1], True, True
        )
        assert pooled_grad is not None
        sizes = [level[0].shape[0] for level in levels]
        rows_grad, affine_grad = native.grid_pool_backward(
            pooled_grad, winners, rows, offsets, sum(sizes)
        )
        feats_grads, parameter_grads = [], []
        for part, level, statistics, wanted in zip(
            rows_grad.split_with_sizes(sizes), levels, ctx.statistics, ctx.needs_input_grad
        ):
            feats_grad, grads = _layer_backward(part, level, statistics, False, wanted)
            feats_grads.append(feats_grad)
            parameter_grads += grads
        small = native.grid_weights_backward(affine_grad, matrix_grad, weight, gamma, folded)
        return *feats_grads, *parameter_grads, *small, *norm_grads, None


_apply = amp_function(_RoIGridLayers)
