"""`torchsparse.utils`."""

from ..._torchsparse.taps import make_ntuple
from . import collate, quantize

__all__ = ["collate", "make_ntuple", "quantize"]
