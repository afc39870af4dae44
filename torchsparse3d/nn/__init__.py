"""Layers for sparse tensors, points and boxes."""

from . import functional
from .modules import boxes as _boxes
from .modules import points as _points
from .modules import transport as _transport
from .modules.attention import Attention
from .modules.boxes import *
from .modules.container import ResidualBlock, Sequential
from .modules.conv import Conv3d
from .modules.norm import BatchNorm, GroupNorm, InstanceNorm, LayerNorm, RMSNorm
from .modules.point_voxel import Devoxelize, SpDevoxelize, SpVoxelize, Voxelize
from .modules.points import *
from .modules.pool import AvgPool3d, GlobalAvgPool, GlobalMaxPool, MaxPool3d, Prune, ToBEV, Upsample
from .modules.rowwise import (
    ELU,
    GELU,
    Dropout,
    Hardswish,
    LeakyReLU,
    Linear,
    LogSoftmax,
    Mish,
    PReLU,
    ReLU,
    ReLU6,
    Rowwise,
    Sigmoid,
    SiLU,
    Softmax,
    Softplus,
    Tanh,
)
from .modules.transformer import PointTransformerBlock
from .modules.transport import *

__all__ = [
    "ELU",
    "GELU",
    "Attention",
    "AvgPool3d",
    "BatchNorm",
    "Conv3d",
    "Devoxelize",
    "Dropout",
    "GlobalAvgPool",
    "GlobalMaxPool",
    "GroupNorm",
    "Hardswish",
    "InstanceNorm",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "LogSoftmax",
    "MaxPool3d",
    "Mish",
    "PReLU",
    "PointTransformerBlock",
    "Prune",
    "RMSNorm",
    "ReLU",
    "ReLU6",
    "ResidualBlock",
    "Rowwise",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Softplus",
    "SpDevoxelize",
    "SpVoxelize",
    "Tanh",
    "ToBEV",
    "Upsample",
    "Voxelize",
    "functional",
]
__all__ += _points.__all__
__all__ += _transport.__all__
__all__ += _boxes.__all__
