"""Several convolution + batch norm blocks as one autograd node.

Beside the host time that this saves, a block's output is not kept for the next block's weight
gradient: the batch norm's gradient kernel, which reads its input anyway, writes it again. And the
gradient of a skip connection is added in the first convolution's epilogue.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._torch import graph_is_kept, release_saved_tensors
from ...backend import batch_norm as native
from ...backend.batch_norm import Statistics
from ...geometry import KernelMap
from ._batch_norm import batch_norm
from .conv import NO_EPILOGUE, bias_grad, convolve, convolve_and_finish, weight_grad

_PER_LINK = 4  # weight, bias, gamma, beta


class Link(NamedTuple):
    kernel_map: KernelMap
    groups: int
    statistics: Statistics
    relu: bool


def run_chain(
    feats: Tensor, links: Sequence[Link], parameters: Sequence[Any], residual: Tensor | None
) -> Tensor:
    """`parameters` has four entries a link. `residual` is added before the last ReLU."""
    adds_input = residual is feats
    other = None if adds_input else residual
    return _Chain.apply((links, adds_input), feats, other, *parameters)


class _Chain(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, layout: Any, feats: Tensor, other: Tensor | None, *parameters: Any
    ) -> Tensor:
        links, adds_input = ctx.layout = layout
        residual = feats if adds_input else other
        x = feats
        kept: list[Tensor] = []
        for position, (kernel_map, groups, statistics, relu) in enumerate(links, 1):
            weight, bias, gamma, beta = parameters[
                _PER_LINK * (position - 1) : _PER_LINK * position
            ]
            y = convolve_and_finish(x, weight, bias, kernel_map, groups, NO_EPILOGUE)
            added = (
                residual.contiguous() if residual is not None and position == len(links) else None
            )
            count = kernel_map.outputs.count
            x, saved = native.batch_norm(y, count, gamma, beta, statistics, added, relu)
            kept += (y, saved)
        gate = x if relu and residual is not None else None
        ctx.save_for_backward(feats, gate, *parameters, *kept)
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        links, adds_input = ctx.layout
        feats, gate, *kept = ctx.saved_tensors
        parameters = kept[: _PER_LINK * len(links)]
        _, needs_feats, needs_other, *needs = ctx.needs_input_grad
        if torch.is_grad_enabled():
            return _differentiable_grads(ctx, grad, feats, gate, parameters)
        release_saved_tensors(ctx)  # so that each link's input is freed as it is used

        # Nothing else holds a link's `y`, so the last pass over the graph may write on it.
        may_overwrite = feats.is_cuda and not graph_is_kept()
        grads: list[Tensor | None] = [None] * len(parameters)
        grad = grad.contiguous()
        later_grad = residual_grad = None
        budget = links[0].kernel_map.outputs.budget

        def add_weight_grad(position: int, x: Tensor, y_grad: Tensor) -> None:
            weight, (kernel_map, groups, _, _) = parameters[_PER_LINK * position], links[position]
            compute = functools.partial(weight_grad, x, y_grad, weight, kernel_map, groups)
            grads[_PER_LINK * position] = budget.start_gradient(compute) if budget else compute()

        for position in reversed(range(len(links))):
            kernel_map, groups, statistics, relu = links[position]
            first = _PER_LINK * position
            weight, bias, gamma, beta = parameters[first : first + _PER_LINK]
            saved, y = kept.pop(), kept.pop()
            is_last = later_grad is None
            y_grad, out = grad, None
            if is_last:
                y_grad = y if may_overwrite else torch.empty_like(y)
            elif needs[first + _PER_LINK]:
                out = y if may_overwrite else torch.empty_like(y)
            norm = (kernel_map.outputs.count, saved, statistics.from_batch, relu, gamma, beta)
            grads[first + 2], grads[first + 3], gated = native.batch_norm_grad(
                grad, y, gate, *norm, y_grad, out
            )
            if is_last and (adds_input or needs_other):
                residual_grad = gated
            if out is not None and later_grad is not None:
                add_weight_grad(position + 1, out, later_grad)
            later_grad = y_grad
            gate = None
            del y, out, gated
            if needs[first + 1]:
                grads[first + 1] = bias_grad(y_grad, kernel_map, bias.dtype)
            if position == 0 and needs[0]:
                add_weight_grad(0, feats, y_grad)
            if position or needs_feats:
                added = residual_grad if adds_input and position == 0 else None
                epilogue = (*NO_EPILOGUE[:5], added, False)
                grad = convolve_and_finish(
                    y_grad, weight, None, kernel_map.reversed(), groups, epilogue
                )
        if budget:
            budget.finish_gradients()
        return None, grad if needs_feats else None, residual_grad if needs_other else None, *grads


def _differentiable_grads(
    ctx: Any, grad: Tensor, feats: Tensor, gate: Tensor | None, parameters: list[Any]
) -> tuple[Tensor | None, ...]:
    """For a backward pass that is itself differentiated: the links again, as separate nodes."""
    links, adds_input = ctx.layout
    # Views, so that a parameter that is used twice gets each use's gradient once.
    inputs = [None if tensor is None else tensor.view_as(tensor) for tensor in (feats, *parameters)]
    x: Any = inputs[0]
    for position, (kernel_map, groups, statistics, relu) in enumerate(links, 1):
        weight, bias, gamma, beta = inputs[_PER_LINK * position - 3 : _PER_LINK * position + 1]
        if statistics.from_batch:
            statistics = statistics._replace(mean=None, variance=None, batches=None)
        assert weight is not None
        y = convolve(x, weight, bias, kernel_map, groups)
        relu = relu and (gate is None or position < len(links))
        x = batch_norm(y, kernel_map.outputs.count, gamma, beta, statistics, None, relu)
    if gate is not None:
        grad = grad.masked_fill(gate <= 0, 0)
    wanted = [tensor for tensor in inputs if tensor is not None and tensor.requires_grad]
    found = iter(torch.autograd.grad(x, wanted, grad, create_graph=True) if wanted else ())
    feats_grad, *grads = (
        next(found) if t is not None and t.requires_grad else None for t in inputs
    )
    if adds_input and feats_grad is not None:
        feats_grad = feats_grad + grad
    return None, feats_grad, grad if ctx.needs_input_grad[2] else None, *grads
