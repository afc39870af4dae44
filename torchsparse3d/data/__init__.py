"""Readers, data sets, augmentation and synthetic scenes."""

from . import files as _files
from . import lidar as _lidar
from . import shapes as _shapes
from .files import *
from .lidar import *
from .shapes import *

__all__: list[str] = []
__all__ += _files.__all__
__all__ += _lidar.__all__
__all__ += _shapes.__all__
