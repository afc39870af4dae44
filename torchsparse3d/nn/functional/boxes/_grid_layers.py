"""All the layers of `RoIGridPool` as one autograd node, on CUDA."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ....backend import grid_pool as native
from ....backend.linear_norm import Layer, aligned, linear_norm, linear_norm_grad
from .._amp import amp_function, refuse_second_derivative, wants_grad
from .neighbors import GridNeighbours


def grid_layers(
    feats: Sequence[Tensor], layers: Sequence[Layer], neighbours: GridNeighbours, dtype: torch.dtype
) -> Tensor:
    """`[Q, levels * C]`. The `layers` are each level's, then the offsets', then the output's."""
    feats = [aligned(part) for part in feats]
    tensors = [*feats, *[tensor for layer in layers for tensor in layer[:3]]]
    if wants_grad(*tensors):
        return _apply(*tensors, (layers, neighbours, dtype))
    return _forward(feats, layers, neighbours, dtype)[0]


def _forward(
    feats: list[Tensor], layers: Sequence[Layer], neighbours: GridNeighbours, dtype: torch.dtype
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """The output, and what the backward pass needs beside the inputs."""
    lists, moments = neighbours
    projected, *of_levels = linear_norm(feats, layers[:-2], False, dtype)
    affine, folded = native.offset_affine(layers[-2], moments, neighbours.slots())
    pooled, winners = native.grid_pool(projected, affine, lists)
    out, *of_output = linear_norm([pooled], layers[-1:], True, dtype)
    return out, (lists, winners, folded, pooled, *of_levels, *of_output)


class _RoIGridLayers:
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        layers, neighbours, dtype = arguments[-1]
        out, kept = _forward(list(arguments[: len(layers) - 2]), layers, neighbours, dtype)
        ctx.save_for_backward(*kept, *arguments[:-1])
        ctx.from_batch = [layer.statistics.from_batch for layer in layers]
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("RoIGridPool")
        lists, winners, folded, pooled, raw, saved, out_raw, out_saved, *inputs = ctx.saved_tensors
        levels, from_batch, wanted = lists.shape[0], ctx.from_batch, ctx.needs_input_grad
        (pooled_grad,), out_grads = linear_norm_grad(
            grad, [pooled], inputs[-3:], from_batch[-1:], True, out_raw, out_saved, [True]
        )
        assert pooled_grad is not None
        rows_grad, partial_sums = native.grid_pool_backward(
            pooled_grad, winners, lists, raw.shape[0]
        )
        feats_grads, level_grads = linear_norm_grad(
            rows_grad,
            inputs[:levels],
            inputs[levels:-6],
            from_batch[:-2],
            False,
            raw,
            saved,
            wanted,
        )
        offset_grads = native.offset_affine_backward(partial_sums, inputs[-6], inputs[-5], folded)
        return *feats_grads, *level_grads, *offset_grads, *out_grads, None


_apply = amp_function(_RoIGridLayers)
