"""`torchsparse.nn.functional`."""

from torch import Tensor as _Tensor

from ..... import _checks
from ...._torchsparse import functions as _functions
from ...._torchsparse.functions import *
from ._conv import conv3d, spdownsample

__all__ = ["calc_ti_weights", "conv3d", "spdownsample"]
__all__ += _functions.__all__


def calc_ti_weights(coords: _Tensor, idx_query: _Tensor, scale: float = 1) -> _Tensor:
    """`[8, N]` trilinear weights for the corners `idx_query` `[8, N]`; those of -1 get none."""
    _checks.check_tensor("idx_query", idx_query, (8, len(coords)), _checks.INTEGERS)
    return _functions.trilinear_weights(coords, idx_query.T, scale).T.contiguous()
