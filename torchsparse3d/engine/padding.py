"""Keeps torch's own row-wise layers from the padding rows of a captured graph."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..backend.batch_norm import Statistics
from ..geometry.budget import count_of, on_used_rows
from ..nn.functional._batch_norm import batch_norm

# Each row's result is its own, but their parameters' gradients sum over the rows.
_ROWWISE = (F.linear, F.layer_norm, F.rms_norm, F.group_norm, F.prelu, torch.prelu)
SUMS_OVER_ROWS = frozenset((*_ROWWISE, F.batch_norm))


def call_without_padding(func: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    feats = args[0] if args else None
    count = count_of(feats) if isinstance(feats, Tensor) and feats.dim() == 2 else None
    if feats is None or count is None:
        return func(*args, **kwargs)
    if func is F.batch_norm:
        return _batch_norm(count, *args, **kwargs)
    return on_used_rows(lambda used: func(used, *args[1:], **kwargs), feats, count)


def _batch_norm(
    count: Tensor,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    statistics = Statistics(running_mean, running_var, None, momentum, eps, training)
    return batch_norm(input, count, weight, bias, statistics)
