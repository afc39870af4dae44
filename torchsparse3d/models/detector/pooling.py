"""Ways to give each RoI a small grid of features, `[R, bins, out_channels]`."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ... import nn as spnn
from ...nn import functional as F
from ...tensor import SparseTensor
from .constant import Constant
from .detections import along


def _by_bin(grid: Tensor) -> Tensor:
    return grid.flatten(2).mT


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
        return _by_bin(torch.cat(grids, 1))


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

    def forward(
        self, points: Tensor, point_batch: Tensor | None, boxes: Tensor, batch: Tensor, axes: Tensor
    ) -> Tensor:
        counted = nn.functional.pad(points.detach().float(), (0, 1), value=1)
        grid = F.roiaware_pool3d(
            points,
            counted,
            boxes,
            self.shape,
            mode="mean",
            point_batch=point_batch,
            box_batch=None if point_batch is None else batch,
        )
        mean, occupied = _by_bin(grid).split([3, 1], 2)
        centre, size, _ = boxes.unsqueeze(1).split(3, 2)
        local = along(axes.unsqueeze(1), mean - centre)
        offset = local.addcmul(self.centres.value, size, value=-1)
        return torch.cat([6 * offset, local / 2, occupied, occupied], 2) * occupied
