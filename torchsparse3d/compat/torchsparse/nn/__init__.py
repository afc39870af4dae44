"""`torchsparse.nn`."""

from ..._torchsparse import layers as _layers
from ..._torchsparse.layers import *
from ..._unsupported import unsupported as _unsupported
from . import functional, utils
from ._conv import Conv3d

__all__ = ["Conv3d", "functional", "utils"]
__all__ += _layers.__all__

_ADVICE = "torchsparse 2.1's still reads 1.4's columns; use dense(), or compat.torchsparse14"
ToBEVConvolution = _unsupported("ToBEVConvolution", _ADVICE)
ToBEVHeightCompression = _unsupported("ToBEVHeightCompression", _ADVICE)
ToBEVReduction = _unsupported("ToBEVReduction", _ADVICE)
ToDenseBEVConvolution = _unsupported("ToDenseBEVConvolution", _ADVICE)
