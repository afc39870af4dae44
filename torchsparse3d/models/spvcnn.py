"""A sparse U-Net with a point branch beside it."""

import torch
from torch import Tensor, nn

from .. import nn as spnn
from .._eager import never_compiled
from ..nn import functional as F
from ..nn.functional._grid import Grid, constant
from ..nn.functional._links import Links
from ..nn.functional.devoxelize import interpolation_links
from ..nn.modules.norm import apply_norm
from ..tensor import SparseTensor, voxels_of
from .minkunet import DECODER_CHANNELS, ENCODER_CHANNELS, UNetLayers, scaled


class _PointLayer(nn.Module):
    """Linear, batch norm and ReLU on plain rows, of which there may be fewer than two."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.linear = nn.Linear(in_channels, out_channels, bias=False)
        self.norm = nn.BatchNorm1d(out_channels)

    def forward(self, feats: Tensor) -> Tensor:
        return apply_norm(self.norm, self.linear(feats), relu=True)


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
        cells, grid = x.coords, Grid.checked(self.voxel_size, None)

        def reader(x: SparseTensor) -> Links:
            return interpolation_links(voxels_of(x), points, batch, grid)

        def to_voxels(point_feats: Tensor, like: SparseTensor) -> SparseTensor:
            holders = F.lookup(like, cells // constant([1, *map(int, like.stride)], cells))
            # The extra entry is the one that a dropped point's row of -1 picks.
            own = torch.cat([holders, holders.new_full((1,), -1)])[rows]
            means = Links(own[:, None], like.feats.shape[0]).averaging()
            return like.replace_feats(means.scatter(point_feats, like.dtype))

        finest = reader(x)
        x = self.stem(x)
        point_feats = finest.gather(x.feats)
        skips = [x]
        x = to_voxels(point_feats, x)
        for stage in self.encoder:
            x = stage(x)
            skips.append(x)
        skips.pop()
        for half in range(2):
            point_feats = reader(x).gather(x.feats) + self.point_branch[half](point_feats)
            x = self.dropout(to_voxels(point_feats, x))
            for level in (2 * half, 2 * half + 1):
                x = self.decoder[level](x, skips.pop())
        return self.head(finest.gather(x.feats) + self.point_branch[2](point_feats))
