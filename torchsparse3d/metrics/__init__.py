"""Scores for segmentation, detection and completion."""

from . import completion as _completion
from . import detection as _detection
from . import kitti as _kitti
from . import segmentation as _segmentation
from .completion import *
from .detection import *
from .kitti import *
from .segmentation import *

__all__: list[str] = []
__all__ += _segmentation.__all__
__all__ += _detection.__all__
__all__ += _kitti.__all__
__all__ += _completion.__all__
