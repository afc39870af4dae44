"""Ready-made networks, built from the public layers alone."""

from .minkunet import MinkUNet
from .second import SecondBackbone
from .spvcnn import SPVCNN

__all__ = ["SPVCNN", "MinkUNet", "SecondBackbone"]
