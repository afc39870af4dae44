"""The interfaces of spconv, torchsparse and MinkowskiEngine, over the native ops."""

from . import minkowski, spconv, spconv1, torchsparse, torchsparse14
from ._checkpoints import convert_state_dict
from ._install import install

__all__ = [
    "convert_state_dict",
    "install",
    "minkowski",
    "spconv",
    "spconv1",
    "torchsparse",
    "torchsparse14",
]
