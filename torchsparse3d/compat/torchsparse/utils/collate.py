"""`torchsparse.utils.collate`."""

from ..._torchsparse.data import sparse_collate, sparse_collate_fn

__all__ = ["sparse_collate", "sparse_collate_fn"]
