"""Curve keys, and attention within runs of sorted rows (csrc/attention). For eager mode."""

from typing import NamedTuple

import torch
from torch import Tensor

from ._native import cuda, kernels
from .index import Index
from .linear_norm import aligned

HEAD_WIDTHS = (16, 32, 64)


class Groups(NamedTuple):
    """Runs of sorted rows. Group g's queries are `query_starts[g]` to `query_starts[g + 1]`, and
    its keys run from `key_starts[g]`, which may lie in the group before, to the same end.
    """

    order: Tensor  # int64 [N]: the row at each sorted position
    query_starts: Tensor  # int64 [G + 1]
    key_starts: Tensor  # int64 [G]
    longest: int  # no group has more keys


def voxel_curve_keys(
    coords: Tensor,
    count: Tensor | None,
    index: Index,
    finest: Index,
    depth: int | None,
    halvings: int,
    hilbert: bool,
    swap_xy: bool,
) -> Tensor:
    """int64 `[2, N]`: the low 63 bits of each voxel's sort key, and the others."""
    keys = coords.new_empty(2, coords.shape[0], dtype=torch.int64)
    curve = (-1 if depth is None else depth, halvings, hilbert, swap_xy)
    kernels(coords).voxel_curve_keys(coords, count, index.words, finest.words, *curve, keys)
    return keys


def can_attend(like: Tensor) -> bool:
    return bool(cuda.can_attend(like.new_empty(0)))


def attention(qkv: Tensor, groups: Groups, scale: float) -> tuple[Tensor, Tensor]:
    """`[N, 3, heads, D]` to `[N, heads, D]`, and the softmax's statistics for the gradient."""
    rows, _, heads, width = qkv.shape
    out = qkv.new_empty(rows, heads, width)
    log_sums = qkv.new_empty(heads, rows, dtype=torch.float32)
    cuda.attention(aligned(qkv), *groups, scale, out, log_sums)
    return out, log_sums


def attention_grad(
    qkv: Tensor, groups: Groups, scale: float, out: Tensor, log_sums: Tensor, out_grad: Tensor
) -> Tensor:
    grad, means = qkv.new_empty(qkv.shape), torch.empty_like(log_sums)
    cuda.attention_grad(aligned(qkv), *groups, scale, out, log_sums, aligned(out_grad), means, grad)
    return grad
