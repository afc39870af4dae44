"""The way back from a padded pass's results to ones of their true size that own their memory."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ... import _torch
from ..._checks import FLOATS
from ...backend._native import cuda
from ...geometry import CoordinateSet
from ...tensor import SparseTensor, on_voxels
from .call import unwrapped

_NATIVE_DTYPES = (*FLOATS, torch.int32, torch.int64, torch.uint8, torch.bool)


class Outputs:
    """The results of a padded pass. `levels[i]` is the set that numbers tensor i's rows, if any."""

    def __init__(self, padded: Any, eager: Any, capacities: list[int]) -> None:
        self._leaves, self._unflatten = flatten(padded)
        self.tensors = tensors_of(padded)
        self._capacities = capacities
        exact = tensors_of(eager)
        if len(exact) != len(self.tensors):
            raise RuntimeError(
                "the module returns other results on padded input than on the example"
            )
        self.levels = list(map(self._level_of, range(len(exact)), self.tensors, exact))

        self._sets: list[CoordinateSet] = []  # each after its parent
        for leaf in self._leaves:
            if isinstance(leaf, SparseTensor):
                if leaf._voxels.sites.count is None and leaf._voxels.rows in capacities:
                    raise RuntimeError(
                        "this module cannot be captured: it gives a result coordinates of its own"
                    )
                self._note_set(leaf._voxels)
        buffers = [t.detach() for t in self.tensors] + [s.sites.coords for s in self._sets]
        levels = self.levels + [capacities.index(s.rows) for s in self._sets]
        self._buffers = [
            (b, level, tuple(b.shape[1:]), b.is_contiguous() and b.dtype in _NATIVE_DTYPES)
            for b, level in zip(buffers, levels)
        ]
        self._plain_buffers = [buffer for buffer, _, _, is_plain in self._buffers if is_plain]

    def _level_of(self, position: int, tensor: Tensor, true: Tensor) -> int | None:
        if tensor.shape == true.shape:
            return None
        if tensor.shape[1:] == true.shape[1:] and tensor.shape[0] in self._capacities:
            return self._capacities.index(tensor.shape[0])
        raise RuntimeError(
            f"result {position} has shape {list(true.shape)}, but {list(tensor.shape)} on "
            "padded input. Only a first dimension of one row a voxel may vary"
        )

    def _note_set(self, padded: CoordinateSet | None) -> None:
        # A set with no count is a fixed target that the module holds.
        if padded is None or padded.sites.count is None or padded.rows == self._capacities[0]:
            return
        if padded not in self._sets:
            self._note_set(padded.parent)
            self._sets.append(padded)

    def trimmed(self, tensors: list[Any], counts: list[int]) -> list[Any]:
        pairs = zip(tensors, self.levels)
        return [t if level is None or t is None else t[: counts[level]] for t, level in pairs]

    def copies(self, counts: list[int]) -> tuple[list[Tensor], list[Tensor]]:
        """Copies of the tensors, and of the coordinates that `rebuild` needs."""
        copies, targets = [], []
        for buffer, level, row_shape, is_plain in self._buffers:
            if not is_plain:
                copy = (buffer if level is None else buffer[: counts[level]]).clone()
            else:
                copy = buffer.new_empty(
                    buffer.shape if level is None else (counts[level], *row_shape)
                )
                targets.append(copy)
            copies.append(copy)
        cuda.copy_heads(self._plain_buffers, targets)
        return copies[: len(self.tensors)], copies[len(self.tensors) :]

    def rebuild(self, tensors: Any, coords: list[Tensor], source: CoordinateSet) -> Any:
        """The module's result around `tensors`. `source` is the set of the call's input."""
        own: dict[CoordinateSet, CoordinateSet] = {}

        def own_set(padded: CoordinateSet) -> CoordinateSet:
            return padded if padded.sites.count is None else own.get(padded, source)

        for padded, copy in zip(self._sets, coords):
            if padded.parent is None:
                parent = source.parent if padded.stride == source.stride else None
            else:
                parent = own_set(padded.parent)
            own[padded] = padded.with_storage(copy, padded.device, parent)
        remaining = iter(tensors)
        leaves = []
        for leaf in self._leaves:
            if isinstance(leaf, SparseTensor):
                leaf = on_voxels(next(remaining), own_set(leaf._voxels))
            elif isinstance(leaf, Tensor):
                leaf = next(remaining)
            leaves.append(leaf)
        return self._unflatten(leaves)


def flatten(result: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """The leaves, with a stand-in's tensors as native ones, and the way back."""
    given, unflatten = _torch.flatten(result, SparseTensor)
    pairs = list(map(unwrapped, given))
    leaves, forms = [leaf for leaf, _ in pairs], [form for _, form in pairs]
    for leaf in leaves:
        if not isinstance(leaf, SparseTensor | Tensor | str | int | float | None):
            raise TypeError(
                "a captured module must return tensors in tuples, lists or dicts, got "
                + type(leaf).__name__
            )
        if isinstance(leaf, Tensor) and not leaf.is_cuda:
            raise ValueError(f"a captured module must return CUDA tensors, got {leaf.device}")
    return leaves, lambda new: unflatten([f.wrap(x) if f else x for x, f in zip(new, forms)])


def tensors_of(result: Any) -> list[Tensor]:
    leaves = [getattr(leaf, "feats", leaf) for leaf in flatten(result)[0]]
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]
