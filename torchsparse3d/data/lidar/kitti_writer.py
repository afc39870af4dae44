"""Writes LiDAR boxes as KITTI's result and label files."""

import math
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ..._checks import INTEGERS, check_tensor, require_all
from ...nn import functional as F
from .calibration import KittiCalibration, as_array, camera_angles, transformed, wrapped
from .kitti import CLASS_NAMES, checked_names

_NEAREST_DEPTH = 0.05  # a corner behind the camera is moved here, or it would project mirrored


def write_kitti_results(
    path: str | os.PathLike[str],
    boxes: Tensor,
    scores: Tensor,
    classes: Tensor,
    calibration: KittiCalibration,
    *,
    class_names: Sequence[str] = CLASS_NAMES,
) -> None:
    """A frame's detections, for `kitti_ap` or KITTI's server. With none, the file is empty.

    Args:
        boxes: `[R, 7]`, in the LiDAR frame. One that is wholly outside the image gets an empty
            image box, so the benchmark ignores it.
        scores: `[R]`.
        classes: `[R]`, indices into `class_names`.
    """
    names, fields, _ = _camera_fields(boxes, classes, calibration, class_names)
    check_tensor("scores", scores, (len(names),))
    _check_finite("scores", scores[:, None])
    # Rounding would make ties of close scores, and ties change AP.
    digits = 17 if scores.dtype == torch.float64 else 9
    rows = zip(names, fields, scores.tolist())
    _write(path, [f"{name} -1 -1 {text} {score:.{digits}g}" for name, text, score in rows])


def write_kitti_labels(
    path: str | os.PathLike[str],
    boxes: Tensor,
    classes: Tensor,
    calibration: KittiCalibration,
    *,
    occlusion: Tensor | None = None,
    class_names: Sequence[str] = CLASS_NAMES,
) -> None:
    """One frame's true boxes, so that `kitti_ap` can score other data by KITTI's rules.

    Truncation is the share of a box's projection that lies outside the image.

    Args:
        boxes: `[M, 7]`, in the LiDAR frame.
        classes: `[M]`, indices into `class_names`.
        occlusion: `[M]`, from 0 (fully visible, the default) to 3.
    """
    names, fields, truncation = _camera_fields(boxes, classes, calibration, class_names)
    occlusion = torch.zeros_like(classes) if occlusion is None else occlusion
    check_tensor("occlusion", occlusion, (len(names),), INTEGERS)
    _check_range("occlusion", occlusion, 3)
    rows = zip(names, truncation, occlusion.tolist(), fields)
    _write(path, [f"{name} {cut:.2f} {hidden} {text}" for name, cut, hidden, text in rows])


def _camera_fields(
    boxes: Tensor, classes: Tensor, calibration: KittiCalibration, class_names: Sequence[str]
) -> tuple[list[str], list[str], np.ndarray]:
    """Each box's class name, its fields from alpha to rotation_y, and its truncation."""
    check_tensor("boxes", boxes, ("R", 7))
    check_tensor("classes", classes, (len(boxes),), INTEGERS)
    if not isinstance(calibration, KittiCalibration):
        raise TypeError(f"calibration must be a KittiCalibration, got {type(calibration).__name__}")
    class_names = checked_names(class_names)
    _check_range("classes", classes, len(class_names) - 1)
    if any(len(name.split()) != 1 for name in class_names):
        raise ValueError(f"class_names must be single words, got {class_names!r}")
    _check_finite("boxes", boxes)
    values = as_array(boxes)
    for row in np.flatnonzero((values[:, 3:6] < 0).any(1))[:1]:
        raise ValueError(f"boxes[{row}] must have no negative size, got {values[row].tolist()}")
    x, y, z, length, width, height, heading = values.T
    bottom = transformed(calibration.lidar_to_camera, np.column_stack([x, y, z - height / 2]))
    rotation = camera_angles(calibration, np.cos(heading), np.sin(heading))

    corners = transformed(
        calibration.lidar_to_camera, F.box_corners(torch.from_numpy(values)).numpy()
    )
    in_front = corners[..., 2].max(1) > _NEAREST_DEPTH
    corners[..., 2] = corners[..., 2].clip(_NEAREST_DEPTH)
    pixels = transformed(calibration.projection, corners)
    pixels = pixels[..., :2] / pixels[..., 2:]
    whole = np.stack([pixels.min(1), pixels.max(1)], 1)
    shown = whole.clip(0, np.array(calibration.image_size) - 1)
    whole_area, shown_area = ((ends[:, 1] - ends[:, 0]).prod(1) for ends in (whole, shown))
    visible = in_front & (shown_area > 0)
    image_boxes = np.where(visible[:, None], shown.reshape(-1, 4), 0)

    alpha = wrapped(rotation - camera_angles(calibration, x, y) - math.pi / 2)
    table = np.column_stack([alpha, image_boxes, height, width, length, bottom, rotation])
    return (
        [class_names[number] for number in classes.tolist()],
        [" ".join(f"{value:.4f}" for value in row) for row in table.tolist()],
        1 - visible * shown_area / whole_area.clip(1e-9),
    )


def _check_range(name: str, numbers: Tensor, highest: int) -> None:
    numbers = numbers.cpu().long()
    require_all(name, numbers, (numbers >= 0) & (numbers <= highest), f"from 0 to {highest}")


def _check_finite(name: str, rows: Tensor) -> None:
    rows = rows.cpu()
    require_all(name, rows, rows.isfinite().all(1), "finite")


def _write(path: str | os.PathLike[str], lines: list[str]) -> None:
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(line + "\n" for line in lines), encoding="utf-8")
