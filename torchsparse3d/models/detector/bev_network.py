"""The first stage's 2D network, as sparse layers on a full grid that is one voxel high.

torch's own layers take four launches for a convolution, its weight's cast, batch norm and ReLU.
`spnn.Sequential` fuses them, and the grid's maps are built once for all scans.
"""

import functools

import torch
from torch import Tensor, nn

from ... import nn as spnn
from ...nn import functional as F
from ...tensor import SparseTensor
from .constant import kept

_KERNEL, _HALVING, _PADDING = (3, 3, 1), (2, 2, 1), (1, 1, 0)


@kept
def _full_levels(
    samples: int, width: int, depth: int, device: torch.device
) -> tuple[SparseTensor, SparseTensor]:
    """The coarse level too, because its maps last only while some tensor is on it."""
    fine = SparseTensor.from_dense(torch.ones(samples, 1, width, depth, 1)).to(device)
    return fine, F.max_pool3d(fine, _KERNEL, stride=_HALVING, padding=_PADDING)


def _blocks(*convs: spnn.Conv3d) -> spnn.Sequential:
    blocks = spnn.Sequential()
    for conv in convs:
        blocks.extend([conv, spnn.BatchNorm(conv.out_channels, eps=1e-3), spnn.ReLU()])
    return blocks


class BevNetwork(nn.Module):
    """From `[B, C, X, Y]`, through two levels, to a row for each cell, in the order (b, x, y)."""

    def __init__(self, in_channels: int, channels: int) -> None:
        super().__init__()
        conv = functools.partial(spnn.Conv3d, channels, channels, kernel_size=_KERNEL)
        self.fine = _blocks(spnn.Conv3d(in_channels, channels, _KERNEL), conv())
        self.coarse = _blocks(
            conv(stride=_HALVING, padding=_PADDING),
            *(conv() for _ in range(3)),
            conv(kernel_size=_HALVING, stride=_HALVING, transposed=True),
        )
        self.merge = _blocks(conv())

    def forward(self, bev: Tensor) -> SparseTensor:
        samples, _, width, depth = bev.shape
        grid, _ = _full_levels(samples, width, depth, bev.device)
        fine = self.fine(grid.replace_feats(bev.permute(0, 2, 3, 1).flatten(0, 2)))
        return self.merge(fine + self.coarse(fine))
