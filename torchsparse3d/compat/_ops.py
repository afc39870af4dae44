"""The native ops, on rows that may hold duplicates."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._checks import INTEGERS, check_same_device, check_tensor
from ..geometry import CoordinateSet, KernelMap, Window
from ..geometry.coordinate_set import UNIT
from ..geometry.sites import distinct_sites
from ..nn.functional._amp import autocast_dtype
from ..nn.functional._links import Links
from ..nn.functional.conv import ConvSettings, conv_input, convolve
from ..nn.modules._fusion import convolve_block, finish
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
    norm: Any = None,
    relu: bool = False,
) -> Tensor:
    """A convolution between given rows, then the plain BatchNorm1d and the ReLU, if any."""
    feats = conv_input(feats, weight, bias, _settings(window, transposed))
    kernel_map = KernelMap(source.voxels.sites, target.voxels.sites, window, transposed)
    if source.spread is None and target.spread is None:
        return convolve_block(feats, weight, bias, kernel_map, 1, target.voxels, norm, None, relu)
    if target is source:
        feats = _convolve_in_place(feats, weight, bias, source, kernel_map)
    else:
        feats = target.per_row(convolve(source.per_voxel(feats), weight, bias, kernel_map, 1))
    return finish(feats, target.voxels, norm, None, relu)


@functools.cache
def _settings(window: Window, transposed: bool) -> ConvSettings:
    return ConvSettings.checked(window, 1, transposed, False, 0)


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
    return neighbors + feats @ (own if kernel_map.transposed else own.T)


def pointwise(feats: Any, matrix: Tensor, bias: Tensor | None) -> Tensor:
    """A layer of one tap at stride 1, which reads no coordinates. `matrix` is `[in, out]`."""
    check_tensor("the features", feats, ("N", matrix.shape[0]))
    check_same_device(x=feats, weight=matrix, bias=bias)
    if feats.dtype != matrix.dtype and autocast_dtype(feats) is None:
        raise TypeError(f"weight has dtype {matrix.dtype}, but x has {feats.dtype}")
    return feats @ matrix if bias is None else torch.addmm(bias, feats, matrix)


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
