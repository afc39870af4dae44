"""`MinkowskiEngine.modules`."""

from . import resnet_block

__all__ = ["resnet_block"]
