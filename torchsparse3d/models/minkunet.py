"""A sparse U-Net for segmentation."""

from typing import Any

from torch import Tensor, nn

from .. import nn as spnn
from ..engine.optimize import optimize
from ..tensor import SparseTensor, cat

ENCODER_CHANNELS = (32, 32, 64, 128, 256)
DECODER_CHANNELS = (256, 128, 96, 96)


def scaled(channels: tuple[int, ...], width: float) -> list[int]:
    if not width > 0:
        raise ValueError(f"width must be positive, got {width}")
    return [max(1, int(count * width)) for count in channels]


def conv_block(conv: spnn.Conv3d) -> list[nn.Module]:
    return [conv, spnn.BatchNorm(conv.out_channels), spnn.ReLU()]


def decoder_stage(in_channels: int, skip_channels: int, out_channels: int) -> nn.ModuleDict:
    """`up` goes up one level, and `blocks` take its output joined with the encoder's there."""
    up = spnn.Conv3d(in_channels, out_channels, 2, 2, transposed=True)
    stage = nn.ModuleDict({"up": spnn.Sequential(*conv_block(up))})
    stage["blocks"] = spnn.Sequential(
        spnn.ResidualBlock(out_channels + skip_channels, out_channels),
        spnn.ResidualBlock(out_channels, out_channels),
    )
    return stage


class UNetLayers(nn.Module):
    """The stem, encoder and decoder that MinkUNet and SPVCNN share."""

    def __init__(self, in_channels: int, width: float) -> None:
        super().__init__()
        down, up = scaled(ENCODER_CHANNELS, width), scaled(DECODER_CHANNELS, width)
        self.stem = spnn.Sequential(
            *conv_block(spnn.Conv3d(in_channels, down[0])),
            *conv_block(spnn.Conv3d(down[0], down[0])),
        )
        self.encoder = nn.ModuleList(
            spnn.Sequential(
                *conv_block(spnn.Conv3d(before, before, 2, 2)),
                spnn.ResidualBlock(before, after),
                spnn.ResidualBlock(after, after),
            )
            for before, after in zip(down, down[1:])
        )
        self.decoder: Any = nn.ModuleList(map(decoder_stage, [down[-1], *up], down[-2::-1], up))


class MinkUNet(UNetLayers):
    """The Minkowski U-Net (Choy et al., 2019): four levels down and up, 21.7 M parameters.

    It maps a SparseTensor to class scores `[N, num_classes]` in the same row order.

    Args:
        in_channels: features a voxel.
        width: scales every channel count.

    Example:
        >>> points = torch.rand(500, 3)
        >>> x, rows = F.voxelize(points, points, 0.05)
        >>> ts3.models.MinkUNet(3, 10, width=0.25)(x)[rows].shape
        torch.Size([500, 10])
    """

    def __init__(self, in_channels: int, num_classes: int, width: float = 1.0) -> None:
        super().__init__(in_channels, width)
        self.head = spnn.Linear(scaled(DECODER_CHANNELS, width)[-1], num_classes)

    @optimize
    def forward(self, x: SparseTensor) -> Tensor:
        x = self.stem(x)
        skips = []
        for stage in self.encoder:
            skips.append(x)
            x = stage(x)
        for stage in self.decoder:
            x = cat([stage.up(x), skips.pop()])  # which frees the coarser level
            x = stage.blocks(x)
        return self.head(x).feats
