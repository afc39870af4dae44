"""The native ops, on rows that may hold duplicates."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._checks import INTEGERS, check_same_device, check_tensor
from .._pending import Pending, channels_of, current_recorder
from ..geometry import CoordinateSet, KernelMap, Window
from ..geometry.budget import count_of, on_used_rows
from ..geometry.coordinate_set import UNIT
from ..geometry.sites import distinct_sites
from ..nn.functional._amp import autocast_dtype
from ..nn.functional._links import Links
from ..nn.functional.conv import (
    MATRIX,
    TORCH,
    checked_channels,
    conv_input,
    convolve,
    kernel_weight,
)
from ..tensor import SparseTensor, on_voxels
from ._rows import Frame, Rows


def convolve_rows(
    feats: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    source: Rows,
    target: Rows,
    window: Window,
    transposed: bool,
    layout: int = TORCH,
) -> Tensor:
    """A convolution between given rows."""
    kernel_map = KernelMap(source.voxels.sites, target.voxels.sites, window, transposed)
    is_distinct = source.spread is None and target.spread is None
    if is_distinct and (recorder := current_recorder()):
        out = recorder.convolve(feats, weight, bias, kernel_map, layout, 1)
        if out is not None:
            return out
    outputs = _out_channels(feats, weight.shape, layout, window, transposed)
    feats = conv_input(feats, weight, bias, outputs)
    weight = kernel_weight(weight, layout, outputs, kernel_map)
    if is_distinct:
        return convolve(feats, weight, bias, kernel_map, 1)
    if target is source:
        return _convolve_in_place(feats, weight, bias, source, kernel_map)
    return target.per_row(convolve(source.per_voxel(feats), weight, bias, kernel_map, 1))


def _out_channels(
    feats: Tensor, shape: Sequence[int], layout: int, window: Window, transposed: bool
) -> int:
    if layout != TORCH:
        if 0 not in shape and shape == (shape[0], *window.kernel, feats.shape[1]):
            return shape[0]
        outputs, *kernel, inputs = shape
        kernel += [1] * (3 - len(kernel))
        shape = (inputs, outputs, *kernel) if transposed else (outputs, inputs, *kernel)
    return checked_channels(feats, shape, window, 1, transposed)


def _convolve_in_place(
    feats: Tensor, weight: Tensor, bias: Tensor | None, rows: Rows, kernel_map: KernelMap
) -> Tensor:
    """Neighbours read a voxel's lowest row, but the centre tap reads each row itself."""
    window = kernel_map.window
    if weight.dim() == 3:
        weight = weight.transpose(1, 2).unflatten(2, window.kernel)
    centre: Any = (..., *(p // d for p, d in zip(window.padding, window.dilation)))
    around = weight.clone(memory_format=torch.contiguous_format)
    around[centre] = 0
    own = weight[centre].to(feats.dtype)
    neighbors = rows.per_row(convolve(rows.per_voxel(feats), around, bias, kernel_map, 1))
    return neighbors.addmm(feats, own if kernel_map.transposed else own.T)


def pointwise(
    feats: Any,
    weight: Tensor,
    bias: Tensor | None,
    rows: Rows | None = None,
    shape: Sequence[int] = (),
) -> Tensor:
    """A layer of one tap at stride 1, which reads no coordinates.

    `weight` is `[in, out]`, or is read in that `shape`. `rows` are those of the features, if they
    are known without indexing them.
    """
    inputs, outputs = shape or weight.shape[-2:]
    recorder = current_recorder()
    if recorder and (type(feats) is Pending or _has_rows(feats, rows)):
        sites = rows.voxels.sites if rows and type(feats) is not Pending else None
        fits = (channels_of(feats), weight.numel()) == (inputs, inputs * outputs)
        out = recorder.multiply(feats, weight, bias, sites, MATRIX) if fits else None
        if out is not None:
            return out
    matrix = weight.reshape(inputs, outputs)
    check_tensor("the features", feats, ("N", matrix.shape[0]))
    check_same_device(x=feats, weight=matrix, bias=bias)
    if feats.dtype != matrix.dtype and autocast_dtype(feats) is None:
        raise TypeError(f"weight has dtype {matrix.dtype}, but x has {feats.dtype}")

    def product(used: Tensor) -> Tensor:
        return used @ matrix if bias is None else torch.addmm(bias, used, matrix)

    return on_used_rows(product, feats, count_of(feats))


def _has_rows(feats: Any, rows: Rows | None) -> bool:
    """Whether real features have a row for each of its voxels."""
    if type(feats) is not Tensor or rows is None or rows.spread is not None:
        return False
    return feats.shape[:-1] == (rows.count,)


def as_native(feats: Tensor, rows: Rows) -> SparseTensor:
    return on_voxels(rows.per_voxel(feats), rows.voxels)


def by_sample(feats: Tensor, batch: Tensor, batch_size: int | None) -> SparseTensor:
    """For ops that only ask which sample a row is in: every row gets a voxel of its own."""
    check_tensor("the batch column", batch, ("N",), INTEGERS)
    coords = batch.new_zeros(batch.shape[0], 4, dtype=torch.int32)
    coords[:, 0] = batch
    coords[:, 3] = torch.arange(batch.shape[0], device=batch.device)
    return SparseTensor(feats, coords, batch_size=batch_size)


def summed(parts: Sequence[tuple[Tensor, Rows]], frame: Frame) -> tuple[Tensor, Rows]:
    """The sorted union of the parts' voxels, with all the rows of each added up."""
    device = parts[0][1].voxels.device
    check_same_device(**{f"tensor {i}": feats for i, (feats, _) in enumerate(parts)})
    if len({feats.shape[1] for feats, _ in parts}) > 1:
        raise ValueError(f"cannot add tensors of {[f.shape[1] for f, _ in parts]} channels")
    sites = distinct_sites(torch.cat([rows.voxels.sites.coords for _, rows in parts]))
    samples = sites.samples() if frame.batch_size is None else frame.batch_size
    union = CoordinateSet(sites, device, UNIT, frame.native_shape(), samples)
    places = []
    for _, rows in parts:
        place = union.rows_of(rows.voxels.sites.coords)
        places.append(place if rows.spread is None else place[rows.spread.members[:, 0]])
    links = Links(torch.cat(places)[:, None], union.rows)
    return links.scatter(torch.cat([feats for feats, _ in parts])), Rows(union, frame)
