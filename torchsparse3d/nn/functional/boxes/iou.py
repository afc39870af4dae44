"""Intersection over union of rotated boxes."""

from typing import Any

from torch import Tensor

from ...._checks import check_fits_in_memory, check_same_device, check_tensor
from ....backend import boxes as native
from .._amp import amp_function, refuse_second_derivative, wants_grad
from ._arguments import geometry_dtype


def box_iou_bev(a: Tensor, b: Tensor, *, paired: bool = False) -> Tensor:
    """The IoU of boxes' footprints. A box with a side of 0 or less overlaps nothing.

    Args:
        a, b: `[A, 7]` and `[B, 7]`.
        paired: compares only `a[i]` with `b[i]`.

    Returns:
        `[A, B]` with no gradient, or if paired `[A]`, differentiable in both. It is float32, or
        float64 if either input is.

    Example:
        >>> a, b = torch.tensor([[0.0, 0, 0, 4, 2, 1, 0]]), torch.tensor([[0.0, 0, 0, 2, 2, 1, 0]])
        >>> F.box_iou_bev(a, b).tolist()
        [[0.5]]
    """
    return _iou(a, b, False, paired)


def box_iou3d(a: Tensor, b: Tensor, *, paired: bool = False) -> Tensor:
    """The IoU of boxes' volumes.

    Args:
        a, b, paired: as for `box_iou_bev`.

    Returns:
        `[A, B]`, or if paired `[A]`, as from `box_iou_bev`.
    """
    return _iou(a, b, True, paired)


def box_intersection_bev(a: Tensor, b: Tensor, *, paired: bool = False) -> Tensor:
    """The area that boxes' footprints share.

    Args:
        a, b, paired: as for `box_iou_bev`.

    Returns:
        `[A, B]`, or if paired `[A]`, as from `box_iou_bev`.
    """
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
