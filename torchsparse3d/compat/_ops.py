"""The native ops, on rows that may hold duplicates."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._checks import INTEGERS, check_same_device, check_tensor
from ..geometry import CoordinateSet, KernelMap, Window
from ..geometry.coordinate_set import UNIT
from ..geometry.sites import distinct_sites
from ..nn.functional._amp import autocast_dtype
from ..nn.functional._links import Links
from ..nn.functional.conv import conv_input, convolve
from ..nn.modules._fusion import Block, finish, run_block, run_blocks
from ..tensor import SparseTensor, on_voxels
from ._rows import Frame, Rows


class Step(NamedTuple):
    """A convolution between known rows. The native fusion takes it for a layer and its settings."""

    source: Rows
    target: Rows
    kernel_map: KernelMap
    window: Window
    transposed: bool
    weight: Tensor  # in a layout that the native kernels read
    bias: Tensor | None
    groups: int = 1

    def _operands(self) -> tuple[Tensor, Tensor | None, Any]:
        return self.weight, self.bias, self

    def route(self, voxels: CoordinateSet, target: None) -> tuple[CoordinateSet, KernelMap]:
        return self.target.voxels, self.kernel_map


def run_steps(feats: Tensor, blocks: Sequence[Any]) -> Tensor:
    """`Block`s of steps, fused as in the native `Sequential`. Only a single one may lack a norm."""
    first = blocks[0]
    if all(step.source.spread is step.target.spread is None for step, _, _, _ in blocks):
        x = on_voxels(feats, first.conv.source.voxels)
        return (run_block(first, x) if first.norm is None else run_blocks(blocks, x))._feats
    for step, norm, relu, _ in blocks:
        feats = _convolve_duplicates(conv_input(feats, *step._operands()), step)
        feats = finish(feats, step.target.voxels, norm, None, relu)
    return feats


def as_block(step: Any, norm: Any = None, relu: bool = False) -> Block:
    return Block(step, norm, relu, 0)


def _convolve_duplicates(feats: Tensor, step: Step) -> Tensor:
    """Neighbours read a voxel's lowest row. A row that stays in place reads itself, though."""
    source, target, kernel_map, window, transposed, weight, bias, _ = step
    if target is not source or source.spread is None:
        return target.per_row(convolve(source.per_voxel(feats), weight, bias, kernel_map, 1))
    if weight.dim() == 3:
        weight = weight.transpose(1, 2).unflatten(2, window.kernel)
    centre: Any = (..., *(p // d for p, d in zip(window.padding, window.dilation)))
    around = weight.clone(memory_format=torch.contiguous_format)
    around[centre] = 0
    own = weight[centre].to(feats.dtype)
    neighbors = target.per_row(convolve(source.per_voxel(feats), around, bias, kernel_map, 1))
    return neighbors + feats @ (own if transposed else own.T)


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
