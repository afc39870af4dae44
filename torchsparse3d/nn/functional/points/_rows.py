"""Reading the rows of a padded batch by index."""

import math

import torch
from torch import Tensor

from .._links import Links


def gather_rows(values: Tensor, indices: Tensor) -> Tensor:
    """`[B, N, C]` at `[B, ...]` gives `[B, ..., C]`, with 0 for a negative index."""
    flat = indices.reshape(indices.shape[0], math.prod(list(indices.shape[1:])), 1)
    return weighted_rows(values, flat, None).view(*indices.shape, values.shape[2])


def weighted_rows(values: Tensor, indices: Tensor, weights: Tensor | None) -> Tensor:
    """`[B, Q, C]`: sums over the last dimension of `indices` and `weights`, both `[B, Q, K]`."""
    count, size, channels = values.shape
    starts = torch.arange(count, device=indices.device)[:, None, None] * size
    members = torch.where(indices >= 0, indices + starts, -1).flatten(0, 1)
    links = Links(members, count * size, None if weights is None else weights.flatten(0, 1))
    return links.gather(values.flatten(0, 1)).view(count, indices.shape[1], channels)
