"""RoIPool and RoIAlign (csrc/common/roi_axis.h).

`settings` is nine integers: the output size, the input's shape (-1 if unbounded), whether to
interpolate, `aligned` and `sampling_ratio`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._native import kernels
from ._precision import accumulator_dtype, kernel_ready, widened
from ._registry import operator
from .boxes import is_set, new_fault, raise_unless_finite
from .pairs import listed_pairs, new_tally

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
    tally, fault = new_tally(coords)
    scaled, bounds = _scaled(rois, samples, scale, fault)
    return listed_pairs(
        lambda *lists: kernels(coords).roi_pairs(coords, scaled, bounds, settings, *lists),
        tally,
        lambda: _raise_for_rois(rois, scaled, samples),
        weight_dtype,
    )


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
    fault, settings = new_fault(volume), tuple(settings)
    scaled, _ = _scaled(rois, volume.shape[0], scale, fault)
    if is_set(fault):
        _raise_for_rois(rois, scaled, volume.shape[0])
    ready = kernel_ready(volume)
    out = ready.new_empty(rois.shape[0], volume.shape[1], *settings[:3])
    cells = out.new_empty(out.shape if winners else 0, dtype=torch.int32)
    workspace = _workspace(scaled, settings)
    kernels(volume).roi_dense(ready, scaled, settings, workspace, out, cells if winners else None)
    return out.to(volume.dtype), scaled, cells


def _empty_volume(grad: Tensor, samples: int, settings: Sequence[int], *_: Any) -> Tensor:
    return grad.new_empty(samples, grad.shape[1], *settings[3:6])


@operator(fake=_empty_volume)
def roi_dense_backward(
    grad: Tensor, samples: int, settings: Sequence[int], scaled: Tensor, cells: Tensor
) -> Tensor:
    settings = tuple(settings)
    out = grad.new_zeros(
        samples, grad.shape[1], *settings[3:6], dtype=accumulator_dtype(grad.dtype)
    )
    in_order = grad.is_cuda and torch.are_deterministic_algorithms_enabled()
    kernels(grad).roi_dense_backward(
        kernel_ready(grad), scaled, settings, cells, in_order, _workspace(scaled, settings), out
    )
    return out.to(grad.dtype)


def _workspace(scaled: Tensor, settings: tuple[int, ...]) -> Tensor:
    size = kernels(scaled).roi_dense_workspace_bytes(scaled, settings)
    return scaled.new_empty(size, dtype=torch.uint8)


def _scaled(
    rois: Tensor, samples: int, scale: Sequence[float], fault: Tensor
) -> tuple[Tensor, Tensor]:
    """The RoIs in cells, as float64, and int32 `[K, 8]` bounds on what they read."""
    scaled = rois.new_empty(rois.shape, dtype=torch.float64)
    bounds = rois.new_empty(rois.shape[0], 8, dtype=torch.int32)
    kernels(rois).scale_rois(widened(rois), samples, *scale, scaled, bounds, fault)
    return scaled, bounds


def _raise_for_rois(rois: Tensor, scaled: Tensor, samples: int) -> None:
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
