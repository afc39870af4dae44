"""Ways to give each RoI a small grid of features, `[R, *shape, out_channels]`."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ... import nn as spnn
from ..._checks import Triple
from ...nn import functional as F
from ...tensor import SparseTensor


def samples_of(x: SparseTensor) -> Tensor | None:
    return x.coords[:, 0] if x.batch_size > 1 else None


class AwarePooling(nn.Module):
    """RoI-aware pooling (Shi et al., 2020): each bin has the largest features of each level."""

    shape = (10, 6, 4)

    def __init__(
        self,
        in_channels: Sequence[int],
        channels: int,
        voxel_size: Sequence[float],
        point_range: Sequence[float],
    ) -> None:
        super().__init__()
        self.voxel_size, self.point_range = voxel_size, point_range
        self.out_channels = sum(in_channels)

    def forward(self, levels: Sequence[SparseTensor], boxes: Tensor, batch: Tensor) -> Tensor:
        grids = [
            F.roiaware_pool3d(
                F.voxel_centers(level, self.voxel_size, point_range=self.point_range),
                level.feats,
                boxes,
                self.shape,
                point_batch=samples_of(level),
                box_batch=batch if level.batch_size > 1 else None,
            )
            for level in levels
        ]
        return torch.cat(grids, 1).movedim(1, -1)


class GridPooling(nn.Module):
    """The RoI grid pooling of Voxel R-CNN (Deng et al., 2021)."""

    shape = (6, 6, 6)

    def __init__(
        self,
        in_channels: Sequence[int],
        channels: int,
        voxel_size: Sequence[float],
        point_range: Sequence[float],
    ) -> None:
        super().__init__()
        radii = [16 * voxel_size[0] * 2**level for level in range(len(in_channels))]
        self.pool = spnn.RoIGridPool(
            in_channels,
            voxel_size,
            point_range=point_range,
            radii=radii,
            grid_size=self.shape,
            channels=channels,
        )
        self.out_channels = self.pool.out_channels

    def forward(self, levels: Sequence[SparseTensor], boxes: Tensor, batch: Tensor) -> Tensor:
        return self.pool(levels, boxes, batch).movedim(1, -1)


def mean_points(
    points: Tensor, point_batch: Tensor | None, boxes: Tensor, batch: Tensor, shape: Triple
) -> Tensor:
    """`[R, *shape, 4]`: the mean (x, y, z, 1) of each bin's points, or zeros.

    This shows a face to the centimetre, which bins and coarse voxels cannot.
    """
    counted = nn.functional.pad(points.detach().float(), (0, 1), value=1)
    box_batch = None if point_batch is None else batch
    return F.roiaware_pool3d(
        points, counted, boxes, shape, mode="mean", point_batch=point_batch, box_batch=box_batch
    ).movedim(1, -1)
