"""One pass of a module over fixed-size buffers."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ...backend import kernels
from ...geometry import Sites
from ...geometry.budget import Budget
from .call import Call


def measure(module: nn.Module, call: Call) -> tuple[Any, Budget]:
    """The eager result, and a budget with the row counts of the input and of each derived set."""
    budget, voxels = Budget(), call.voxels
    budget.sizes.append(voxels.rows)
    sites = Sites(voxels.sites.coords, shape=voxels.spatial_shape, budget=budget)
    with budget.in_force():
        return call.with_sites(sites, [t.clone() for t in call.tensors]).run(module), budget


def capacities_for(measured: list[Budget], headroom: float) -> list[int]:
    """Above every example's size, and unlike any other row count, so that one names its set."""
    if len({len(budget.sizes) for budget in measured}) > 1:
        raise RuntimeError(
            "the module builds a different number of voxel sets on different examples"
        )
    taken = set().union(*[budget.rows_asked_about for budget in measured])
    capacities: list[int] = []
    for level in zip(*[budget.sizes for budget in measured]):
        capacity = max(math.ceil(max(level) * headroom), max(level) + 1)
        while capacity in capacities or capacity in taken:
            capacity += 1
        capacities.append(capacity)
    return capacities


class PaddedInput:
    """The buffers that every call copies its input into."""

    def __init__(self, example: Call, capacity: int, requires_grad: list[bool]) -> None:
        self.example = example
        sparse = example.sparse_count
        self.buffers = [t.new_empty(capacity, t.shape[1]) for t in example.tensors[:sparse]]
        self.buffers += [t.new_empty(t.shape) for t in example.tensors[sparse:]]
        self.coords = self.buffers[0].new_zeros(capacity, 4, dtype=torch.int32)
        self.words = self.coords.new_zeros(2)  # the row count, and the number of the call
        self.requires_grad = requires_grad
        self.poison()
        self.renew_leaves()

    def poison(self) -> None:
        for buffer in self.buffers:
            buffer.fill_(math.nan if buffer.is_floating_point() else 0)

    def renew_leaves(self) -> None:
        self.leaves = as_leaves(self.buffers, self.requires_grad)

    def load(self, call: Call, number: int = 0) -> None:
        feats, coords = call.tensors[0].contiguous(), call.voxels.sites.coords
        kernels(feats).stage_rows(feats, coords, number, self.buffers[0], self.coords, self.words)
        for i, tensor in enumerate(call.tensors[1:], 1):
            buffer = self.buffers[i].data  # whose edits autograd does not count
            (buffer[: len(feats)] if i < call.sparse_count else buffer).copy_(tensor.detach())

    def run(self, module: nn.Module, budget: Budget) -> Any:
        sites = Sites(self.coords, count=self.words[:1], budget=budget)
        sites.index()  # first, so that the headers are in the order of the capacities
        with budget.in_force():
            return self.example.with_sites(sites, self.leaves).run(module)


def as_leaves(tensors: Any, requires_grad: list[bool]) -> list[Tensor]:
    return [t.detach().requires_grad_(wanted) for t, wanted in zip(tensors, requires_grad)]


def gradients(outputs: list[Tensor], grads: list[Any], inputs: list[Tensor]) -> list[Tensor | None]:
    """One for each input, or None. The graph is kept, so no saved tensor's memory is reused."""
    pairs = [(out, grad) for out, grad in zip(outputs, grads) if out.requires_grad]
    wanted = [tensor for tensor in inputs if tensor.requires_grad]
    if not pairs or not wanted:
        return [None] * len(inputs)
    with torch.autocast("cuda", enabled=False):
        roots, seeds = zip(*pairs)
        found = iter(
            torch.autograd.grad(roots, wanted, seeds, retain_graph=True, allow_unused=True)
        )
    return [next(found) if tensor.requires_grad else None for tensor in inputs]
