"""Ways to give each RoI a small grid of features, `[R, C, *shape]`, in parts to join along C."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ... import nn as spnn
from ...nn import functional as F
from ...tensor import SparseTensor
from .constant import kept


def samples_of(x: SparseTensor) -> Tensor | None:
    return x.coords[:, 0] if x.batch_size > 1 else None


def centres_of(
    x: SparseTensor, voxel_size: tuple[float, ...], point_range: tuple[float, ...]
) -> Tensor:
    """`F.voxel_centers` in float32, which is enough near a sensor and takes two launches."""
    first, step = _first_centre_and_step(x.stride, voxel_size, point_range, x.device)
    return first.addcmul(x.coords[:, 1:], step)


@kept
def _first_centre_and_step(
    stride: tuple[Any, ...],
    voxel_size: tuple[float, ...],
    point_range: tuple[float, ...],
    device: torch.device,
) -> tuple[Tensor, Tensor]:
    step = [float(count) * size for count, size in zip(stride, voxel_size)]
    first = [low + size / 2 for low, size in zip(point_range, step)]
    on_device = functools.partial(torch.tensor, dtype=torch.float32, device=device)
    return on_device(first), on_device(step)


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
        self.voxel_size, self.point_range = tuple(voxel_size), tuple(point_range)
        self.out_channels = sum(in_channels)

    def forward(self, levels: Sequence[SparseTensor], boxes: Tensor, batch: Tensor) -> list[Tensor]:
        return [
            F.roiaware_pool3d(
                centres_of(level, self.voxel_size, self.point_range),
                level.feats,
                boxes,
                self.shape,
                point_batch=samples_of(level),
                box_batch=batch if level.batch_size > 1 else None,
            )
            for level in levels
        ]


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

    def forward(self, levels: Sequence[SparseTensor], boxes: Tensor, batch: Tensor) -> list[Tensor]:
        return [self.pool(levels, boxes, batch)]
