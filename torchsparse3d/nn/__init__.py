"""Layers for sparse tensors, points and boxes."""

from . import functional
from .modules import boxes as _boxes
from .modules import points as _points
from .modules import transport as _transport
from .modules.boxes import *
from .modules.container import ResidualBlock, Sequential
from .modules.conv import Conv3d
from .modules.norm import BatchNorm, GroupNorm, InstanceNorm, LayerNorm
from .modules.point_voxel import Devoxelize, SpDevoxelize, SpVoxelize, Voxelize
from .modules.points import *
from .modules.pool import AvgPool3d, GlobalAvgPool, GlobalMaxPool, MaxPool3d, Prune, ToBEV, Upsample
from .modules.rowwise import ELU, GELU, Dropout, LeakyReLU, Linear, ReLU, SiLU
from .modules.transport import *

__all__ = [
    "ELU",
    "GELU",
    "AvgPool3d",
    "BatchNorm",
    "Conv3d",
    "Devoxelize",
    "Dropout",
    "GlobalAvgPool",
    "GlobalMaxPool",
    "GroupNorm",
    "InstanceNorm",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "MaxPool3d",
    "Prune",
    "ReLU",
    "ResidualBlock",
    "Sequential",
    "SiLU",
    "SpDevoxelize",
    "SpVoxelize",
    "ToBEV",
    "Upsample",
    "Voxelize",
    "functional",
]
__all__ += _points.__all__
__all__ += _transport.__all__
__all__ += _boxes.__all__
