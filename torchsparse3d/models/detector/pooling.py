"""Ways to give each RoI a small grid of features, `[R, bins, out_channels]`."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ... import nn as spnn
from ...nn import functional as F
from ...tensor import SparseTensor
from .constant import Constant
from .detections import turned


def _by_bin(grid: Tensor) -> Tensor:
    return grid.permute(0, 2, 3, 4, 1).flatten(1, 3)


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
        self.reduce = nn.ModuleList(
            spnn.Sequential(
                spnn.Linear(count, channels, bias=False), spnn.BatchNorm(channels), spnn.ReLU()
            )
            for count in in_channels
        )
        self.out_channels = len(in_channels) * channels

    def forward(self, levels: Sequence[SparseTensor], boxes: Tensor, batch: Tensor) -> Tensor:
        grids = [
            F.roiaware_pool3d(
                F.voxel_centers(level, self.voxel_size, point_range=self.point_range),
                reduce(level).feats,
                boxes,
                self.shape,
                point_batch=level.coords[:, 0],
                box_batch=batch,
            )
            for level, reduce in zip(levels, self.reduce)
        ]
        return torch.cat([_by_bin(grid) for grid in grids], 2)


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
        radii = [8 * voxel_size[0] * 2**level for level in range(len(in_channels))]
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
        return _by_bin(self.pool(levels, boxes, batch))


class SurfacePooling(nn.Module):
    """Where each bin's points lie on average, in the bin and in the RoI, along the RoI's axes.

    This shows a face to the centimetre, which bins and coarse voxels cannot.
    """

    out_channels = 8  # six, and whether the bin has points, twice: tensor cores want eights

    def __init__(self, shape: tuple[int, int, int]) -> None:
        super().__init__()
        self.shape = shape
        centres = torch.cartesian_prod(*((torch.arange(n) + 0.5) / n - 0.5 for n in shape))
        self.centres = Constant(centres)

    def forward(self, points: Tensor, point_batch: Tensor, boxes: Tensor, batch: Tensor) -> Tensor:
        counted = nn.functional.pad(points.detach().float(), (0, 1), value=1)
        grid = F.roiaware_pool3d(
            points,
            counted,
            boxes,
            self.shape,
            mode="mean",
            point_batch=point_batch,
            box_batch=batch,
        )
        mean, occupied = _by_bin(grid).split([3, 1], 2)
        local = turned(mean - boxes[:, None, :3], -boxes[:, 6:])
        offset = 6 * (local - self.centres.value * boxes[:, None, 3:6])
        return nn.functional.pad(torch.cat([offset, local / 2], 2), (0, 2), value=1) * occupied
