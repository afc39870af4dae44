"""Builds coordinate sets where no count can be read back: inside a CUDA graph."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from ..backend.index import Index

_Result = TypeVar("_Result")


class Budget:
    """Follows the sets that one forward pass derives from its input, in the order that it does.

    An eager pass notes their sizes. A padded pass takes a capacity for each, and leaves their
    indexes here, so that their headers can be checked after every replay.
    """

    def __init__(self, capacities: list[int] | None = None) -> None:
        self.sizes: list[int] = []
        self.indexes: list[Index] = []
        # Geometry depends on the coordinates alone, so a graph runs it beside the layers: indexes
        # on the first of these streams, and tables on the others in turn.
        self.streams: list[torch.cuda.Stream] = []
        # The weight gradients of a program run beside the layers too, on these in turn.
        self.gradient_streams: list[torch.cuda.Stream] = []
        self._capacities = iter(capacities or ())
        # Results, which their streams must not reuse while the layers read them.
        self._kept: list[Any] = []

    def next_capacity(self) -> int:
        capacity = next(self._capacities, None)
        if capacity is None:
            raise RuntimeError("the module built other voxel sets than it did on the examples")
        return capacity

    def build_index(self, build: Callable[[], tuple[Index, Any]]) -> tuple[Index, Any]:
        result = self._beside(build, 0)
        self.indexes.append(result[0])
        return result

    def build_table(self, build: Callable[[], _Result]) -> _Result:
        return self._beside(build, 1 + len(self._kept) % 2)

    def _beside(self, build: Callable[[], _Result], lane: int) -> _Result:
        if not self.streams:
            return build()
        stream = self.streams[lane]
        if lane:
            stream.wait_stream(self.streams[0])
        with torch.cuda.stream(stream):
            result = build()
        torch.cuda.current_stream().wait_stream(stream)
        self._kept.append(result)
        return result
