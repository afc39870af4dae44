"""A sparse U-Net with a point branch beside it."""

import torch
from torch import Tensor, nn

from .. import nn as spnn
from ..nn import functional as F
from ..tensor import SparseTensor, cat
from .minkunet import DECODER_CHANNELS, ENCODER_CHANNELS, UNetLayers, scaled


class SPVCNN(UNetLayers):
    """The sparse point-voxel network (Tang et al., 2020).

    A pointwise branch keeps the detail that coarse voxels lose. It trades features with the U-Net
    after the stem, at the coarsest level, halfway up and at the end.

    Args:
        in_channels: features a point.
        width: scales every channel count.
        voxel_size: of the finest level, in the points' units.
        dropout: the share of features that training drops.
    """

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        width: float = 1.0,
        *,
        voxel_size: float = 0.05,
        dropout: float = 0.3,
    ) -> None:
        super().__init__(in_channels, width)
        self.voxel_size = voxel_size
        down, up = scaled(ENCODER_CHANNELS, width), scaled(DECODER_CHANNELS, width)
        channels = (down[0], down[-1], up[1], up[3])
        self.point_branch = nn.ModuleList(
            spnn.Sequential(
                nn.Linear(before, after, bias=False), spnn.BatchNorm(after), spnn.ReLU()
            )
            for before, after in zip(channels, channels[1:])
        )
        self.dropout = spnn.Dropout(dropout)
        self.head = nn.Linear(up[3], num_classes)

    def forward(
        self,
        points: Tensor,
        feats: Tensor,
        batch: Tensor | None = None,
        batch_size: int | None = None,
    ) -> Tensor:
        """Class scores `[P, num_classes]` for `points` `[P, 3]` with `feats` `[P, C]`."""
        x, rows = F.voxelize(points, feats, self.voxel_size, batch=batch, batch_size=batch_size)
        cells = x.coords
        # One voxel a point lets the point branch use the fused layers, which only read the rows.
        numbers = torch.arange(len(points), dtype=torch.int32, device=points.device)
        cloud = SparseTensor(feats, nn.functional.pad(numbers[:, None], (1, 2)))

        def to_points(x: SparseTensor) -> Tensor:
            return F.devoxelize(x, points, self.voxel_size, batch=batch)

        def branch(step: int, point_feats: Tensor) -> Tensor:
            return self.point_branch[step](cloud.replace_feats(point_feats)).feats

        def to_voxels(point_feats: Tensor, like: SparseTensor) -> SparseTensor:
            coarse = torch.cat([cells[:, :1], cells[:, 1:] // int(like.stride[0])], 1)
            # The extra entry is the one that a dropped point's row of -1 picks.
            own = nn.functional.pad(F.lookup(like, coarse), (0, 1), value=-1)[rows]
            counts = F.spcount(own, like.feats.shape[0])
            return like.replace_feats(F.spvoxelize(point_feats, own, counts))

        x = self.stem(x)
        point_feats = to_points(x)
        skips = [x]
        x = to_voxels(point_feats, x)
        for stage in self.encoder:
            x = stage(x)
            skips.append(x)
        skips.pop()
        for half in range(2):
            point_feats = to_points(x) + branch(half, point_feats)
            x = self.dropout(to_voxels(point_feats, x))
            for level in (self.decoder[2 * half], self.decoder[2 * half + 1]):
                x = level.blocks(cat([level.up(x), skips.pop()]))
        return self.head(to_points(x) + branch(2, point_feats))
