"""`MinkowskiEngine.utils`: quantizing, batching and initialising."""

import math
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from ..._checks import FLOATS, INTEGERS, check_choice, check_tensor
from ..._warn import warn
from ._level import first_occurrences, to_int32

__all__ = [
    "SparseCollation",
    "batch_sparse_collate",
    "batched_coordinates",
    "kaiming_normal_",
    "sparse_collate",
    "sparse_quantize",
    "unique_coordinate_map",
]

Array = np.ndarray | Tensor
Device = torch.device | str | None


def _as_tensor(values: Array) -> Tensor:
    return values if isinstance(values, Tensor) else torch.from_numpy(np.array(values, order="C"))


def sparse_quantize(
    coordinates: Array,
    features: Array | None = None,
    labels: Array | None = None,
    ignore_label: int = -100,
    return_index: bool = False,
    return_inverse: bool = False,
    return_maps_only: bool = False,
    quantization_size: float | Sequence[float] | Array | None = None,
    device: Device = "cpu",
) -> Any:
    """The voxels in the order of their first points, and whichever of the rest is asked for.

    A voxel has its first point's features, and `ignore_label` if its labels differ. As in the
    peer, coordinates and maps are tensors, unless NumPy coordinates come with labels.
    """
    if quantization_size is not None:
        size: Any = quantization_size
        if not np.isscalar(size):
            is_tensor = isinstance(coordinates, Tensor)
            size = (
                torch.as_tensor(size).float().to(coordinates.device)
                if is_tensor
                else np.array(size)
            )
        coordinates = coordinates / size
    cells = _as_tensor(coordinates)
    check_tensor("coordinates", cells, ("N", "D"), INTEGERS + FLOATS)
    for name, values in {"features": features, "labels": labels}.items():
        if values is not None and len(values) != len(cells):
            raise ValueError(f"{name} has {len(values)} rows, but coordinates has {len(cells)}")
    cells = to_int32(cells.to(device))
    firsts, inverse = first_occurrences(cells)
    if return_maps_only and labels is None:
        return (firsts, inverse) if return_inverse else firsts
    results: list[Array] = [cells[firsts]]
    if features is not None:
        results.append(features[firsts.cpu().numpy()])
    if labels is not None:
        own = _as_tensor(labels).to(cells.device, torch.int32)
        merged = own[firsts]
        merged[inverse[own != merged[inverse]]] = ignore_label
        results.append(merged)
    results += [firsts] * return_index + [inverse] * return_inverse
    if labels is not None and isinstance(coordinates, np.ndarray):
        results = [r.cpu().numpy() if isinstance(r, Tensor) else r for r in results]
    return results[0] if len(results) == 1 else tuple(results)


def unique_coordinate_map(coordinates: Tensor, tensor_stride: object = 1) -> tuple[Tensor, Tensor]:
    return first_occurrences(coordinates)


def batched_coordinates(
    coords: Sequence[Array], dtype: torch.dtype = torch.int32, device: Device = None
) -> Tensor:
    """`[N, 1 + D]`, with each sample's place in the list first. Integers are rounded down."""
    parts = []
    for sample, given in enumerate(coords):
        own = _as_tensor(given)
        check_tensor(f"coords[{sample}]", own, ("N", coords[0].shape[-1]), INTEGERS + FLOATS)
        own = (own if dtype.is_floating_point else to_int32(own)).to(device or "cpu", dtype)
        parts.append(torch.nn.functional.pad(own, (1, 0), value=sample))
    return torch.cat(parts)


def sparse_collate(
    coords: Sequence[Array],
    feats: Sequence[Array],
    labels: Sequence[Any] | None = None,
    dtype: torch.dtype = torch.int32,
    device: Device = None,
) -> tuple[Any, ...]:
    """The batched coordinates, the joined features, and the labels if any: joined if arrays."""
    if (sizes := [len(own) for own in feats]) != [len(own) for own in coords]:
        raise ValueError(f"feats have {sizes} rows, but coords have {[len(c) for c in coords]}")
    device = device or _as_tensor(coords[0][:0]).device
    batch = batched_coordinates(coords, dtype, device), torch.cat([_as_tensor(f) for f in feats])
    if labels is None:
        return batch
    if isinstance(labels[0], Array):
        return *batch, torch.cat([_as_tensor(own) for own in labels])
    return *batch, list(labels)


def batch_sparse_collate(
    data: Sequence[Sequence[Any]], dtype: torch.dtype = torch.int32, device: Device = None
) -> tuple[Any, ...]:
    """For a loader's items of (coords, feats) or (coords, feats, labels)."""
    coords, feats, *labels = zip(*data)
    return sparse_collate(coords, feats, labels[0] if labels else None, dtype, device)


class SparseCollation:
    """`batch_sparse_collate`, without the last samples if they pass `limit_numpoints`."""

    def __init__(
        self, limit_numpoints: int = -1, dtype: torch.dtype = torch.int32, device: Device = None
    ) -> None:
        self.limit_numpoints, self.dtype, self.device = limit_numpoints, dtype, device

    def __call__(self, list_data: Sequence[Sequence[Any]]) -> tuple[Any, ...]:
        totals = np.cumsum([len(item[0]) for item in list_data])
        if 0 < self.limit_numpoints < totals[-1]:
            list_data = list_data[: max(int((totals <= self.limit_numpoints).sum()), 1)]
            warn(f"limit_numpoints keeps {len(list_data)} of this batch's {len(totals)} samples")
        return batch_sparse_collate(list_data, self.dtype, self.device)


def kaiming_normal_(
    tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: Any = "leaky_relu"
) -> Tensor:
    """For a `[taps, in, out]` kernel. As in the peer, a matrix is read as `[out, in]`."""
    check_choice("mode", mode := mode.lower(), ("fan_in", "fan_out"))
    taps, fan_in, fan_out = tensor.shape if tensor.dim() == 3 else (1, *tensor.shape[::-1])
    fan = taps * (fan_in if mode == "fan_in" else fan_out)
    gain = torch.nn.init.calculate_gain(nonlinearity, a)
    return torch.nn.init.normal_(tensor, std=gain / math.sqrt(fan))


def __getattr__(name: str) -> NoReturn:
    raise AttributeError(
        f"torchsparse3d's stand-in for MinkowskiEngine.utils has no {name!r}. It has "
        + ", ".join(__all__)
    )
