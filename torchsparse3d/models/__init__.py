"""Ready-made networks."""

from . import completion as _completion
from . import detector as _detector
from .completion import *
from .detector import *
from .minkunet import MinkUNet
from .point_transformer import PointTransformerV3
from .second import SecondBackbone
from .spvcnn import SPVCNN

__all__ = ["SPVCNN", "MinkUNet", "PointTransformerV3", "SecondBackbone"]
__all__ += _completion.__all__
__all__ += _detector.__all__
