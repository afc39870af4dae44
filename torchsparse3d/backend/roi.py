"""RoIPool and RoIAlign (csrc/boxes/roi_axis.h).

`settings` is nine integers: the output size, the input's shape (-1 if unbounded), whether to
interpolate, `aligned` and `sampling_ratio`.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from ._native import kernels
from ._precision import accumulator_dtype, kernel_ready
from ._registry import operator
from .boxes import as_dtype, raise_unless_finite
from .pairs import listed_pairs

_FARTHEST_CORNER = 2.0**40


def roi_pairs(
    coords: Tensor,
    rois: Tensor,
    samples: int,
    scale: Sequence[float],
    settings: tuple[int, ...],
    weight_dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Each of the CPU or CUDA `coords` with the bins that read it."""
    scaled = rois.new_empty(rois.shape, dtype=torch.float64)
    in_float64 = weight_dtype == torch.float64
    arguments = (coords, kernel_ready(rois), samples, *scale, scaled, settings, in_float64)
    lists = listed_pairs(kernels(coords).roi_pairs, arguments, rois.shape[0], weight_dtype)
    if lists is None:
        _raise_for_rois(rois, scaled, samples)
    return lists


def _empty_pooled(
    volume: Tensor, rois: Tensor, scale: Sequence[float], settings: Sequence[int], winners: bool
) -> tuple[Tensor, Tensor, Tensor]:
    shape = (rois.shape[0], volume.shape[1], *settings[:3])
    return (
        volume.new_empty(shape),
        rois.new_empty(rois.shape, dtype=torch.float64),
        volume.new_empty(shape if winners else 0, dtype=torch.int32),
    )


@operator(fake=_empty_pooled)
def roi_dense(
    volume: Tensor, rois: Tensor, scale: Sequence[float], settings: Sequence[int], winners: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The pooled volume, the scaled RoIs and, if asked for, the cell of each maximum."""
    ready, settings = kernel_ready(volume), tuple(settings)
    out, scaled, cells = _empty_pooled(ready, rois, scale, settings, winners)
    arguments = (ready, kernel_ready(rois), *scale, settings)
    results = (scaled, out, cells if winners else None)
    if kernels(volume).roi_dense(*arguments, *results):
        _raise_for_rois(rois, scaled, volume.shape[0])
    return as_dtype(out, volume.dtype), scaled, cells


def _empty_volume(grad: Tensor, samples: int, settings: Sequence[int], *_: Any) -> Tensor:
    return grad.new_empty(samples, grad.shape[1], *settings[3:6])


@operator(fake=_empty_volume)
def roi_dense_backward(
    grad: Tensor, samples: int, settings: Sequence[int], scaled: Tensor, cells: Tensor
) -> Tensor:
    settings = tuple(settings)
    out = grad.new_empty(
        (samples, grad.shape[1], *settings[3:6]), dtype=accumulator_dtype(grad.dtype)
    )
    in_order = grad.is_cuda and torch.are_deterministic_algorithms_enabled()
    kernels(grad).roi_dense_backward(kernel_ready(grad), scaled, settings, cells, in_order, out)
    return as_dtype(out, grad.dtype)


def _raise_for_rois(rois: Tensor, scaled: Tensor, samples: int) -> NoReturn:
    raise_unless_finite("rois", rois)
    batch = scaled[:, 0]
    for row in ((batch < 0) | (batch >= samples) | (batch != batch.floor())).nonzero()[:1, 0]:
        raise ValueError(
            f"rois[{int(row)}] has batch index {float(batch[row]):g}, but it must be a whole "
            f"number, at least 0 and below the batch size {samples}"
        )
    row = (scaled.abs() > _FARTHEST_CORNER).nonzero()[0, 0]
    raise ValueError(
        f"rois[{int(row)}] is {rois[row].tolist()}, over 2^40 cells from the origin once scaled"
    )
