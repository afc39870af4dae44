"""Builds coordinate sets where no count can be read back: inside a CUDA graph."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._eager import is_compiling
from .._torch import call_without_function_modes
from ..backend.index import Index

_Result = TypeVar("_Result")


class _Pass(threading.local):
    budget: "Budget | None" = None


_current = _Pass()


class Budget:
    """Follows the sets that one forward pass derives from its input, in the order that it does.

    An eager pass notes their sizes. A padded pass takes a capacity for each, and leaves their
    indexes here, so that their headers can be checked after every replay.
    """

    def __init__(self, capacities: list[int] | None = None) -> None:
        self.sizes: list[int] = []
        self.indexes: list[Index] = []
        self.counts: dict[int, Tensor] = {}  # for each capacity, its set's rows in use
        self.rows_asked_about: set[int] = set()  # no capacity may be mistaken for one of these
        # Geometry depends on the coordinates alone, so a graph runs it beside the layers: indexes
        # on the first of these streams, and tables on the others in turn.
        self.streams: list[torch.cuda.Stream] = []
        # The weight gradients of a program run beside the layers too, on these in turn.
        self.gradient_streams: list[torch.cuda.Stream] = []
        self._capacities = iter(capacities or ())
        # Results, which their streams must not reuse while the layers read them.
        self._kept: list[Any] = []

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        """Lets `count_of` answer for this pass."""
        outer, _current.budget = _current.budget, self
        try:
            yield
        finally:
            _current.budget = outer

    def next_capacity(self) -> int:
        capacity = next(self._capacities, None)
        if capacity is None:
            raise RuntimeError("the module built other voxel sets than it did on the examples")
        return capacity

    def build_index(self, build: Callable[[], tuple[Index, Any]]) -> tuple[Index, Any]:
        result = self._beside(build, 0)
        self.indexes.append(result[0])
        return result

    def build_coords(self, build: Callable[[], _Result]) -> _Result:
        """For work between two indexes."""
        return self._beside(build, 0)

    def build_table(self, build: Callable[[], _Result]) -> _Result:
        return self._beside(build, 1 + len(self._kept) % 2)

    def _beside(self, build: Callable[[], _Result], lane: int) -> _Result:
        if not self.streams:
            return build()
        stream = self.streams[lane]
        if lane:
            stream.wait_stream(self.streams[0])
        with torch.cuda.stream(stream):
            # A watcher would make this stream wait for the layers.
            result = call_without_function_modes(build)
        torch.cuda.current_stream().wait_stream(stream)
        self._kept.append(result)
        return result


def count_for(rows: int) -> Tensor | None:
    """In a padded pass a row count names its set. This gives that set's rows in use."""
    if is_compiling() or (budget := _current.budget) is None:
        return None
    budget.rows_asked_about.add(rows)
    return budget.counts.get(rows)


def count_of(feats: Tensor) -> Tensor | None:
    return count_for(feats.shape[0])


def on_used_rows(layer: Callable[[Tensor], Tensor], feats: Tensor, count: Tensor | None) -> Tensor:
    """Applies a row-wise layer, keeping a captured graph's padding from its parameter gradients."""
    if count is None:
        return layer(feats)
    used = (torch.arange(feats.shape[0], device=feats.device) < count)[:, None]
    # NaN, so that the check at capture still sees a later op that reads the padding.
    return layer(feats.where(used, 0)).where(used, math.nan)
