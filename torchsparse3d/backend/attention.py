"""Curves, patches, and attention within runs of sorted rows (csrc/attention). For eager mode."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ._native import cuda, kernels
from .index import Index
from .linear_norm import aligned

HEAD_WIDTHS = (16, 32, 64)
_MOST_BLOCKS = 1024
_ROWS_PER_BLOCK = 64


class Groups(NamedTuple):
    """Runs of sorted rows. Group g's queries are `query_starts[g]` to `query_starts[g + 1]`, and
    its keys run from `key_starts[g]`, which may lie in the group before, to the same end.
    """

    order: Tensor  # int64 [N]: the row at each sorted position
    query_starts: Tensor  # int64 [G + 1]
    key_starts: Tensor  # int64 [G]
    longest: int  # no group has more keys


def sort_along_curves(
    coords: Tensor,
    count: Tensor | None,
    index: Index,
    finest: Index,
    names: Sequence[str],
    depth: int | None,
    halvings: int,
) -> Tensor:
    """int64 `[curves, N]`: the rows by sample, and then along each of up to four curves."""
    kinds = [2 * name.startswith("hilbert") + name.endswith("-trans") for name in names]
    keys = coords.new_empty(len(kinds), 2, coords.shape[0], dtype=torch.int64)
    curves = (-1 if depth is None else depth, halvings, kinds)
    kernels(coords).voxel_curve_keys(coords, count, index.words, finest.words, *curves, keys)
    if not keys.is_cuda:
        low, high = keys.unbind(1)
        order = low.argsort()
        return order.gather(1, high.gather(1, order).argsort(stable=True)) if high.any() else order
    order = keys.new_empty(len(kinds), coords.shape[0])
    cuda.sort_keys(keys, count, order)
    return order


def patch_starts(
    coords: Tensor, count: Tensor | None, order: Tensor, samples: int, patch: int
) -> tuple[Tensor, Tensor]:
    """The `query_starts` and `key_starts` of patches along an `order` by sample. Some are empty."""
    groups = len(order) // patch + samples
    starts = order.new_empty(groups + 1), order.new_empty(groups)
    kernels(coords).patch_starts(coords, count, order, samples, patch, *starts)
    return starts


@functools.cache
def can_attend(device: int) -> bool:
    return bool(cuda.can_attend(torch.empty(0, device=torch.device("cuda", device))))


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


def has_block_kernels(channels: int, hidden: int) -> bool:
    return channels in (32, 64, 128, 256) and hidden % channels == 0 and hidden <= 4 * channels


def transformer_block(
    x: Tensor,
    context: Tensor,
    table: Tensor,
    count: Tensor | None,
    gates: Tensor | None,
    groups: Groups,
    heads: int,
    scale: float,
    epsilons: Sequence[float],
    parameters: list[Tensor | None],
    kept: list[Tensor],
    out: Tensor,
    narrow_out: Tensor | None,
) -> None:
    """Writes the last three; see transformer_block.cu."""
    rows, channels = x.shape
    row_bytes = 6 * channels if kept else 8 * channels + 4 * heads
    results = (kept, table.new_empty(rows * row_bytes + 1024), out, narrow_out)
    layout = (table, count, gates, *groups, heads, scale, *epsilons)
    try:
        cuda.transformer_block(x, context, *layout, parameters, *results)
    except ValueError:  # it refuses most views, but to ask about each first would slow the host
        parameters = [None if each is None else aligned(each) for each in parameters]
        cuda.transformer_block(aligned(x), aligned(context), *layout, parameters, *results)


def bias_grad(grad: Tensor, count: Tensor | None, gelu_input: Tensor | None = None) -> Tensor:
    """float32 `[C]`: the sum of the rows of `grad`, which has 16 bits and a multiple of 8 channels.

    With `gelu_input`, `grad` is that of a GELU's result. Both are first overwritten: the input with
    the result, and `grad` with the input's gradient.
    """
    blocks = min(len(grad) // _ROWS_PER_BLOCK + 1, _MOST_BLOCKS)
    sums = grad.new_empty(blocks, grad.shape[1], dtype=torch.float32)
    cuda.bias_grad(grad, count, gelu_input, sums)
    return sums.sum(0)
