"""`torchsparse.utils.quantize`."""

from ..._torchsparse.data import ravel_hash, sparse_quantize

__all__ = ["ravel_hash", "sparse_quantize"]
