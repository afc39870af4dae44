"""`torchsparse.utils.tensor_cache`."""

from typing import Any

__all__ = ["TensorCache"]


class TensorCache:
    """A tensor's `_caches`, which a layer's output shares with its input."""

    def __init__(self) -> None:
        self.cmaps: dict[Any, Any] = {}
        self.kmaps: dict[Any, Any] = {}
        self.hashmaps: dict[Any, Any] = {}
