"""Vectors in the axes of boxes, for training."""

import torch
from torch import Tensor


def axes_of(heading: Tensor) -> Tensor:
    """`[R, 3, 3]`, whose rows point along, across and up each box."""
    cos, sin, zero = heading.cos(), heading.sin(), torch.zeros_like(heading)
    return torch.stack([cos, sin, zero, -sin, cos, zero, zero, zero, zero + 1], 1).view(-1, 3, 3)


def along(axes: Tensor, vectors: Tensor) -> Tensor:
    """The components of `vectors` `[..., 3]`. Autocast and TF32 would round a matrix product."""
    return (axes * vectors.unsqueeze(-2)).sum(-1)
