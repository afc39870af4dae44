"""A sparse matrix between two lists of rows: the engine of voxelization, sampling and pooling.

Both products add in a fixed order with no atomics, and each is the other's gradient.
"""

from typing import Any

import torch
from torch import Tensor

from ..._eager import is_compiling
from ...backend import accumulator_dtype
from ...backend.segment import segment_argmax, segment_max, segment_sum
from ._amp import amp_function, wants_grad

# One thread walks each list, so lists that are long on average are first cut into pieces.
_LONG_LIST = 64
_PIECE = 256


class Links:
    """Row r is linked to the columns `members[r]`, of int64 `[R, W]`; a negative one is no link.

    The link's value is `weights[r, w] / divisors[column]`, and 0 where the divisor is 0.
    """

    def __init__(
        self,
        members: Tensor,
        columns: int,
        weights: Tensor | None = None,
        divisors: Tensor | None = None,
        by_column: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        self.members = members
        self.columns = columns
        self.weights = weights
        self.divisors = divisors
        self._by_column = by_column

    def gather(self, values: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """`[columns, C]` to `[R, C]`."""
        return _multiply(values, self, False, dtype or values.dtype)

    def scatter(self, values: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """`[R, C]` to `[columns, C]`."""
        return _multiply(values, self, True, dtype or values.dtype)

    def gather_max(self, values: Tensor, is_partition: bool = False) -> Tensor:
        """The maximum over each row's columns: the first on ties, and 0 where there is none.

        In a partition each row that matters has a column, and no two have the same.
        """
        if not wants_grad(values):
            return segment_max(values.detach(), self.members)
        best = segment_argmax(values.detach(), self.members, None, self.members.shape[0])
        return values.gather(0, best.clamp(0)) if is_partition else _take(values, best)

    def scatter_max(self, values: Tensor) -> Tensor:
        """The maximum over each column's rows."""
        entries, offsets = self.by_column()
        rows = self._rows_of(entries)
        if not self._has_long_lists():
            return _take(values, segment_argmax(values.detach(), rows, offsets, self.columns))
        cuts, pieces, piece_offsets = _cut(offsets, entries.shape[0])
        maxima = _take(values, segment_argmax(values.detach(), rows, cuts, pieces.shape[0]))
        return _take(maxima, segment_argmax(maxima.detach(), pieces, piece_offsets, self.columns))

    def by_column(self) -> tuple[Tensor, Tensor]:
        """The flat link numbers sorted by column, and where each column's run starts."""
        if self._by_column is not None:
            return self._by_column
        ordered, entries = self.members.flatten().sort(stable=True)
        bounds = torch.arange(self.columns + 1, device=ordered.device)
        lists = entries, torch.searchsorted(ordered, bounds)
        if not is_compiling():  # a traced backward pass may have no side effect
            self._by_column = lists
        return lists

    def averaging(self) -> "Links":
        """The same links, each divided by the number that its column has."""
        _, offsets = lists = self.by_column()
        return Links(self.members, self.columns, self.weights, offsets[1:] - offsets[:-1], lists)

    def _rows_of(self, entries: Tensor) -> Tensor:
        width = self.members.shape[1]
        return entries if width == 1 else entries // width

    def _has_long_lists(self) -> bool:
        return self.members.numel() > max(_LONG_LIST * self.columns, _PIECE)

    def _product(self, values: Tensor, transposed: bool, dtype: torch.dtype) -> Tensor:
        wide = accumulator_dtype(values.dtype)
        weights = None if self.weights is None else self.weights.to(wide).flatten().contiguous()
        divisors = None if self.divisors is None else self.divisors.to(wide).contiguous()
        if not transposed:
            if divisors is not None and self.columns > 0:
                shares = torch.where(divisors != 0, 1 / divisors, 0)[
                    self.members.flatten().clamp(0)
                ]
                weights = shares if weights is None else weights * shares
            rows = self.members.shape[0]
            return segment_sum(values, self.members, None, weights, None, rows, dtype)
        entries, offsets = self.by_column()
        members = self._rows_of(entries)
        weights = None if weights is None else weights[entries]
        if self._has_long_lists():
            cuts, pieces, offsets = _cut(offsets, entries.shape[0])
            values = segment_sum(values, members, cuts, weights, None, pieces.shape[0], wide)
            members, weights = pieces, None
        return segment_sum(values, members, offsets, weights, divisors, self.columns, dtype)


class _LinkedSum:
    @staticmethod
    def forward(
        ctx: Any, values: Tensor, links: Links, transposed: bool, dtype: torch.dtype
    ) -> Tensor:
        if is_compiling():  # it can hand backward only the sizes that were read here
            columns = links.columns if transposed else values.shape[0]
            links = Links(links.members, columns, links.weights, links.divisors, links._by_column)
        ctx.adjoint = (links, not transposed, values.dtype)
        return links._product(values, transposed, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _multiply(grad, *ctx.adjoint), None, None, None


_linked_sum = amp_function(_LinkedSum)


def _multiply(values: Tensor, links: Links, transposed: bool, dtype: torch.dtype) -> Tensor:
    if wants_grad(values):
        return _linked_sum(values, links, transposed, dtype)
    return links._product(values.detach(), transposed, dtype)


def _cut(offsets: Tensor, entries: int) -> tuple[Tensor, Tensor, Tensor]:
    """The pieces' offsets, their numbers (-1 if empty), and each list's offset into those."""
    grid = torch.arange(0, entries, _PIECE, device=offsets.device)
    cuts = torch.cat([offsets, grid]).sort().values
    numbers = torch.arange(cuts.shape[0] - 1, device=offsets.device)
    return cuts, torch.where(cuts[1:] > cuts[:-1], numbers, -1), torch.searchsorted(cuts, offsets)


def _take(values: Tensor, rows: Tensor) -> Tensor:
    """`values[rows[i, c], c]`, or 0 where the row is -1."""
    if values.shape[0] == 0:
        return values.sum(0).to(values.dtype).expand(rows.shape).clone()
    # Widened, because the gradient of a row that wins several times is a sum.
    wide = values.to(accumulator_dtype(values.dtype)) if wants_grad(values) else values
    return wide.gather(0, rows.clamp(0)).masked_fill(rows < 0, 0).to(values.dtype)
