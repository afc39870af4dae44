"""Box geometry (csrc/boxes/box.h): IoU, suppression and points in boxes.

Boxes and points come in one dtype, float32 or float64, and batch indices as int64. Kernels count
the bad values; only if there are any does Python search for the row to name. A CUDA graph that is
being captured cannot wait for that count, and goes unchecked.
"""

import struct
from collections.abc import Sequence
from typing import NoReturn

import torch
from torch import Tensor

from .._eager import is_captured
from ._native import kernels
from ._precision import kernel_ready
from ._registry import operator


def as_dtype(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`Tensor.to` takes microseconds even with nothing to do, and these ops are host-bound."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def bits_of(reals: Sequence[float]) -> tuple[int, ...]:
    """Kernels take lists only of integers."""
    return struct.unpack(f"{len(reals)}q", struct.pack(f"{len(reals)}d", *reals))


def require_waiting(tensor: Tensor, what: str) -> None:
    if is_captured(tensor):
        raise RuntimeError(f"{what} needs a count on the host; it cannot be captured")


def raise_unless_finite(name: str, rows: Tensor) -> None:
    for row in (~rows.isfinite().all(1)).nonzero()[:1, 0].tolist():
        raise ValueError(f"{name} must be finite, but {name}[{row}] is {rows[row].tolist()}")


def raise_if_negative(name: str, batch: Tensor | None) -> None:
    if batch is not None:
        for row in (batch < 0).nonzero()[:1, 0].tolist():
            raise ValueError(f"{name} must not be negative, but {name}[{row}] is {int(batch[row])}")


def raise_for_scene(
    boxes: Tensor, point_batch: Tensor | None, box_batch: Tensor | None
) -> NoReturn:
    raise_unless_finite("boxes", boxes)
    raise_if_negative("point_batch", point_batch)
    raise_if_negative("box_batch", box_batch)
    raise RuntimeError("the boxes or batch indices changed during the call")


def _empty_ious(a: Tensor, b: Tensor, solid: bool, paired: bool) -> tuple[Tensor, Tensor, Tensor]:
    shape = (a.shape[0],) if paired else (a.shape[0], b.shape[0])
    return a.new_empty(shape), a.new_empty(a.shape[0], 8), a.new_empty(b.shape[0], 8)


@operator(fake=_empty_ious)
def box_iou(a: Tensor, b: Tensor, solid: bool, paired: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The IoUs, and the frames of a and b."""
    results = _empty_ious(a, b, solid, paired)
    if kernels(a).box_iou(a.contiguous(), b.contiguous(), solid, paired, *results):
        raise_unless_finite("a", a)
        raise_unless_finite("b", b)
    return results


def _empty_slopes(grad: Tensor, a_frames: Tensor, b_frames: Tensor, solid: bool) -> Tensor:
    return grad.new_empty(2, grad.shape[0], 7)


@operator(fake=_empty_slopes)
def box_iou_backward(grad: Tensor, a_frames: Tensor, b_frames: Tensor, solid: bool) -> Tensor:
    out = _empty_slopes(grad, a_frames, b_frames, solid)
    kernels(grad).box_iou_backward(grad.contiguous(), a_frames, b_frames, solid, out)
    return out


def _empty_kept(
    boxes: Tensor, scores: Tensor, groups: Tensor | None, threshold: float, max_keep: int
) -> Tensor:
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


@operator(fake=_empty_kept)
def nms(
    boxes: Tensor, scores: Tensor, groups: Tensor | None, threshold: float, max_keep: int
) -> Tensor:
    """Seven columns are rotated boxes, and six are axis-aligned ones."""
    require_waiting(boxes, "NMS")
    sorted_scores, order = kernel_ready(scores).sort(descending=True, stable=True)
    kept = torch.empty_like(order)
    count = kernels(boxes).nms(
        boxes.contiguous(), sorted_scores, order, groups, threshold, max_keep, kept
    )
    if count < 0:
        raise_unless_finite("boxes", boxes)
        raise ValueError(f"scores[{int(scores.isnan().nonzero()[0])}] is NaN")
    return kept[:count]


def _empty_owners(
    points: Tensor, boxes: Tensor, point_batch: Tensor | None, box_batch: Tensor | None
) -> Tensor:
    return points.new_empty(points.shape[0], dtype=torch.int64)


@operator(fake=_empty_owners)
def points_in_boxes(
    points: Tensor, boxes: Tensor, point_batch: Tensor | None, box_batch: Tensor | None
) -> Tensor:
    out = _empty_owners(points, boxes, point_batch, box_batch)
    scene = (points.contiguous(), point_batch, boxes.contiguous(), box_batch)
    if kernels(points).points_in_boxes(*scene, boxes.new_empty(boxes.shape[0], 8), out):
        raise_for_scene(boxes, point_batch, box_batch)
    return out
