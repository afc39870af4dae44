"""What a detector's heads compute between their layers (csrc/boxes/detection.cpp).

The tensors of a call have one dtype, float32 or float64.
"""

from typing import Any

from torch import Tensor

from ._native import kernels
from ._registry import operator


def _empty_detections(outputs: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return outputs.new_empty(outputs.shape[0], 7), outputs.new_empty(outputs.shape[0])


@operator(fake=_empty_detections)
def decode_detections(
    outputs: Tensor, anchors: Tensor, anchor_scores: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    out = _empty_detections(outputs)
    earlier = None if anchor_scores is None else anchor_scores.contiguous()
    inputs = (outputs.contiguous(), anchors.contiguous(), earlier)
    kernels(outputs).decode_detections(*inputs, scale, *out)
    return out


def _empty_geometry(means: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
    return means.new_empty(*means.shape[:4], 7), means.new_empty(means.shape[0], 3)


@operator(fake=_empty_geometry)
def roi_geometry(means: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """From each bin's mean (x, y, z, 1), or zeros, `[R, X, Y, Z, 4]`. Channels stay last."""
    out = _empty_geometry(means, boxes)
    shape = tuple(means.shape[1:4])
    kernels(means).roi_geometry(means.contiguous(), boxes.contiguous(), shape, *out)
    return out
