"""Voxel query over a dense table of rows (csrc/boxes/table_query.cpp)."""

from collections.abc import Sequence

from torch import Tensor

from ._native import kernels
from ._registry import operator


def _empty_hits(
    table: Tensor,
    points: Tensor,
    queries: Tensor,
    cells: Tensor,
    window: Sequence[int],
    radius: float,
    k: int,
) -> Tensor:
    return table.new_empty(queries.shape[0], k)


@operator(fake=_empty_hits)
def table_query(
    table: Tensor,
    points: Tensor,
    queries: Tensor,
    cells: Tensor,
    window: Sequence[int],
    radius: float,
    k: int,
) -> Tensor:
    """int32 `[Q, k]`: the first rows of `points` within `radius`, repeating the first; or all -1.

    `table` is int32 `[B, S0, S1, S2]`, negative where a cell is empty. Each query looks up to
    `window` cells around its row of `cells`, int32 `[Q, 4]`.
    """
    out = _empty_hits(table, points, queries, cells, window, radius, k)
    inputs = (tensor.contiguous() for tensor in (table, points, queries, cells))
    kernels(table).table_query(*inputs, tuple(window), radius, out)
    return out
