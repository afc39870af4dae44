"""Sums and maxima over lists of rows (csrc/index/segment.cpp)."""

from typing import Any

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
    kernels(values).segment_max(kernel_ready(values), members.contiguous(), offsets, out)
    return out


def _empty_maxima(values: Tensor, members: Tensor) -> Tensor:
    return values.new_empty(members.shape[0], values.shape[1])


@operator(fake=_empty_maxima)
def segment_max(values: Tensor, members: Tensor) -> Tensor:
    ready = kernel_ready(values)
    out = _empty_maxima(ready, members)
    kernels(values).segment_max(ready, members.contiguous(), None, out)
    return out.to(values.dtype)


def _empty_integers(values: Tensor, *_: Any) -> Tensor:
    return values.new_empty(values.shape, dtype=torch.int64)


# These checks are operators so that the compiler can keep them inside a graph.
@operator(fake=_empty_integers)
def checked_rows(coords: Tensor, voxels: int) -> Tensor:
    if coords.numel() and (highest := int(coords.max())) >= voxels:
        raise ValueError(f"coords holds row {highest}, but there are only {voxels} voxels")
    return _empty_integers(coords).copy_(coords)


@operator(fake=_empty_integers)
def checked_counts(counts: Tensor) -> Tensor:
    if counts.numel() and (lowest := int(counts.min())) < 0:
        raise ValueError(f"counts must not be negative, got {lowest}")
    return _empty_integers(counts).copy_(counts)
