"""One pass of a module over fixed-size buffers, and the way back to results of their true size."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree

from ..backend import kernels
from ..geometry import CoordinateSet, Sites
from ..geometry.budget import Budget
from ..tensor import SparseTensor, on_voxels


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

    def load(self, x: SparseTensor, call: int = 0) -> None:
        kernels(self.feats).stage_rows(
            x._feats.contiguous(), x._voxels.sites.coords, call, self.feats, self.coords, self.words
        )

    def tensor(self, budget: Budget) -> SparseTensor:
        sites = Sites(self.coords, count=self.words[:1], budget=budget)
        sites.index()  # first, so that the headers are in the order of the capacities
        return with_budget(self.example, self.leaf, sites)


class Outputs:
    """The results of a padded pass. `levels[i]` is the set that numbers tensor i's rows, if any."""

    def __init__(self, padded: Any, eager: Any, capacities: list[int]) -> None:
        self._leaves, self._structure = flatten(padded)
        self.tensors = tensors_of(padded)
        self._capacities = capacities
        self.levels: list[int | None] = []
        exact = tensors_of(eager)
        if len(exact) != len(self.tensors):
            raise RuntimeError(
                "the module returns other results on padded input than on the example"
            )
        for position, (tensor, true) in enumerate(zip(self.tensors, exact)):
            if tensor.shape == true.shape:
                self.levels.append(None)
            elif tensor.shape[1:] == true.shape[1:] and tensor.shape[0] in capacities:
                self.levels.append(capacities.index(tensor.shape[0]))
            else:
                raise RuntimeError(
                    f"result {position} has shape {list(true.shape)}, but {list(tensor.shape)} on "
                    "padded input. Only a first dimension of one row a voxel may vary"
                )

    def trimmed(self, tensors: list[Any], counts: list[int]) -> list[Any]:
        pairs = zip(tensors, self.levels)
        return [t if level is None or t is None else t[: counts[level]] for t, level in pairs]

    def rebuild(self, tensors: Any, counts: list[int], source: CoordinateSet) -> Any:
        """The module's result around `tensors`, with coordinate sets that own their memory."""
        copies: dict[int, CoordinateSet] = {}
        remaining = iter(tensors)
        leaves = []
        for leaf in self._leaves:
            if isinstance(leaf, SparseTensor):
                leaf = on_voxels(
                    next(remaining), self._own_set(leaf._voxels, counts, source, copies)
                )
            elif isinstance(leaf, Tensor):
                leaf = next(remaining)
            leaves.append(leaf)
        return _pytree.tree_unflatten(leaves, self._structure)

    def _own_set(
        self,
        padded: CoordinateSet,
        counts: list[int],
        source: CoordinateSet,
        copies: dict[int, CoordinateSet],
    ) -> CoordinateSet:
        if padded.sites.count is None:  # a fixed target that the module holds
            return padded
        level = self._capacities.index(padded.rows)
        if level == 0:
            return source
        if id(padded) not in copies:
            if padded.parent is None:
                parent = source.parent if padded.stride == source.stride else None
            else:
                parent = self._own_set(padded.parent, counts, source, copies)
            coords = padded.sites.coords[: counts[level]].clone()
            copies[id(padded)] = padded.with_storage(coords, padded.device, parent)
        return copies[id(padded)]


def flatten(result: Any) -> tuple[list[Any], _pytree.TreeSpec]:
    leaves, structure = _pytree.tree_flatten(result, lambda node: isinstance(node, SparseTensor))
    for leaf in leaves:
        if not isinstance(leaf, SparseTensor | Tensor | str | int | float | None):
            raise TypeError(
                f"a captured module must return tensors in tuples, lists or dicts, got {type(leaf).__name__}"
            )
    return leaves, structure


def tensors_of(result: Any) -> list[Tensor]:
    leaves = [getattr(leaf, "feats", leaf) for leaf in flatten(result)[0]]
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def gradients(outputs: list[Tensor], grads: list[Any], inputs: list[Tensor]) -> list[Tensor | None]:
    """One for each input, or None. The graph is kept, so that no saved tensor's memory is reused."""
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
