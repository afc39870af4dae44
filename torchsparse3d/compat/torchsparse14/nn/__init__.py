"""`torchsparse.nn`."""

from ..._torchsparse import layers as _layers
from ..._torchsparse.layers import *
from . import functional, utils
from ._bev import ToBEVConvolution, ToBEVHeightCompression, ToBEVReduction, ToDenseBEVConvolution
from ._conv import Conv3d

__all__ = [
    "Conv3d",
    "ToBEVConvolution",
    "ToBEVHeightCompression",
    "ToBEVReduction",
    "ToDenseBEVConvolution",
    "functional",
    "utils",
]
__all__ += _layers.__all__
