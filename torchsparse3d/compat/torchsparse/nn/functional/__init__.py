"""`torchsparse.nn.functional`."""

from torch import Tensor as _Tensor

from ...._torchsparse import functions as _functions
from ...._torchsparse.functions import *
from . import conv_config
from ._conv import conv3d, spdownsample
from .conv_config import *

__all__ = ["calc_ti_weights", "conv3d", "conv_config", "spdownsample"]
__all__ += _functions.__all__
__all__ += conv_config.__all__


def calc_ti_weights(coords: _Tensor, idx_query: _Tensor, scale: float = 1) -> _Tensor:
    """`[N, 8]` trilinear weights for the corners `idx_query` `[N, 8]`; those of -1 get none.

    Columns 0 to 2 of `coords` are x, y and z.
    """
    return _functions.trilinear_weights(coords, idx_query, scale)
