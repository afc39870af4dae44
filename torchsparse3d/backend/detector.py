"""The detector's arithmetic between its layers, in float32 and without gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._native import kernels
from ._registry import operator


def _empty_refined(outputs: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return outputs.new_empty(outputs.shape[0], 7), outputs.new_empty(outputs.shape[0])


def _empty_proposals(codes: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    classes = codes.new_empty(codes.shape[0], dtype=torch.int64)
    return *_empty_refined(codes), classes, torch.empty_like(classes)


@operator(fake=_empty_proposals)
def proposal_boxes(
    codes: Tensor,
    logits: Tensor,
    slots: Tensor,
    anchors: Tensor,
    grid: Tensor,
    shape: Sequence[int],
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Boxes, scores, classes and samples, at flat `slots` of a map `[B, *shape, classes]`."""
    out = _empty_proposals(codes)
    inputs = (codes.contiguous(), logits.contiguous(), slots.contiguous(), anchors, grid)
    kernels(codes).proposal_boxes(*inputs, tuple(shape), *out)
    return out


def _empty_description(
    means: Tensor, rois: Tensor, classes: Tensor, num_classes: int
) -> tuple[Tensor, Tensor]:
    return means.new_empty(*means.shape[:4], 8), means.new_empty(means.shape[0], 6 + num_classes)


@operator(fake=_empty_description)
def describe_rois(
    means: Tensor, rois: Tensor, classes: Tensor, num_classes: int
) -> tuple[Tensor, Tensor]:
    """Features of about unit size, from each bin's mean (x, y, z, 1) `[R, X, Y, Z, 4]`.

    A bin gets its mean's offset from the bin's centre and from the RoI's, along the RoI's axes, and
    two ones; 0 if it is empty. A RoI gets the line of sight in those axes, which decides the faces
    that can be seen, then its distance, size and class.
    """
    out = _empty_description(means, rois, classes, num_classes)
    inputs = (means.contiguous(), rois.contiguous(), classes.contiguous())
    kernels(means).describe_rois(*inputs, tuple(means.shape[1:4]), *out)
    return out


@operator(fake=_empty_refined)
def refined_boxes(
    outputs: Tensor, rois: Tensor, scores: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """Boxes and scores, from residuals in each RoI's own axes, over `scale`, and a logit."""
    out = _empty_refined(outputs)
    inputs = (outputs.contiguous(), rois.contiguous(), scores.contiguous())
    kernels(outputs).refined_boxes(*inputs, scale, *out)
    return out
