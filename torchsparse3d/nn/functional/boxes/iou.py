"""Intersection over union of rotated boxes."""

from typing import Any

from torch import Tensor

from ...._checks import check_fits_in_memory, check_same_device, check_tensor
from ....backend import boxes as native
from .._amp import amp_function, wants_grad
from ._arguments import geometry_dtype, refuse_second_derivative


def box_iou_bev(a: Tensor, b: Tensor, *, paired: bool = False) -> Tensor:
    """The IoU of the footprints of boxes `a` `[A, 7]` and `b` `[B, 7]`.

    Returns `[A, B]`, with no gradient. With `paired`, returns `[A]`, the IoU of `a[i]` and `b[i]`,
    differentiable in both. The result is float32, or float64 if either input is. A box with a side
    of 0 or less overlaps nothing.
    """
    return _iou(a, b, False, paired)


def box_iou3d(a: Tensor, b: Tensor, *, paired: bool = False) -> Tensor:
    """As `box_iou_bev`, for the boxes' volumes."""
    return _iou(a, b, True, paired)


def box_intersection_bev(a: Tensor, b: Tensor, *, paired: bool = False) -> Tensor:
    """As `box_iou_bev`, for the area that the footprints share."""
    iou = _iou(a, b, False, paired)
    first, second = (boxes[:, 3].to(iou.dtype) * boxes[:, 4] for boxes in (a, b))
    both = first + second if paired else first.detach()[:, None] + second.detach()
    return both * (iou / (1 + iou))


class _PairedIoU:
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, solid: bool) -> Tensor:
        iou, a_frames, b_frames = native.box_iou(a, b, solid, True)
        ctx.save_for_backward(a_frames, b_frames)
        ctx.solid = solid
        return iou

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        refuse_second_derivative("box IoU")
        a_frames, b_frames = ctx.saved_tensors
        slopes = native.box_iou_backward(grad, a_frames, b_frames, ctx.solid)
        return slopes[0], slopes[1], None


_paired_iou = amp_function(_PairedIoU)


def _iou(a: Tensor, b: Tensor, solid: bool, paired: bool) -> Tensor:
    check_tensor("a", a, ("A", 7))
    check_tensor("b", b, (a.shape[0] if paired else "B", 7))
    check_same_device(a=a, b=b)
    dtype = geometry_dtype(a, b)
    a, b = a.to(dtype), b.to(dtype)
    if not paired:
        check_fits_in_memory("the IoU matrix", a.shape[0] * b.shape[0] * dtype.itemsize, a.device)
    elif wants_grad(a, b):
        return _paired_iou(a, b, solid)
    return native.box_iou(a.detach(), b.detach(), solid, bool(paired))[0]
