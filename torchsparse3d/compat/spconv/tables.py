"""`spconv.pytorch.tables`: layers that take or make lists of tensors."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ._base import SparseModule
from .core import SparseConvTensor, checked_input
from .functional import sparse_add

__all__ = ["AddTable", "AddTableMisaligned", "ConcatTable", "JoinTable"]


class ConcatTable(SparseModule):
    """Gives its input to each of its layers, and returns the list of their results."""

    def add(self, module: nn.Module) -> "ConcatTable":
        self.add_module(str(len(self._modules)), module)
        return self

    def forward(self, input: Any) -> list[Any]:
        return [layer(input) for layer in self._modules.values() if layer is not None]


class JoinTable(SparseModule):
    """Joins channels row by row."""

    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        return input[0].replace_feature(torch.cat(_aligned("JoinTable", input), 1))


class AddTable(SparseModule):
    """Adds row by row."""

    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        return input[0].replace_feature(functools.reduce(operator.add, _aligned("AddTable", input)))


class AddTableMisaligned(SparseModule):
    """Adds voxel by voxel."""

    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        return sparse_add(*input)


def _aligned(layer: str, tensors: Sequence[SparseConvTensor]) -> list[Tensor]:
    sizes = [
        (checked_input(x).features.shape[0], list(x.spatial_shape), x.batch_size) for x in tensors
    ]
    if any(size != sizes[0] for size in sizes):
        raise ValueError(
            f"{layer} needs tensors that agree in rows, spatial_shape and batch_size, got {sizes}"
        )
    return [x.features for x in tensors]
