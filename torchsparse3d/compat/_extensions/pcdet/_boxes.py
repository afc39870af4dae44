"""Boxes as OpenPCDet's kernels take them."""

import torch
from torch import Tensor


def finite(boxes: Tensor) -> Tensor:
    """A box that is not finite becomes one that overlaps and holds nothing.

    An untrained detector's sizes can overflow, and OpenPCDet carries on where our ops would raise.
    """
    boxes = boxes.detach()
    return boxes.where(boxes.isfinite().all(-1, keepdim=True), -1)


def samples_of(padded: Tensor) -> Tensor:
    """The sample of each row of `padded.flatten(0, 1)`."""
    return torch.arange(padded.shape[0], device=padded.device).repeat_interleave(padded.shape[1])
