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
        # Within a chain of blocks, weight gradients run beside the layers too, on these in turn.
        self.gradient_streams: list[torch.cuda.Stream] = []
        self._gradients: list[Callable[[], Any]] = []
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

    def start_gradient(self, compute: Callable[[], _Result]) -> _Result:
        """Until `finish_gradients`, its result may not be read, nor its inputs written."""
        if not self.gradient_streams:
            return compute()
        stream = self.gradient_streams[len(self._gradients) % len(self.gradient_streams)]
        stream.wait_stream(torch.cuda.current_stream())
        self._gradients.append(compute)  # it holds its inputs, which no layer may reuse yet
        with torch.cuda.stream(stream):
            result = compute()
        self._kept.append(result)
        return result

    def finish_gradients(self) -> None:
        for stream in self.gradient_streams[: len(self._gradients)]:
            torch.cuda.current_stream().wait_stream(stream)
        self._gradients.clear()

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
