"""Runs convolution, batch norm, residual and ReLU as one block, where nobody could tell."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._eager import is_eager
from ...backend.conv import conv_on_cuda
from ...geometry import CoordinateSet, KernelMap
from ...tensor import SparseTensor, feats_in_order_of, on_voxels, voxels_of
from ..functional._amp import autocast_dtype, wants_grad
from ..functional._chain import Link, run_chain
from ..functional.conv import NO_EPILOGUE, check_conv, conv_input, convolve, convolve_and_finish
from ._hooks import has_global_hooks, is_plain, is_watched
from .conv import Conv3d
from .norm import BatchNorm, checked_tensors, normalize, statistics_of
from .rowwise import ReLU

_RELUS = (ReLU, nn.ReLU)


class Block(NamedTuple):
    conv: Conv3d | None
    norm: Any  # a plain BatchNorm1d, or None
    relu: bool
    end: int  # the position after its last layer


def plain_norm(layer: nn.Module) -> nn.Module | None:
    """The BatchNorm1d that `layer` is or holds, if a kernel may stand in for it."""
    if is_plain(layer, BatchNorm):
        layer = layer._modules["norm"]  # type: ignore[assignment]
    return layer if is_plain(layer, nn.BatchNorm1d) else None


def is_plain_relu(layer: nn.Module) -> bool:
    return is_plain(layer, *_RELUS)


def find_block(layers: Sequence[Any], start: int) -> Block | None:
    """The longest run of convolution, batch norm and ReLU from `start`; each may be absent."""
    end = start
    conv = layers[end] if is_plain(layers[end], Conv3d) else None
    end += conv is not None
    norm = plain_norm(layers[end]) if end < len(layers) else None
    end += norm is not None
    if end == start:
        return None
    relu = end < len(layers) and is_plain_relu(layers[end])
    return Block(conv, norm, relu, end + relu)


def run_blocks(
    blocks: Sequence[Block], x: SparseTensor, shortcut: SparseTensor | None = None
) -> SparseTensor:
    """Consecutive blocks, each with a convolution and a norm. `shortcut` joins the last."""
    feats = x._feats
    if is_eager():
        if torch.is_grad_enabled():
            if feats.is_cuda or _is_wide_on_cpu(feats):
                return _run_as_chain(blocks, x, shortcut)
        elif feats.is_cuda:
            return _infer_on_cuda(blocks, x, shortcut)
    for block in blocks[:-1]:
        x = run_block(block, x)
    return run_block(blocks[-1], x, shortcut)


def _is_wide_on_cpu(feats: Tensor) -> bool:
    return feats.is_cpu and feats.element_size() > 2 and autocast_dtype(feats) is None


def _infer_on_cuda(
    blocks: Sequence[Any], x: SparseTensor, shortcut: SparseTensor | None
) -> SparseTensor:
    """`run_block` for each, with the fewest Python calls: the host sets the pace here."""
    voxels, feats, last = voxels_of(x), x._feats, blocks[-1]
    channels = feats.shape[1]
    routed = None
    for block in blocks:
        conv, norm, relu, _ = block
        weight, bias, settings = conv._operands()
        channels, dtype = check_conv(feats, channels, weight, bias, settings)
        affine = checked_tensors(norm, channels, feats)
        feats = feats if feats.dtype is dtype else feats.to(dtype)
        if not (settings.keeps_voxels and settings == routed):  # else the last layer's map serves
            voxels, kernel_map = settings.route(voxels, None)
            entries, mirrored, _ = kernel_map.table()
            layout, routed = (entries, settings.groups, settings.transposed, mirrored), settings
        residual = _residual(shortcut, voxels) if block is last else None
        if norm.training or affine[2] is None or (residual is not None and residual.dtype != dtype):
            feats = convolve(feats, weight, bias, kernel_map, settings.groups)
            feats = finish(feats, voxels, norm, residual, relu)
            continue
        epilogue = (*affine, norm.eps, residual, relu)
        feats = conv_on_cuda(feats, weight, bias, (voxels.rows, channels), layout, epilogue)
    return on_voxels(feats, voxels)


def _run_as_chain(
    blocks: Sequence[Any], x: SparseTensor, shortcut: SparseTensor | None
) -> SparseTensor:
    voxels, feats = voxels_of(x), x._feats
    channels = feats.shape[1]
    links = []
    parameters: list[Tensor | None] = []
    for conv, norm, relu, _ in blocks:
        weight, bias, settings = conv._operands()
        channels, dtype = check_conv(feats, channels, weight, bias, settings)
        gamma, beta, mean, variance = checked_tensors(norm, channels, feats)
        voxels, kernel_map = settings.route(voxels, None)
        links.append(Link(kernel_map, settings.groups, statistics_of(norm, mean, variance), relu))
        parameters += (weight, bias, gamma, beta)
    residual = _residual(shortcut, voxels)
    feats = feats if feats.dtype == dtype else feats.to(dtype)
    if residual is None or residual.dtype == dtype:
        return on_voxels(run_chain(feats, links, parameters, residual), voxels)
    links[-1] = links[-1]._replace(relu=False)
    return on_voxels(
        finish(run_chain(feats, links, parameters, None), voxels, None, residual, relu), voxels
    )


def whole_blocks(layers: Sequence[Any], start: int) -> list[Block]:
    """The consecutive blocks from `start` that have both a convolution and a norm."""
    blocks: list[Block] = []
    count = 0 if has_global_hooks() else len(layers)
    while start + 1 < count and type(conv := layers[start]) is Conv3d and not is_watched(conv):
        norm = layers[start + 1]
        if type(norm) is BatchNorm and not is_watched(norm):
            norm = norm._modules["norm"]
        if type(norm) is not nn.BatchNorm1d or is_watched(norm):
            break
        start += 2
        relu = start < count and type(layers[start]) in _RELUS and not is_watched(layers[start])
        start += relu
        blocks.append(Block(conv, norm, relu, start))
    return blocks


def run_block(block: Block, x: SparseTensor, shortcut: SparseTensor | None = None) -> SparseTensor:
    """`shortcut`, on the output's voxels, is added before the ReLU."""
    conv, norm, relu, _ = block
    voxels = voxels_of(x)
    if conv is None:
        residual = _residual(shortcut, voxels)
        return on_voxels(finish(x._feats, voxels, norm, residual, relu), voxels)
    weight, bias, settings = conv._operands()
    feats = conv_input(x._feats, weight, bias, settings)
    out, kernel_map = settings.route(voxels, None)
    layer = (feats, weight, bias, kernel_map, settings.groups)
    return on_voxels(convolve_block(*layer, out, norm, _residual(shortcut, out), relu), out)


