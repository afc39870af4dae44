"""Segmentation scores."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._checks import INTEGERS, as_int, check_choice, check_same_device, check_tensor

__all__ = ["SegmentationScores", "confusion_matrix", "segmentation_scores"]


class SegmentationScores(NamedTuple):
    """Fractions from 0 to 1.

    Attributes:
        miou: the mean of `iou`; see `absent` in `segmentation_scores`.
        accuracy: the share of the scored points whose label is right.
        iou: `[K]`; NaN for a class that is neither true nor predicted.
    """

    miou: float
    accuracy: float
    iou: Tensor


def confusion_matrix(
    prediction: Tensor, target: Tensor, num_classes: int, *, ignore_index: int = -1
) -> Tensor:
    """Counts points by true and predicted class. Add those of all scans for `segmentation_scores`.

    Args:
        prediction, target: classes `[P]`.
        ignore_index: points with this target are left out.

    Returns:
        int64 `[K, K]`: entry (t, p) counts the points of class t that were predicted as p.

    Example:
        >>> prediction, target = torch.tensor([0, 1, 1]), torch.tensor([0, 0, -1])
        >>> ts3.metrics.confusion_matrix(prediction, target, 2).tolist()
        [[1, 1], [0, 0]]
    """
    check_tensor("prediction", prediction, ("P",), INTEGERS)
    check_tensor("target", target, (prediction.shape[0],), INTEGERS)
    check_same_device(prediction=prediction, target=target)
    classes = as_int("num_classes", num_classes, 1, 2**14)
    counted = target.long() != as_int("ignore_index", ignore_index, -(2**31))
    prediction, target = prediction.long()[counted], target.long()[counted]
    for name, values in (("prediction", prediction), ("target", target)):
        wrong = values[(values < 0) | (values >= classes)]
        if len(wrong):
            raise ValueError(f"{name} must hold classes 0 to {classes - 1}, got {int(wrong[0])}")
    counts = torch.bincount(target * classes + prediction, minlength=classes**2)
    return counts.view(classes, classes)


def segmentation_scores(confusion: Tensor, *, absent: str = "zero") -> SegmentationScores:
    """Mean IoU, accuracy and each class's IoU, TP / (TP + FP + FN), from a confusion matrix.

    Args:
        confusion: `[K, K]`, as `confusion_matrix` gives.
        absent: what a class with no true point does to the mean. "zero" counts it as 0, as the
            SemanticKITTI benchmark does, and "skip" leaves it out.

    Returns:
        `miou`, `accuracy` and `iou` `[K]`, from 0 to 1. With no points they are NaN.
    """
    check_tensor("confusion", confusion, ("K", "K"), INTEGERS)
    check_tensor("confusion", confusion, (confusion.shape[0],) * 2, INTEGERS)
    check_choice("absent", absent, ("zero", "skip"))
    counts = confusion.cpu().double()
    if (counts < 0).any():
        raise ValueError(f"confusion must hold counts, got {int(counts.min())}")
    right, true = counts.diagonal(), counts.sum(1)
    iou = right / (true + counts.sum(0) - right)
    averaged = iou.nan_to_num(0) if absent == "zero" and true.any() else iou[true > 0]
    return SegmentationScores(float(averaged.mean()), float(right.sum() / true.sum()), iou)
