"""Differentiable pooling over a list of (source row, target bin) pairs."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ...._checks import Size3, Triple, as_triple, check_fits_in_memory
from ....backend import pairs as native
from .._amp import amp_function, refuse_second_derivative, wants_grad
from ._arguments import detached


class Pairs(NamedTuple):
    offsets: Tensor  # int64 [sources + 1]: where each source's pairs start
    targets: Tensor  # int32 [M]
    sources: Tensor  # int32 [M]
    weights: Tensor | None = None  # [M], for a weighted sum
    coords: Tensor | None = None  # int32 [sources, 4], to settle equal maxima in axis order


def checked_bins(name: str, value: Size3, rois: int) -> Triple:
    sizes = as_triple(name, value, 1, 1024)
    if rois * math.prod(sizes) >= 2**31:
        raise ValueError(f"{rois:,} RoIs of {name} {sizes} are over the limit of 2^31 - 1 bins")
    return sizes


def check_output_fits(feats: Tensor, shape: Sequence[int]) -> None:
    size = math.prod(shape) * feats.shape[1] * feats.element_size()
    check_fits_in_memory("the pooled features", size, feats.device)


def pool_pairs(feats: Tensor, pairs: Pairs, shape: tuple[int, ...], reduction: int) -> Tensor:
    """`[sources, C]` to `[shape[0], C, *shape[1:]]`. The targets number the bins of `shape`."""
    if wants_grad(feats):
        return _pool(feats, pairs, shape, reduction)
    return native.pool_pairs(detached(feats), *pairs[1:], shape, reduction, False)[0]


class _PoolPairs:
    @staticmethod
    def forward(ctx: Any, feats: Tensor, pairs: Pairs, shape: Any, reduction: int) -> Tensor:
        out, shares = native.pool_pairs(feats, *pairs[1:], shape, reduction, True)
        shares = shares if pairs.weights is None else pairs.weights
        ctx.save_for_backward(pairs.offsets, pairs.targets, shares)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        refuse_second_derivative("RoI pooling")
        return native.pool_pairs_backward(grad, *ctx.saved_tensors), None, None, None


_pool = amp_function(_PoolPairs)
