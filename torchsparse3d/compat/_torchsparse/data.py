"""Quantising and batching."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._checks import Length3, as_lengths
from .tensors import AnyTensor, TensorBase, checked_input


def sparse_quantize(
    coords: np.ndarray,
    voxel_size: Length3 = 1,
    *,
    return_index: bool = False,
    return_inverse: bool = False,
) -> Any:
    """The distinct int32 `floor(coords / voxel_size)` of `[N, 3]`, sorted by (x, y, z).

    With a flag the result is a list: those, each voxel's first point, and each point's voxel.
    """
    points = np.asarray(coords)
    if points.ndim != 2 or points.shape[1] != 3:
        raise ValueError(f"coords must have shape [N, 3], got {list(points.shape)}")
    scaled = np.floor(points / np.array(as_lengths("voxel_size", voxel_size)))
    fits = ((scaled >= -(2**31)) & (scaled < 2**31)).all(1)
    if not fits.all():
        row = int(fits.argmin())
        raise ValueError(f"coords row {row}, {points[row].tolist()}, has no voxel that fits int32")
    cells = scaled.astype(np.int32)
    _, index, inverse = np.unique(ravel_hash(cells), return_index=True, return_inverse=True)
    results = [cells[index]] + [index] * bool(return_index) + [inverse] * bool(return_inverse)
    return results if len(results) > 1 else results[0]


def ravel_hash(x: np.ndarray) -> np.ndarray:
    """A uint64 for each row of integers `[N, D]`, equal for equal rows and sorting as they do."""
    if len(x) == 0:
        return np.zeros(0, np.uint64)
    shifted = x.astype(np.int64) - x.min(0)
    extents = (shifted.max(0) + 1).tolist()
    if math.prod(extents) >= 2**63:
        return np.unique(x, axis=0, return_inverse=True)[1].reshape(-1).astype(np.uint64)
    return np.asarray(np.ravel_multi_index(tuple(shifted.T), extents), np.uint64)


def sparse_collate(inputs: Sequence[AnyTensor]) -> AnyTensor:
    """Batches tensors whose coordinates are `[N, 3]`. The list position is the batch index."""
    if len(inputs) == 0:
        raise ValueError("inputs must hold at least one SparseTensor")
    coords, feats = [], []
    for sample, x in enumerate(inputs):
        checked_input(x, TensorBase)
        if x.stride != inputs[0].stride:
            raise ValueError(f"inputs[{sample}] has stride {x.stride}, not {inputs[0].stride}")
        own, values = _as_tensor(x.coords), _as_tensor(x.feats)
        if own.dim() != 2 or own.shape[1] != 3 or own.shape[0] != values.shape[0]:
            raise ValueError(
                f"inputs[{sample}] must have coords of shape [{values.shape[0]}, 3], got "
                f"{list(own.shape)}"
            )
        batch = own.new_full((own.shape[0], 1), sample, dtype=torch.int32)
        coords.append(torch.cat([own, batch] if x._BATCH_COLUMN else [batch, own], 1))
        feats.append(values)
    return inputs[0]._unrelated(torch.cat(feats), torch.cat(coords))


def sparse_collate_fn(inputs: list[Any]) -> Any:
    """Key by key: stacks arrays and tensors, collates SparseTensors and lists the rest."""
    if not isinstance(inputs[0], dict):
        return inputs
    return {key: _collated([sample[key] for sample in inputs]) for key in inputs[0]}


def _collated(values: list[Any]) -> Any:
    if isinstance(values[0], np.ndarray | Tensor):
        return torch.stack([_as_tensor(value) for value in values])
    if isinstance(values[0], TensorBase):
        return sparse_collate(values)
    return sparse_collate_fn(values)


def _as_tensor(value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else torch.from_numpy(np.array(value, order="C"))
