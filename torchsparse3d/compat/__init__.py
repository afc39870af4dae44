"""The interfaces of spconv and torchsparse, over the native ops."""

from . import spconv, torchsparse, torchsparse14
from ._checkpoints import convert_state_dict
from ._install import install

__all__ = ["convert_state_dict", "install", "spconv", "torchsparse", "torchsparse14"]
