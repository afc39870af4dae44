"""Layers for sparse tensors, points and boxes."""

from . import functional
from .modules.container import ResidualBlock, Sequential
from .modules.conv import Conv3d
from .modules.norm import BatchNorm, GroupNorm, InstanceNorm, LayerNorm
from .modules.point_voxel import Devoxelize, SpDevoxelize, SpVoxelize, Voxelize
from .modules.pool import AvgPool3d, GlobalAvgPool, GlobalMaxPool, MaxPool3d, Prune, ToBEV, Upsample
from .modules.rowwise import ELU, GELU, Dropout, LeakyReLU, Linear, ReLU, SiLU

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
