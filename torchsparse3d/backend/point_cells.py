"""The voxel of each point."""

import struct

import torch
from torch import Tensor

from ._native import kernels

# Batch values that mark a point with no voxel.
DROPPED, TOO_FAR, BAD_BATCH = -1, -2, -3


def point_cells(
    points: Tensor,
    batch: Tensor | None,
    samples: int,
    low_high_size: tuple[float, ...],
    shape: tuple[int, ...],
) -> Tensor:
    """int32 [P, 4], for CPU or CUDA points. A shape of zeros means that there is no range."""
    points = points.detach()
    if points.dtype != torch.float64:
        points = points.float()
    cells = points.new_empty(points.shape[0], 4, dtype=torch.int32)
    grid_bits = struct.unpack("9q", struct.pack("9d", *low_high_size))
    batch = None if batch is None else batch.long().contiguous()
    kernels(points).point_cells(points.contiguous(), batch, samples, grid_bits, shape, cells)
    return cells
