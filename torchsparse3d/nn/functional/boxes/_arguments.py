"""Checks and conversions that the ops on boxes share."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...._checks import INTEGERS, check_same_device, check_tensor
from ....backend.boxes import as_dtype


def geometry_dtype(first: Tensor, second: Tensor) -> torch.dtype:
    wide = first.dtype == torch.float64 or second.dtype == torch.float64
    return torch.float64 if wide else torch.float32


def detached(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor.requires_grad else tensor


def as_labels(name: str, labels: Tensor | None, rows: int) -> Tensor | None:
    """One integer a row, as contiguous int64."""
    if labels is None:
        return None
    check_tensor(name, labels, (rows,), INTEGERS)
    return as_dtype(labels, torch.int64).contiguous()


def check_box_rows(name: str, boxes: Any) -> None:
    """`[..., 7]`."""
    leading = max(boxes.dim() - 1, 0) if isinstance(boxes, Tensor) else 0
    check_tensor(name, boxes, (*"N" * leading, 7))


class Scene(NamedTuple):
    """Points and boxes as the backend takes them."""

    points: Tensor
    boxes: Tensor
    point_batch: Tensor | None
    box_batch: Tensor | None


def checked_scene(
    points: Tensor, boxes: Tensor, point_batch: Tensor | None, box_batch: Tensor | None
) -> Scene:
    check_tensor("points", points, ("P", 3))
    check_tensor("boxes", boxes, ("R", 7))
    if (point_batch is None) != (box_batch is None):
        given = "box_batch" if point_batch is None else "point_batch"
        raise ValueError(f"point_batch and box_batch must be given together, got only {given}")
    point_batch = as_labels("point_batch", point_batch, points.shape[0])
    box_batch = as_labels("box_batch", box_batch, boxes.shape[0])
    check_same_device(points=points, boxes=boxes, point_batch=point_batch, box_batch=box_batch)
    dtype = geometry_dtype(points, boxes)
    points, boxes = as_dtype(detached(points), dtype), as_dtype(detached(boxes), dtype)
    return Scene(points, boxes, point_batch, box_batch)
