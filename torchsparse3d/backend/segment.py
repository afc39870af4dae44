"""Sums and maxima over lists of rows (csrc/portable/segment.cpp)."""

import torch
from torch import Tensor

from ._native import kernels
from ._precision import accumulator_dtype, kernel_ready
from ._registry import operator


def _empty_sums(
    values: Tensor,
    members: Tensor,
    offsets: Tensor | None,
    weights: Tensor | None,
    divisors: Tensor | None,
    segments: int,
    dtype: torch.dtype,
) -> Tensor:
    return values.new_empty(segments, values.shape[1], dtype=dtype)


@operator(fake=_empty_sums)
def segment_sum(
    values: Tensor,
    members: Tensor,
    offsets: Tensor | None,
    weights: Tensor | None,
    divisors: Tensor | None,
    segments: int,
    dtype: torch.dtype,
) -> Tensor:
    values = kernel_ready(values)
    written = dtype if dtype == values.dtype else accumulator_dtype(values.dtype)
    out = values.new_empty(segments, values.shape[1], dtype=written)
    kernels(values).segment_sum(values, members.contiguous(), offsets, weights, divisors, out)
    return out.to(dtype)


def _empty_rows(values: Tensor, members: Tensor, offsets: Tensor | None, segments: int) -> Tensor:
    return members.new_empty(segments, values.shape[1])


@operator(fake=_empty_rows)
def segment_argmax(
    values: Tensor, members: Tensor, offsets: Tensor | None, segments: int
) -> Tensor:
    out = _empty_rows(values, members, offsets, segments)
    kernels(values).segment_argmax(kernel_ready(values), members.contiguous(), offsets, out)
    return out
