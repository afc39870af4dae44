"""One pass of a module over fixed-size buffers."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ...backend import kernels
from ...geometry import CoordinateSet, Sites
from ...geometry.budget import Budget
from ...tensor import SparseTensor, on_voxels


def with_budget(x: SparseTensor, feats: Tensor, sites: Sites) -> SparseTensor:
    return on_voxels(feats, CoordinateSet(sites, x.device, x.stride, x.spatial_shape, x.batch_size))


def measure(module: nn.Module, x: SparseTensor) -> tuple[Any, list[int]]:
    """The eager result, and the row counts of the input and of each set derived from it."""
    budget = Budget()
    coords = x._voxels.sites.coords
    out = module(
        with_budget(x, x.feats.clone(), Sites(coords, shape=x.spatial_shape, budget=budget))
    )
    return out, [coords.shape[0], *budget.sizes]


def capacities_for(sizes: list[list[int]], headroom: float) -> list[int]:
    """Distinct, and above every example's size, so that a result's row count names its set."""
    if len({len(one) for one in sizes}) > 1:
        raise RuntimeError(
            "the module builds a different number of voxel sets on different examples"
        )
    capacities: list[int] = []
    for level in zip(*sizes):
        capacity = max(math.ceil(max(level) * headroom), max(level) + 1)
        while capacity in capacities:
            capacity += 1
        capacities.append(capacity)
    return capacities


class PaddedInput:
    """The buffers that every call copies its input into."""

    def __init__(self, example: SparseTensor, capacity: int, requires_grad: bool) -> None:
        self.example = example
        self.feats = example.feats.new_full((capacity, example.feats.shape[1]), math.nan)
        self.coords = self.feats.new_zeros(capacity, 4, dtype=torch.int32)
        self.words = self.coords.new_zeros(2)  # the row count, and the number of the call
        self.leaf = self.feats.detach().requires_grad_(requires_grad)

    def renew_leaf(self) -> None:
        self.leaf = self.leaf.detach().requires_grad_(self.leaf.requires_grad)

    def load(self, x: SparseTensor, call: int = 0) -> None:
        kernels(self.feats).stage_rows(
            x._feats.contiguous(), x._voxels.sites.coords, call, self.feats, self.coords, self.words
        )

    def tensor(self, budget: Budget) -> SparseTensor:
        sites = Sites(self.coords, count=self.words[:1], budget=budget)
        sites.index()  # first, so that the headers are in the order of the capacities
        return with_budget(self.example, self.leaf, sites)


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
