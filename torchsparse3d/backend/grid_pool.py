"""Voxel queries, and the fused core of RoI grid pooling (csrc/boxes/grid_pool.cpp).

Neighbour `lists` are `[levels, k, Q, 4]`, laid out as in csrc/boxes/grid_neighbour.h.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._native import cuda, kernels
from ._precision import kernel_ready
from ._registry import operator
from .boxes import as_dtype, bits_of
from .index import Index
from .linear_norm import Layer

MOST_LEVELS = 8
_QUERIES_PER_THREAD = 40
_QUERIES_PER_WARP = 32


class Balls(NamedTuple):
    """How to search each of several levels."""

    indices: Sequence[Index]
    sizes: Sequence[float]  # three for each level
    radii: Sequence[float]
    window: tuple[int, ...]
    k: int
    low: tuple[float, ...]

    def arguments(self) -> tuple[Any, ...]:
        words, permuted_rows = zip(*self.indices)
        settings = (*self.window, self.k, *bits_of(self.low))
        return list(words), permuted_rows, bits_of(self.sizes), bits_of(self.radii), settings


def voxel_query(points: Tensor, batch: Tensor | None, samples: int, balls: Balls) -> Tensor | None:
    """int64 `[Q, k]` for CPU or CUDA points and one level, or None if `batch` is out of range."""
    out = points.new_empty((points.shape[0], balls.k), dtype=torch.int64)
    strays = kernels(points).voxel_query(points, batch, samples, *balls.arguments(), out)
    return None if strays else out


def grid_query(
    boxes: Tensor,
    batch: Tensor | None,
    samples: int,
    grid: tuple[int, ...],
    balls: Balls,
    row_counts: Sequence[int],
    with_moments: bool,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor | None] | None:
    """The neighbours of the boxes' grid points in each level, on the CPU or CUDA.

    Returns None if the boxes are at fault. Else their lists, with rows in the levels laid end to
    end, and `[levels, 4, 3, parts]`: partial sums of the offsets' outer products, then of them.
    """
    levels, queries = len(row_counts), boxes.shape[0] * math.prod(grid)
    lists = boxes.new_empty((levels, balls.k, queries, 4), dtype=dtype)
    parts = -(-queries // _QUERIES_PER_WARP) if boxes.is_cuda else queries
    moments = lists.new_empty(levels, 4, 3, parts) if with_moments else None
    search = (boxes.contiguous(), batch, samples, grid, *balls.arguments())
    first_rows, frames = [0, *itertools.accumulate(row_counts)], boxes.new_empty(boxes.shape[0], 8)
    faults = kernels(boxes).grid_query(*search, first_rows, frames, lists, moments)
    return None if faults else (lists, moments)


def _empty_pooled(feats: Tensor, affine: Tensor, lists: Tensor) -> tuple[Tensor, Tensor]:
    levels, _, queries, _ = lists.shape
    out = feats.new_empty(queries, levels * feats.shape[1])
    return out, torch.empty_like(out, dtype=torch.uint8)


@operator(fake=_empty_pooled)
def grid_pool(feats: Tensor, affine: Tensor, lists: Tensor) -> tuple[Tensor, Tensor]:
    """`[Q, levels * C]`, and the slot of each maximum."""
    ready = kernel_ready(feats)
    out, winners = _empty_pooled(ready, affine, lists)
    kernels(feats).grid_pool(ready, affine.contiguous(), lists, out, winners)
    return as_dtype(out, feats.dtype), winners


def _empty_partial_sums(grad: Tensor, lists: Tensor) -> Tensor:
    levels, _, queries, _ = lists.shape
    parts = (queries + _QUERIES_PER_THREAD - 1) // _QUERIES_PER_THREAD
    return lists.new_empty(parts, levels, grad.shape[1] // levels, 4)


def _empty_grads(
    grad: Tensor, winners: Tensor, lists: Tensor, row_count: int
) -> tuple[Tensor, Tensor]:
    partial_sums = _empty_partial_sums(grad, lists)
    return grad.new_empty(row_count, partial_sums.shape[2]), partial_sums


@operator(fake=_empty_grads)
def grid_pool_backward(
    grad: Tensor, winners: Tensor, lists: Tensor, row_count: int
) -> tuple[Tensor, Tensor]:
    """The gradient of `feats`, and parts that add up to that of `affine`."""
    ready, partial_sums = kernel_ready(grad), _empty_partial_sums(grad, lists)
    channels = partial_sums.shape[2]
    atomic = grad.is_cuda and not torch.are_deterministic_algorithms_enabled()
    # Without atomics, gradients that reach no voxel go to a spare row.
    routes = None if atomic else grad.new_full(grad.shape, row_count, dtype=torch.int64)
    sums = lists.new_empty(row_count + (not atomic), channels)
    kernels(grad).grid_pool_backward(ready, winners, lists, partial_sums, sums, routes)
    if routes is not None:
        sums.scatter_add_(0, routes.view(-1, channels), ready.view(-1, channels).to(sums.dtype))
        sums = sums[:row_count]
    return as_dtype(sums, grad.dtype), partial_sums


def offset_affine(layer: Layer, moments: Tensor | None, count: int) -> tuple[Tensor, Tensor]:
    """float32 `affine` for `grid_pool` from the offsets' layer, and what its gradient needs.

    For CUDA only. Running statistics are updated in place.
    """
    weight = layer.weight
    levels, channels, _ = weight.shape
    saved = weight.new_empty((levels * channels, 8), dtype=torch.float64)
    affine = weight.new_empty((levels, channels, 4), dtype=torch.float32)
    cuda.offset_affine(*layer[:3], *layer.statistics[:5], moments, count, saved, affine)
    return affine, saved


def offset_affine_backward(
    partial_sums: Tensor, weight: Tensor, gamma: Tensor, saved: Tensor
) -> list[Tensor]:
    """The gradients of the weight, gamma and beta."""
    grads = [torch.empty_like(like) for like in (weight, gamma, gamma)]
    cuda.offset_affine_backward(partial_sums, weight, gamma, saved, *grads)
    return grads
