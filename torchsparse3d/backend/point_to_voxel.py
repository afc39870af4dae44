"""spconv's grouping of points into voxels, on the CPU (csrc/points/point_to_voxel_cpu.cpp)."""

import torch
from torch import Tensor

from ._native import kernels


def point_to_voxel(
    points: Tensor, grid: Tensor, max_voxels: int, max_points: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The voxels' points, cells and counts, and each point's voxel or -1.

    `grid` is `[3, axes]` in the points' dtype: the low corner, the voxel size and the shape, each
    with the axes in reverse.
    """
    points = points.contiguous()
    count, channels = points.shape
    cells = points.new_empty(min(count, max_voxels), 3, dtype=torch.int32)
    ids = points.new_empty(count, dtype=torch.int64)
    rows = kernels(points).number_voxels(points, grid, cells, ids)
    voxels = points.new_empty(rows, max_points, channels, dtype=torch.float32)
    counts = cells.new_empty(rows)
    kernels(points).fill_voxels(points.float(), ids, voxels, counts)
    cells = cells[:rows, : grid.shape[1]].clone(memory_format=torch.contiguous_format)
    return voxels, cells, counts, ids
