"""Makes batches of sparse tensors."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from .._warn import warn
from ..nn.functional.voxelize import Voxelized
from ..tensor import SparseTensor, voxels_of


def sparse_collate(tensors: Sequence[SparseTensor]) -> SparseTensor:
    """One batch of tensors whose batch columns each start at 0. Rows keep their order.

    Args:
        tensors: each takes `batch_size` samples; an empty one takes at least one.

    Returns:
        Their rows one after another, with the samples numbered on.
    """
    if isinstance(tensors, SparseTensor) or len(tensors) == 0:
        raise ValueError("tensors must be a sequence of at least one SparseTensor")
    parts = []
    samples = 0
    for position, tensor in enumerate(tensors):
        coords = voxels_of(tensor, f"tensors[{position}]").checked_coords()
        for (name, own), first in zip(_traits(tensor).items(), _traits(tensors[0]).values()):
            if own != first:
                raise ValueError(
                    f"tensors[{position}] has {name} {own}, but tensors[0] has {first}"
                )
        coords[:, 0] += samples
        parts.append(coords)
        samples += max(tensor.batch_size, 1)
    return SparseTensor(
        torch.cat([tensor.feats for tensor in tensors]),
        torch.cat(parts).int(),
        tensors[0].stride,
        spatial_shape=tensors[0].spatial_shape,
        batch_size=samples,
    )


def sparse_collate_fn(samples: Sequence[Any]) -> Any:
    """A DataLoader's `collate_fn`, for samples with SparseTensors in their dicts and tuples.

    SparseTensors go through `sparse_collate`. Tensors and arrays are stacked if their shapes are
    equal, and otherwise come as a list of tensors: per-point labels differ in length. A list inside
    a sample, such as its objects' names, stays whole unless it holds a SparseTensor; then, like a
    tuple, it must have one length. Any other value that is None in a sample comes as a list.

    In a result of `F.voxelize`, or a dict or named tuple with its two fields, `point_to_voxel`
    becomes rows of the batch, and -1 stays. Keep the result whole: rows that are stored apart from
    it are like any other tensor, and stay rows of their own sample.

    Args:
        samples: a data set's items, all of one structure.

    Returns:
        A batch of that structure.
    """
    if len(samples) == 0:
        raise ValueError("samples must not be empty")
    return _collate_fields(samples) if isinstance(samples[0], list) else _collate(samples)


def _collate(samples: Sequence[Any]) -> Any:
    first = samples[0]
    if any(isinstance(sample, SparseTensor) for sample in samples):
        return sparse_collate(samples)
    if any(sample is None for sample in samples):
        return list(samples)
    if isinstance(first, Mapping):
        if any(sample.keys() != first.keys() for sample in samples):
            raise ValueError(f"every sample must have the keys {list(first)}")
        return _collate_named({key: [sample[key] for sample in samples] for key in first})
    # Lists vary in length, and must not change their layout in a batch where they happen not to.
    if isinstance(first, tuple) or (isinstance(first, list) and any(map(_holds_voxels, samples))):
        return _collate_fields(samples)
    if isinstance(first, torch.Tensor) or _is_numeric_array(first):
        # Arrays are copied, because a tensor cannot share a flipped or read-only one.
        tensors = [torch.as_tensor(s.copy() if isinstance(s, np.ndarray) else s) for s in samples]
        return torch.stack(tensors) if len({t.shape for t in tensors}) == 1 else tensors
    if isinstance(first, int | float | np.number):
        return default_collate(list(samples))
    return list(samples)


def _collate_fields(samples: Sequence[Any]) -> Any:
    first = samples[0]
    if len(lengths := {len(sample) for sample in samples}) > 1:
        raise ValueError(
            f"a {type(first).__name__} of fields must have one length in every sample, got "
            f"{sorted(lengths)}; only a list without SparseTensors may vary"
        )
    if hasattr(first, "_fields"):
        return type(first)(*_collate_named(dict(zip(first._fields, zip(*samples)))).values())
    return type(first)([_collate(column) for column in zip(*samples)])


def _collate_named(columns: dict[Any, Sequence[Any]]) -> dict[Any, Any]:
    batch = {name: _collate(column) for name, column in columns.items()}
    voxels, rows = Voxelized._fields
    if rows in batch and isinstance(batch.get(voxels), SparseTensor):
        starts = itertools.accumulate((len(x.feats) for x in columns[voxels]), initial=0)
        own = (torch.as_tensor(part).long() for part in batch[rows])
        batch[rows] = _collate([r.where(r < 0, r + start) for r, start in zip(own, starts)])
    elif rows in batch and any(isinstance(value, SparseTensor) for value in batch.values()):
        warn(f"{rows} stays rows of each sample; beside a field {voxels!r} it gives the batch's")
    return batch


def _holds_voxels(value: Any) -> bool:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, tuple | list):
        return any(map(_holds_voxels, value))
    return isinstance(value, SparseTensor)


def _is_numeric_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biufc"


def _traits(tensor: SparseTensor) -> dict[str, Any]:
    return {
        "stride": tensor.stride,
        "spatial_shape": tensor.spatial_shape,
        "channel count": tensor.feats.shape[1],
        "dtype": tensor.dtype,
        "device": tensor.device,
    }
