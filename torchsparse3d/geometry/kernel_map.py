"""The links of a layer from its input's rows to its output's."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .._eager import is_compiling, never_compiled, outside_modes
from .._torch import current_stream_handle
from ..backend import index as native
from .sites import Sites
from .window import Window


class Table(NamedTuple):
    entries: Tensor
    mirrored: bool  # its taps are in reverse order
    stream: tuple[int, int] | None  # the GPU and the CUDA stream that wrote it


class KernelMap(NamedTuple):
    """A light handle: the tables are built on first use and cached on the sites."""

    inputs: Sites
    outputs: Sites
    window: Window
    transposed: bool  # the outputs are the fine side
    levels: object = None  # both sides' sets: an autograd graph keeps them, and their maps, cached

    def reversed(self) -> "KernelMap":
        return KernelMap(self.outputs, self.inputs, self.window, not self.transposed)

    def table(self) -> Table:
        """The table that the convolution kernels read."""
        table = self.cached_table()
        if table is None:
            return self._table_in_graph() if self._is_left_to_graph() else self._build_table()
        return table

    def cached_table(self) -> Table | None:
        table = self.outputs.tables_toward(self.inputs).get((self.window, self.transposed))
        if table is not None and not is_compiling() and table.stream is not None:
            device, handle = table.stream
            if handle != current_stream_handle(device):
                _share_with_current_stream(table.entries, handle)
        return table

    def keep_table(self, entries: Tensor, stream: tuple[int, int] | None) -> Table:
        inputs, outputs, window, transposed, _ = self
        cache = outputs.tables_toward(inputs)
        if inputs is outputs and window.is_symmetric():
            cache[window, False] = Table(entries, False, stream)
            cache[window, True] = Table(entries, window.kernel != (1, 1, 1), stream)
        else:
            cache[window, transposed] = Table(entries, False, stream)
        return cache[window, transposed]

    def comes_in_pieces(self) -> bool:
        """Whether to read `pieces` in place of a `table` that is large and mostly empty."""
        return not is_compiling() and self._is_mostly_empty()

    def pieces(self) -> Iterator[tuple[slice, Tensor]]:
        """Runs of output rows, each with a table that the next one overwrites."""
        self.outputs.index()
        count = self.outputs.coords.shape[0]
        self.window.check_table_fits(count, True, self.outputs.coords.device)
        step, table = self.window.piece_rows(count, True), None
        for begin in range(0, count, step):
            rows = slice(begin, min(begin + step, count))
            table = self._piece(rows, table)
            yield rows, table

    def parents(self) -> Tensor:
        """int64 [outputs, 1]: the input row that holds each fine voxel, or -1."""
        return self._linked_rows(1)

    def neighbors(self) -> Tensor:
        """int64 [outputs, taps]: the input row of each tap, or -1."""
        return self._linked_rows(math.prod(self.window.kernel))

    def _linked_rows(self, width: int) -> Tensor:
        outputs, index = self.outputs, self.inputs.index()
        outputs.index()
        lookup = (self.window.flat(), not self.transposed, *index)
        return native.linked_rows(outputs.coords, outputs.count, width, *lookup)

    def _is_left_to_graph(self) -> bool:
        """In a trace: an eager pass has run, but kept no table for this direction."""
        if not is_compiling():
            return False
        opposite = (self.window, not self.transposed)
        return opposite in self.inputs.tables_toward(self.outputs) or self._is_mostly_empty()

    def _is_mostly_empty(self) -> bool:
        window, outputs = self.window, self.outputs
        if not self.transposed or math.prod(window.stride) <= 8 or outputs.count is not None:
            return False
        return window.piece_rows(outputs.coords.shape[0], True) < outputs.coords.shape[0]

    @outside_modes
    def _piece(self, rows: slice, last: Tensor | None) -> Tensor:
        coords, index = self.outputs.coords[rows], self.inputs.index()
        if last is None:
            return native.conv_table(coords, None, self.window.flat(), False, index)
        return native.refill_conv_table(last, coords, self.window.flat(), index)

    def _table_in_graph(self) -> Table:
        window, index = self.window.flat(), self.inputs.index()
        entries = native.traced_conv_table(self.outputs.coords, window, not self.transposed, *index)
        return Table(entries, False, None)

    @never_compiled
    @outside_modes
    def _build_table(self) -> Table:
        inputs, outputs, window, transposed, _ = self
        index = inputs.index()
        outputs.index()
        window.check_table_fits(outputs.coords.shape[0], False, outputs.coords.device)
        both_ways = inputs is outputs and window.is_symmetric()
        is_identity = both_ways and window.kernel == (1, 1, 1)

        def build() -> Tensor:
            if is_identity:
                return native.identity_table(outputs.coords, outputs.count)
            toward_fine = both_ways or not transposed
            return native.conv_table(
                outputs.coords, outputs.count, window.flat(), toward_fine, index
            )

        budget = outputs.budget or inputs.budget
        entries = build() if budget is None else budget.build_table(build)
        return self.keep_table(entries, _stream_of(entries))


def stream_at(handle: int, device: torch.device) -> torch.cuda.Stream:
    return (
        torch.cuda.ExternalStream(handle, device) if handle else torch.cuda.default_stream(device)
    )


def _stream_of(tensor: Tensor) -> tuple[int, int] | None:
    device = tensor.get_device()
    return None if device < 0 else (device, current_stream_handle(device))


def _share_with_current_stream(entries: Tensor, handle: int) -> None:
    # The user cannot order a stream after work that they do not know of. A graph capture starts
    # with the whole device synchronised, and may not wait on a stream outside it.
    if torch.cuda.is_current_stream_capturing():
        return
    device = entries.device
    current = torch.cuda.current_stream(device)
    current.wait_stream(stream_at(handle, device))
    entries.record_stream(current)
