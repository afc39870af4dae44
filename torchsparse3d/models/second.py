"""The sparse backbone of most LiDAR detectors."""

from torch import nn

from .. import nn as spnn
from ..engine.optimize import optimize
from ..tensor import SparseTensor
from .minkunet import scaled


class SecondBackbone(nn.Module):
    """The backbone of SECOND (Yan et al., 2018), in x-y-z order.

    The input needs a `spatial_shape`: (1408, 1600, 41) for KITTI. The result is its five levels,
    finest first, with `out_channels` channels (16, 32, 64, 64 and 128, times `width`) at strides 1,
    2, 4, 8 and (8, 8, 16).

    Args:
        in_channels: features a voxel.
        width: scales every channel count.
    """

    def __init__(self, in_channels: int, width: float = 1.0) -> None:
        super().__init__()
        self.out_channels = a, b, c, d, e = tuple(scaled((16, 32, 64, 64, 128), width))
        self.stages = nn.ModuleList(
            [
                _stage(spnn.Conv3d(in_channels, a), 1),
                _stage(spnn.Conv3d(a, b, 3, 2), 2),
                _stage(spnn.Conv3d(b, c, 3, 2), 2),
                _stage(spnn.Conv3d(c, d, 3, 2, padding=(1, 1, 0)), 2),
                _stage(spnn.Conv3d(d, e, (1, 1, 3), (1, 1, 2), padding=0), 0),
            ]
        )

    @optimize
    def forward(self, x: SparseTensor) -> tuple[SparseTensor, ...]:
        levels = []
        for stage in self.stages:
            x = stage(x)
            levels.append(x)
        return tuple(levels)


def _stage(entry: spnn.Conv3d, submanifold_layers: int) -> spnn.Sequential:
    channels = entry.out_channels
    stage = spnn.Sequential()
    for conv in [entry, *(spnn.Conv3d(channels, channels) for _ in range(submanifold_layers))]:
        stage.extend([conv, spnn.BatchNorm(channels, eps=1e-3, momentum=0.01), spnn.ReLU()])
    return stage
