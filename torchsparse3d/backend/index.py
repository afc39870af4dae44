"""The voxel index (csrc/index/voxel_index.h) and the neighbour tables read from it.

These take CPU or CUDA tensors only: the geometry of any other device is kept on the CPU.
"""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._native import cuda, kernels
from ._registry import operator

_HEADER_WORDS = 16
_SPARE_NODES = 4096  # the CUDA builder's blocks talk through some of them


class Status(IntEnum):
    OK = 0
    NEEDS_MORE_NODES = 1
    NEEDS_MORE_ROWS = 2
    TOO_MANY_CELLS = 3
    PAST_INT32 = 4


class Header(NamedTuple):
    status: int
    distinct: int
    rows_needed: int
    low: tuple[int, ...]
    high: tuple[int, ...]


class Index(NamedTuple):
    words: Tensor
    permuted_rows: int  # the length of the rank-to-row list at the end; 0 for a set made sorted

    def read_header(self) -> Header:
        """On CUDA this waits for the stream."""
        return _header_of(kernels(self.words).read_index_header(self.words))

    def header_words(self) -> Tensor:
        return self.words[:_HEADER_WORDS]

    def device_extent(self) -> Tensor:
        """The header's `low` and `high`."""
        return self.words[4:12]

    def device_count(self) -> Tensor:
        return self.words[1:2]


def _header_of(fields: tuple[int, ...]) -> Header:
    return Header(fields[0], fields[1], fields[2], fields[3:7], fields[7:11])


def parse_header(words: list[int]) -> Header:
    """The header from a host copy of `Index.header_words`."""
    return Header(words[0], words[1], words[12], tuple(words[4:8]), tuple(words[8:12]))


def build_index(
    coords: Tensor,
    count: Tensor | None,
    window: tuple[int, ...],
    toward_fine: bool,
    clip: tuple[int, ...],
    nodes: int,
    new_coords: Tensor | None,
    wait: bool,
) -> tuple[Index, Any]:
    """Indexes `coords`, or with `new_coords` fills that with the sites that the window reaches.

    With `wait`, the index comes with its `Header`: the one read-back that a new set costs.
    """
    permuted_rows = coords.shape[0] if new_coords is None else 0
    nodes = min(nodes + _SPARE_NODES, 2**31 - 1)
    words = coords.new_empty(_HEADER_WORDS + 4 * nodes + permuted_rows)
    fields = kernels(coords).build_index(
        coords, count, window, toward_fine, clip, words, new_coords, wait
    )
    return Index(words, permuted_rows), _header_of(fields) if wait else None


def neighbors(
    queries: Tensor, count: Tensor | None, window: tuple[int, ...], toward_fine: bool, index: Index
) -> Tensor:
    """int32 [taps, queries]: the indexed row that each tap links a query to, or -1."""
    return neighbor_table(queries, count, window, toward_fine, *index)


def _looked_up(
    table: Tensor, queries: Tensor, count: Tensor | None, window: Sequence[int], *lookup: object
) -> Tensor:
    kernels(queries).neighbors(queries.contiguous(), count, tuple(window), *lookup, table)
    return table


def _empty_neighbors(queries: Tensor, count: Any, window: Sequence[int], *_: Any) -> Tensor:
    return queries.new_empty(window[0] * window[1] * window[2], queries.shape[0])


@operator(fake=_empty_neighbors)
def neighbor_table(
    queries: Tensor,
    count: Tensor | None,
    window: Sequence[int],
    toward_fine: bool,
    words: Tensor,
    permuted_rows: int,
) -> Tensor:
    table = _empty_neighbors(queries, count, window)
    return _looked_up(table, queries, count, window, toward_fine, words, permuted_rows)


def _empty_links(queries: Tensor, count: Any, width: int, *_: Any) -> Tensor:
    return queries.new_empty(queries.shape[0], width, dtype=torch.int64)


@operator(fake=_empty_links)
def linked_rows(
    queries: Tensor,
    count: Tensor | None,
    width: int,
    window: Sequence[int],
    toward_fine: bool,
    words: Tensor,
    permuted_rows: int,
) -> Tensor:
    """The same by query, in int64. `width` is the taps, or 1 if no query has more links."""
    table = _empty_links(queries, count, width)
    return _looked_up(table, queries, count, window, toward_fine, words, permuted_rows)


def conv_table(
    queries: Tensor, count: Tensor | None, window: tuple[int, ...], toward_fine: bool, index: Index
) -> Tensor:
    """The same links, in the form that the device's convolution kernels read."""
    if not queries.is_cuda:
        return neighbors(queries, count, window, toward_fine, index)
    size = cuda.conv_table_bytes(queries.shape[0], window[0] * window[1] * window[2])
    table = queries.new_empty(size, dtype=torch.uint8)
    cuda.conv_table(queries, count, window, toward_fine, *index, table)
    return table


def refill_conv_table(
    table: Tensor, queries: Tensor, window: tuple[int, ...], index: Index
) -> Tensor:
    """A transposed layer's `conv_table`, in the memory of an earlier one of no fewer rows."""
    rows, taps = queries.shape[0], window[0] * window[1] * window[2]
    if queries.is_cuda:
        table = table[: cuda.conv_table_bytes(rows, taps)]
        cuda.conv_table(queries, None, window, False, *index, table)
    else:
        table = table.view(-1)[: taps * rows].view(taps, rows)
        kernels(queries).neighbors(queries, None, window, False, *index, table)
    return table


def _empty_table(queries: Tensor, window: Sequence[int], *_: Any) -> Tensor:
    if queries.is_cuda:
        return queries.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.uint8)
    return _empty_neighbors(queries, None, window)


@operator(fake=_empty_table)
def traced_conv_table(
    queries: Tensor, window: Sequence[int], toward_fine: bool, words: Tensor, permuted_rows: int
) -> Tensor:
    return conv_table(queries, None, tuple(window), toward_fine, Index(words, permuted_rows))


def identity_table(coords: Tensor, count: Tensor | None) -> Tensor:
    """The convolution table that links each row to itself."""
    rows = coords.shape[0]
    if coords.is_cuda:
        table = coords.new_empty(cuda.conv_table_bytes(rows, 1), dtype=torch.uint8)
    else:
        table = coords.new_empty(1, rows)
    kernels(coords).identity_table(rows, count, table)
    return table
