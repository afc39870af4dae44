"""A sparse U-Net with a point branch beside it."""

import torch
from torch import Tensor, nn

from .. import nn as spnn
from .._eager import never_compiled
from ..nn import functional as F
from ..nn.functional._grid import constant
from ..nn.modules._hooks import is_plain
from ..nn.modules.norm import normalize
from ..tensor import SparseTensor
from .minkunet import DECODER_CHANNELS, ENCODER_CHANNELS, UNetLayers, scaled


class _PointLayer(nn.Module):
    """Linear, batch norm and ReLU on plain rows, of which there may be fewer than two."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.linear = nn.Linear(in_channels, out_channels, bias=False)
        self.norm = nn.BatchNorm1d(out_channels)

    def forward(self, feats: Tensor) -> Tensor:
        feats = self.linear(feats)
        if is_plain(self.norm, nn.BatchNorm1d):
            return normalize(self.norm, feats, None, None, True)
        return self.norm(feats).relu()


class SPVCNN(UNetLayers):
    """The sparse point-voxel network (Tang et al., 2020).

    A pointwise branch keeps the detail that coarse voxels lose. It trades features with the U-Net
    after the stem, at the coarsest level, halfway up and at the end.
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
            _PointLayer(before, after) for before, after in zip(channels, channels[1:])
        )
        self.dropout = spnn.Dropout(dropout)
        self.head = nn.Linear(up[3], num_classes)

    @never_compiled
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

        def to_points(x: SparseTensor) -> Tensor:
            return F.devoxelize(x, points, self.voxel_size, batch=batch)

        def to_voxels(point_feats: Tensor, like: SparseTensor) -> SparseTensor:
            holders = F.lookup(like, cells // constant([1, *map(int, like.stride)], cells))
            # The extra entry is the one that a dropped point's row of -1 picks.
            own = torch.cat([holders, holders.new_full((1,), -1)])[rows]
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
            point_feats = to_points(x) + self.point_branch[half](point_feats)
            x = self.dropout(to_voxels(point_feats, x))
            for level in (2 * half, 2 * half + 1):
                x = self.decoder[level](x, skips.pop())
        return self.head(to_points(x) + self.point_branch[2](point_feats))
