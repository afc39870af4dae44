"""RoI grid pooling, as in Voxel R-CNN."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..._checks import Length3, Size3, as_int, as_real, check_same_device, check_tensor
from ..._eager import is_eager, never_compiled
from ..._torch import BatchNormBase, is_nvidia
from ...backend import accumulator_dtype
from ...backend.boxes import as_dtype
from ...backend.grid_pool import MOST_LEVELS
from ...backend.linear_norm import Layer, takes_channels
from ...geometry import CoordinateSet
from ...tensor import SparseTensor, voxels_of
from ..functional._amp import autocast_dtype
from ..functional._grid import Grid
from ..functional.boxes._arguments import as_labels, detached, geometry_dtype
from ..functional.boxes._grid_layers import grid_layers
from ..functional.boxes._pairs import checked_bins
from ..functional.boxes.neighbors import (
    GridNeighbours,
    checked_window,
    grid_neighbours,
    pool_neighbours,
)
from ._hooks import is_plain
from .norm import apply_norm, checked_tensors, statistics_of


class RoIGridPool(nn.Module):
    """Learned features at a grid of points in each box, from several levels of a backbone.

    Each grid point finds k voxels in each level with `functional.voxel_query`. Their features, and
    their offsets from the point, each pass through a linear layer and batch norm. The maximum of
    the ReLU of the sum then passes through a linear layer, batch norm and ReLU.

    Args:
        in_channels: the channels of each level, of which there can be up to 8.
        voxel_size: that of stride 1.
        point_range: as given to `voxelize`.
        radii: the search radius in each level, in the units of the boxes.
        grid_size: the grid points along, across and up each box.
        channels: the output channels of each level.
        k: the most voxels that a grid point reads in a level.
        window: how many cells the search goes each way.
    """

    def __init__(
        self,
        in_channels: Sequence[int],
        voxel_size: Length3,
        *,
        point_range: Sequence[float] | None = None,
        radii: Sequence[float] = (0.4, 0.8, 1.6),
        grid_size: Size3 = 6,
        channels: int = 32,
        k: int = 16,
        window: Size3 = 4,
    ) -> None:
        super().__init__()
        for name, values in (("in_channels", in_channels), ("radii", radii)):
            if not isinstance(values, Sequence):
                raise TypeError(f"{name} must be a sequence, one for each level, got {values!r}")
        if len(in_channels) != len(radii) or not radii:
            raise ValueError(
                f"in_channels and radii must have one value for each level, got {in_channels!r} "
                f"and {radii!r}"
            )
        if len(radii) > MOST_LEVELS:
            raise ValueError(f"there can be at most {MOST_LEVELS} levels, got {len(radii)}")
        self.in_channels = tuple(as_int("in_channels", width) for width in in_channels)
        self.radii = tuple(as_real("radii", radius, 0, math.inf) for radius in radii)
        self.grid_size = checked_bins("grid_size", grid_size, 1)
        self.k = as_int("k", k, 1, 254)
        self.window = checked_window(window)
        self._grid = Grid.checked(voxel_size, point_range)
        levels, channels = len(radii), as_int("channels", channels)
        self.out_channels = levels * channels
        self._is_narrow = all(
            takes_channels(width, channels) for width in (*self.in_channels, channels)
        )

        self.feature_linears = nn.ModuleList(
            nn.Linear(width, channels, bias=False) for width in self.in_channels
        )
        self.feature_norms = nn.ModuleList(nn.BatchNorm1d(channels) for _ in range(levels))
        self.offset_weight = nn.Parameter(torch.empty(levels, channels, 3))
        self.offset_norm = nn.BatchNorm1d(self.out_channels)
        self.out_weight = nn.Parameter(torch.empty(levels, channels, channels))
        self.out_norm = nn.BatchNorm1d(self.out_channels)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for weight in (self.offset_weight, self.out_weight):
            bound = weight.shape[2] ** -0.5
            nn.init.uniform_(weight, -bound, bound)

    @never_compiled
    def forward(
        self, levels: Sequence[SparseTensor], boxes: Tensor, box_batch: Tensor | None = None
    ) -> Tensor:
        """`[R, out_channels, gx, gy, gz]`, channels-last in memory, for `boxes` `[R, 7]`.

        `box_batch` `[R]` gives each box's sample. The boxes get no gradient.
        """
        weight, norm = self.out_weight, self.offset_norm
        if not isinstance(norm, BatchNormBase):
            raise TypeError(
                "offset_norm is folded into the pooling, so it must be a BatchNorm1d or "
                f"SyncBatchNorm, got {type(norm).__name__}"
            )
        check_tensor("boxes", boxes, ("R", 7))
        checked_bins("grid_size", self.grid_size, boxes.shape[0])
        box_batch = as_labels("box_batch", box_batch, boxes.shape[0])
        check_same_device(module=weight, boxes=boxes, box_batch=box_batch)
        dtype = autocast_dtype(weight) or weight.dtype
        neighbours = grid_neighbours(
            self._checked_voxels(levels, boxes, dtype),
            as_dtype(detached(boxes), geometry_dtype(boxes, weight)),
            box_batch,
            self._grid,
            self.grid_size,
            self.window,
            self.k,
            self.radii,
            with_moments=norm.training or norm.running_mean is None,
            dtype=accumulator_dtype(dtype),
        )
        feats = [x.feats for x in levels]
        if layers := self._fusable_layers(boxes, dtype):
            out = grid_layers(feats, layers, neighbours, dtype)
        else:
            out = self._layer_by_layer(feats, neighbours)
        return out.view(boxes.shape[0], *self.grid_size, self.out_channels).permute(0, 4, 1, 2, 3)

    def extra_repr(self) -> str:
        return f"radii={self.radii}, grid_size={self.grid_size}, k={self.k}, window={self.window}"

    def _checked_voxels(
        self, levels: Sequence[SparseTensor], boxes: Tensor, dtype: torch.dtype
    ) -> list[CoordinateSet]:
        if not isinstance(levels, Sequence):
            raise TypeError(
                f"levels must be a sequence of SparseTensor, got {type(levels).__name__}"
            )
        if len(levels) != len(self.radii):
            raise ValueError(f"levels must hold {len(self.radii)} tensors, got {len(levels)}")
        voxels = []
        for position, (x, width) in enumerate(zip(levels, self.in_channels)):
            voxels.append(voxels_of(x, f"levels[{position}]"))
            name, feats = f"levels[{position}].feats", x.feats
            check_tensor(name, feats, ("N", width))
            check_same_device(levels=feats, boxes=boxes)
            if feats.dtype != dtype and autocast_dtype(feats) != dtype:
                raise TypeError(f"{name} has dtype {feats.dtype}, but the module uses {dtype}")
        return voxels

    def _fusable_layers(self, like: Tensor, dtype: torch.dtype) -> list[Layer] | None:
        """None if a layer has hooks or has been replaced, or the kernels do not take the input."""
        if not (self._is_narrow and is_nvidia(like) and is_eager()) or dtype == torch.float64:
            return None
        linears: list[Any] = list(self.feature_linears)
        norms = [*self.feature_norms, self.offset_norm, self.out_norm]
        if not all(is_plain(linear, nn.Linear) and linear.bias is None for linear in linears):
            return None
        if len(set(norms)) < len(norms):  # they would update one running mean at once
            return None
        weights = [*[linear.weight for linear in linears], self.offset_weight, self.out_weight]
        layers = []
        for weight, norm in zip(weights, norms):
            if not is_plain(norm, nn.BatchNorm1d) or norm.momentum is None:
                return None
            gamma, beta, mean, variance = checked_tensors(norm, norm.num_features, like)
            if gamma is None or beta is None:
                return None
            layers.append(
                Layer(weight.contiguous(), gamma, beta, statistics_of(norm, mean, variance))
            )
        return layers

    def _layer_by_layer(self, feats: Sequence[Tensor], neighbours: GridNeighbours) -> Tensor:
        layers = zip(feats, self.feature_linears, self.feature_norms)
        projected = torch.cat([apply_norm(norm, fc(x), relu=False) for x, fc, norm in layers])
        affine = self._offset_affine(neighbours, neighbours.lists.dtype)
        pooled = pool_neighbours(projected, affine, neighbours)
        mixed = nn.functional.linear(pooled, self._out_matrix())
        return apply_norm(self.out_norm, mixed, relu=True)

    def _out_matrix(self) -> Tensor:
        """The levels' output layers as one block-diagonal matrix, which is faster than a batch."""
        weight = self.out_weight
        if weight.shape[0] == 1:
            return weight[0]
        blocks = torch.eye(weight.shape[0], dtype=weight.dtype, device=weight.device)
        return (weight[:, :, None] * blocks[:, None, :, None]).view(self.out_channels, -1)

    def _offset_affine(self, neighbours: GridNeighbours, dtype: torch.dtype) -> Tensor:
        """`[levels, C, 4]`: the offsets' linear layer and batch norm, as one map of (offset, 1).

        The layer's output is never stored: its statistics follow from the offsets' moments.
        """
        norm: Any = self.offset_norm
        weight = self.offset_weight.to(dtype)
        if neighbours.moments is None:
            mean, variance = norm.running_mean, norm.running_var
        else:
            moments, count = _summed_over_ranks(norm, neighbours.moments.sum(3), neighbours.slots())
            moments = moments.to(dtype)[:, None] / max(count, 1)
            products = (moments * weight[:, :, None]).sum(3)
            mean = products[..., 3].flatten()
            variance = ((products[..., :3] * weight).sum(2).flatten() - mean.square()).relu()
            tracks = norm.training and norm.track_running_stats and norm.running_mean is not None
            if tracks and count > 1:
                _track(norm, mean.detach(), variance.detach() * (count / (count - 1)))
        gamma = 1 if norm.weight is None else norm.weight
        scale = gamma * (variance.to(dtype) + norm.eps).rsqrt()
        shift = (0 if norm.bias is None else norm.bias) - scale * mean
        affine = torch.cat([weight.view(-1, 3) * scale[:, None], shift[:, None]], 1)
        return affine.view(weight.shape[0], -1, 4)


def _summed_over_ranks(norm: nn.Module, moments: Tensor, count: int) -> tuple[Tensor, int]:
    if not (
        isinstance(norm, nn.SyncBatchNorm) and norm.training and torch.distributed.is_initialized()
    ):
        return moments, count
    totals = nn.functional.pad(moments.double().flatten(), (0, 1), value=count)
    torch.distributed.all_reduce(totals, group=norm.process_group)
    return totals[:-1].view_as(moments), int(totals[-1])


def _track(norm: Any, mean: Tensor, variance: Tensor) -> None:
    norm.num_batches_tracked.add_(1)
    momentum = 1 / int(norm.num_batches_tracked) if norm.momentum is None else norm.momentum
    norm.running_mean.lerp_(mean.to(norm.running_mean.dtype), momentum)
    norm.running_var.lerp_(variance.to(norm.running_var.dtype), momentum)
