"""Voxel queries, and the fused core of RoI grid pooling (csrc/portable/grid_pool.cpp)."""

import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ._native import kernels
from ._precision import accumulator_dtype, kernel_ready
from ._registry import operator
from .batch_norm import Statistics
from .boxes import as_dtype, new_fault
from .index import Index

_QUERIES_PER_THREAD = 40
_QUERIES_PER_WARP = 32


class Ball(NamedTuple):
    """How to search one level."""

    voxel_index: Index
    window: tuple[int, ...]
    k: int
    low: tuple[float, ...]
    size: tuple[float, ...]
    radius: float

    def arguments(self) -> tuple[Tensor, int, tuple[int, ...]]:
        bits = struct.unpack("7q", struct.pack("7d", *self.low, *self.size, self.radius))
        return *self.voxel_index, (*self.window, self.k, *bits)


def voxel_query(
    points: Tensor, batch: Tensor | None, samples: int, ball: Ball
) -> tuple[Tensor, Tensor]:
    """int64 `[Q, k]` for CPU or CUDA points, and a word that is set if `batch` is out of range."""
    out, fault = points.new_empty((points.shape[0], ball.k), dtype=torch.int64), new_fault(points)
    kernels(points).voxel_query(points, batch, samples, *ball.arguments(), fault, out)
    return out, fault


def grid_query(
    frames: Tensor,
    batch: Tensor | None,
    grid: tuple[int, ...],
    balls: Sequence[Ball],
    row_counts: Sequence[int],
    with_moments: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The neighbours of the boxes' grid points in each level, on the CPU or CUDA.

    Returns their rows in the levels laid end to end, their offsets, and `[levels, 4, 3]`: the sums
    of the offsets' outer products, then of the offsets.
    """
    shape = (len(balls), balls[0].k, frames.shape[0] * math.prod(grid))
    rows, offsets = frames.new_empty(shape, dtype=torch.int32), frames.new_empty(*shape, 3)
    parts = -(-shape[2] // _QUERIES_PER_WARP) if frames.is_cuda else shape[2]
    moments = frames.new_empty(shape[0], 4, 3, parts) if with_moments else None
    for level, ball in enumerate(balls):
        first_row = sum(row_counts[:level])
        kernels(frames).grid_query(
            frames, batch, grid, *ball.arguments(), level, first_row, rows, offsets, moments
        )
    return rows, offsets, None if moments is None else moments.sum(3)


def _empty_pooled(
    feats: Tensor, affine: Tensor, rows: Tensor, offsets: Tensor
) -> tuple[Tensor, Tensor]:
    shape = (rows.shape[2], rows.shape[0] * feats.shape[1])
    return feats.new_empty(shape), feats.new_empty(shape, dtype=torch.uint8)


@operator(fake=_empty_pooled)
def grid_pool(
    feats: Tensor, affine: Tensor, rows: Tensor, offsets: Tensor
) -> tuple[Tensor, Tensor]:
    """`[Q, levels * C]`, and the slot of each maximum."""
    ready = kernel_ready(feats)
    out, winners = _empty_pooled(ready, affine, rows, offsets)
    kernels(feats).grid_pool(ready, affine.contiguous(), rows, offsets, out, winners)
    return as_dtype(out, feats.dtype), winners


def _empty_grads(
    grad: Tensor, winners: Tensor, rows: Tensor, offsets: Tensor, row_count: int
) -> tuple[Tensor, Tensor]:
    channels = grad.shape[1] // rows.shape[0]
    return grad.new_empty(row_count, channels), offsets.new_empty(rows.shape[0], channels, 4)


@operator(fake=_empty_grads)
def grid_pool_backward(
    grad: Tensor, winners: Tensor, rows: Tensor, offsets: Tensor, row_count: int
) -> tuple[Tensor, Tensor]:
    """The gradients of `feats` and `affine`."""
    levels, _, queries = rows.shape
    channels, wide = grad.shape[1] // levels, accumulator_dtype(grad.dtype)
    ready = kernel_ready(grad)
    partial_sums = offsets.new_empty(-(-queries // _QUERIES_PER_THREAD), levels, channels, 4)
    atomic = grad.is_cuda and not torch.are_deterministic_algorithms_enabled()
    # Without atomics, gradients that reach no voxel go to a spare row.
    routes = None if atomic else grad.new_full(grad.shape, row_count, dtype=torch.int64)
    sums = offsets.new_zeros(row_count + (not atomic), channels)
    kernels(grad).grid_pool_backward(ready, winners, rows, offsets, partial_sums, sums, routes)
    if routes is not None:
        sums.scatter_add_(0, routes.view(-1, channels), ready.view(-1, channels).to(wide))
        sums = sums[:row_count]
    return as_dtype(sums, grad.dtype), partial_sums.sum(0)


def offset_affine(
    layer: Sequence[Tensor],
    statistics: Statistics,
    moments: Tensor | None,
    count: int,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """`affine` for `grid_pool` from a weight, gamma and beta, and what its gradient needs.

    Running statistics are updated in place.
    """
    weight = layer[0]
    levels, channels, _ = weight.shape
    saved = weight.new_empty((levels * channels, 8), dtype=torch.float64)
    affine = weight.new_empty((levels, channels, 4), dtype=dtype)
    kernels(weight).offset_affine(*layer, *statistics[:5], moments, count, saved, affine)
    return affine, saved


def offset_affine_backward(
    grad: Tensor, weight: Tensor, gamma: Tensor, saved: Tensor
) -> list[Tensor]:
    """The gradients of the weight, gamma and beta."""
    grads = [torch.empty_like(like) for like in (weight, gamma, gamma)]
    kernels(weight).offset_affine_backward(grad, weight, gamma, saved, *grads)
    return grads
