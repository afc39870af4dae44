"""`torchsparse.operators`."""

from .._torchsparse.tensors import cat

__all__ = ["cat"]
