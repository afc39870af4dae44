"""Row capacities for building coordinate sets where no count can be read back."""

from ..backend.index import Index


class Budget:
    """Follows the sets that one forward pass derives from its input, in the order that it does.

    An eager pass notes their sizes. A pass inside a CUDA graph takes a capacity for each, and
    leaves their indexes here so that their headers can be checked after every replay.
    """

    def __init__(self, capacities: list[int] | None = None) -> None:
        self.sizes: list[int] = []
        self.indexes: list[Index] = []
        self._capacities = iter(capacities or ())

    def note(self, size: int) -> None:
        self.sizes.append(size)

    def next_capacity(self) -> int:
        capacity = next(self._capacities, None)
        if capacity is None:
            raise RuntimeError("the module built other voxel sets than it did on the examples")
        return capacity

    def watch(self, index: Index) -> None:
        self.indexes.append(index)
