"""`roipoint_pool3d_cuda`."""

import torch
from torch import Tensor

from ....nn import functional as F
from ._boxes import finite, samples_of

__all__ = ["forward"]


@torch.no_grad()
def forward(xyz: Tensor, boxes: Tensor, feats: Tensor, pooled: Tensor, empty: Tensor) -> int:
    """`[B, P, 3]`, `[B, R, 7]` and `[B, P, C]` give `[B, R, S, 3 + C]` and `[B, R]`."""
    found = F.roipoint_pool3d(
        xyz.flatten(0, 1),
        feats.flatten(0, 1),
        finite(boxes).flatten(0, 1),
        pooled.shape[2],
        point_batch=samples_of(xyz),
        box_batch=samples_of(boxes),
    )
    rows = pooled.flatten(0, 1)
    rows[..., :3], rows[..., 3:] = found.points, found.feats
    empty.copy_(found.empty.view_as(empty))
    return 1
