"""`spconv.pytorch.identity`."""

from torch import nn

__all__ = ["Identity"]


class Identity(nn.Identity):
    """The skip branch of a `ConcatTable`."""
