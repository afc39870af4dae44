"""RoI grid pooling, as in Voxel R-CNN."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..._checks import Length3, Size3, as_int, as_real, check_same_device, check_tensor
from ..._eager import is_eager, never_compiled
from ...backend import accumulator_dtype
from ...backend.boxes import as_dtype
from ...tensor import SparseTensor, voxels_of
from ..functional._amp import autocast_dtype
from ..functional._grid import Grid
from ..functional.boxes._arguments import as_labels, detached, geometry_dtype
from ..functional.boxes._grid_layers import Layer, grid_layers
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
        in_channels: the channels of each level.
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
        self.in_channels = tuple(as_int("in_channels", width) for width in in_channels)
        self.radii = tuple(as_real("radii", radius, 0, math.inf) for radius in radii)
        self.grid_size = checked_bins("grid_size", grid_size, 1)
        self.k = as_int("k", k, 1, 254)
        self.window = checked_window(window)
        self._grid = Grid.checked(voxel_size, point_range)
        levels, channels = len(radii), as_int("channels", channels)
        self.out_channels = levels * channels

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
        self._check(levels, boxes)
        box_batch = as_labels("box_batch", box_batch, boxes.shape[0])
        check_same_device(module=self.out_weight, boxes=boxes, box_batch=box_batch)
        neighbours = grid_neighbours(
            [voxels_of(x) for x in levels],
            as_dtype(detached(boxes), geometry_dtype(boxes, self.out_weight)),
            box_batch,
            self._grid,
            self.grid_size,
            self.window,
            self.k,
            self.radii,
            with_moments=self.offset_norm.training or self.offset_norm.running_mean is None,
        )
        feats = [x.feats for x in levels]
        out = self._at_once(feats, neighbours)
        if out is None:
            out = self._layer_by_layer(feats, neighbours)
        return out.view(boxes.shape[0], *self.grid_size, self.out_channels).permute(0, 4, 1, 2, 3)

    def extra_repr(self) -> str:
        return f"radii={self.radii}, grid_size={self.grid_size}, k={self.k}, window={self.window}"

    def _check(self, levels: Sequence[SparseTensor], boxes: Tensor) -> None:
        if not isinstance(levels, Sequence):
            raise TypeError(
                f"levels must be a sequence of SparseTensor, got {type(levels).__name__}"
            )
        if len(levels) != len(self.radii):
            raise ValueError(f"levels must hold {len(self.radii)} tensors, got {len(levels)}")
        check_tensor("boxes", boxes, ("R", 7))
        checked_bins("grid_size", self.grid_size, boxes.shape[0])
        for position, (x, width) in enumerate(zip(levels, self.in_channels)):
            voxels_of(x, f"levels[{position}]")
            check_tensor(f"levels[{position}].feats", x.feats, ("N", width))
            check_same_device(levels=x.feats, boxes=boxes)

    def _at_once(self, feats: Sequence[Tensor], neighbours: GridNeighbours) -> Tensor | None:
        """None if a layer has hooks or has been replaced, or the kernels do not take the input."""
        first, out_weight = feats[0], self.out_weight
        dtype = autocast_dtype(out_weight) or out_weight.dtype
        native = first.is_cuda or (first.is_cpu and min(dtype.itemsize, out_weight.itemsize) > 2)
        if not (native and is_eager()) or any(
            (autocast_dtype(part) or part.dtype) != dtype for part in feats
        ):
            return None
        linears: list[Any] = list(self.feature_linears)
        if not all(is_plain(linear, nn.Linear) and linear.bias is None for linear in linears):
            return None
        layers = []
        weights = [*(linear.weight for linear in linears), self.offset_weight, out_weight]
        for weight, norm in zip(weights, [*self.feature_norms, self.offset_norm, self.out_norm]):
            if not is_plain(norm, nn.BatchNorm1d) or norm.momentum is None:
                return None
            gamma, beta, mean, variance = checked_tensors(norm, norm.num_features, first)
            if gamma is None or beta is None:
                return None
            layers.append(
                Layer(weight.contiguous(), gamma, beta, statistics_of(norm, mean, variance))
            )
        return grid_layers(feats, layers, neighbours, dtype)

    def _layer_by_layer(self, feats: Sequence[Tensor], neighbours: GridNeighbours) -> Tensor:
        layers = zip(feats, self.feature_linears, self.feature_norms)
        projected = torch.cat([apply_norm(norm, fc(x), relu=False) for x, fc, norm in layers])
        affine = self._offset_affine(neighbours, accumulator_dtype(projected.dtype))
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
            moments, count = _summed_over_ranks(
                norm, neighbours.moments, neighbours.rows[0].numel()
            )
            moments = moments.to(dtype)[:, None] / max(count, 1)
            products = (moments * weight[:, :, None]).sum(3)
            mean = products[..., 3].flatten()
            variance = ((products[..., :3] * weight).sum(2).flatten() - mean.square()).relu()
            if norm.training and norm.running_mean is not None and count > 1:
                _track(norm, mean.detach(), variance.detach() * (count / (count - 1)))
        scale = norm.weight * (variance.to(dtype) + norm.eps).rsqrt()
        shift = torch.addcmul(norm.bias, scale, mean, value=-1)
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