def convolve_block(
    feats: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    kernel_map: KernelMap,
    groups: int,
    out: CoordinateSet,
    norm: Any,
    residual: Tensor | None,
    relu: bool,
) -> Tensor:
    """One kernel if the statistics are fixed and no gradient is wanted, and two otherwise."""
    if (norm is None or not norm.training) and (residual is None or residual.dtype == feats.dtype):
        affine = NO_EPILOGUE[:5]
        if norm is not None:
            channels = weight.shape[1] * groups if kernel_map.transposed else weight.shape[0]
            affine = (*checked_tensors(norm, channels, feats), norm.eps)
        fixed = norm is None or affine[2] is not None
        if fixed and not wants_grad(feats, weight, bias, residual, affine[0], affine[1]):
            epilogue = (*affine, residual, relu)
            return convolve_and_finish(feats, weight, bias, kernel_map, groups, epilogue)
    return finish(convolve(feats, weight, bias, kernel_map, groups), out, norm, residual, relu)


def finish(
    feats: Tensor, voxels: CoordinateSet, norm: Any, residual: Tensor | None, relu: bool
) -> Tensor:
    if norm is not None:
        if residual is None or residual.dtype == feats.dtype:
            return normalize(norm, feats, voxels.sites.count, residual, relu)
        feats = normalize(norm, feats, voxels.sites.count, None, False)
    feats = feats if residual is None else feats + residual
    return feats.relu() if relu else feats


def _residual(shortcut: SparseTensor | None, voxels: CoordinateSet) -> Tensor | None:
    if shortcut is None:
        return None
    residual = feats_in_order_of(voxels, shortcut)
    if residual is None:
        raise ValueError("the block's two branches end on different voxels")
    return residual
