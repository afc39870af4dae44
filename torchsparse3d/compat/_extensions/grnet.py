"""GRNet's three extensions, which PoinTr imports whatever the model."""

from .._unsupported import unsupported

__all__ = ["backward", "forward"]

forward = backward = unsupported(
    "GRNet's gridding and cubic feature sampling",
    "build those extensions, and leave 'chamfer' out of the stand-ins",
)
