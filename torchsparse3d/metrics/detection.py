"""Average precision in the LiDAR frame, for any classes and all around the sensor."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .._checks import INTEGERS, as_int, as_real, check_choice, check_tensor, require_all
from ..nn import functional as F
from ._pairs import pairs_within_frames

__all__ = ["average_precision"]


def average_precision(
    detections: tuple[Tensor, Tensor, Tensor, Tensor],
    targets: tuple[Tensor, Tensor, Tensor],
    num_classes: int,
    *,
    iou: float | Sequence[float] | Tensor = 0.5,
    kind: str = "3d",
    recall_points: int = 40,
) -> Tensor:
    """Each class's average precision, over all the frames of a data set.

    In order of score, each detection takes the free true box of its frame and class that it
    overlaps most, if their IoU is at least `iou`. Equal scores go in the order of their rows.

    Args:
        detections: `Detections`, whose `batch` is the frame.
        targets: `BoxTargets`, likewise. A box of class -1 is background.
        iou: one threshold, or one for each class.
        kind: "3d", or "bev" for the overlap seen from above.
        recall_points: the best precision at or beyond each recall 1/n, 2/n, ..., 1 is averaged.

    Returns:
        float64 `[num_classes]` on the CPU, from 0 to 1, and NaN for a class with no true box.
    """
    classes = as_int("num_classes", num_classes)
    points = as_int("recall_points", recall_points)
    check_choice("kind", kind, ("3d", "bev"))
    least = _thresholds(iou, classes)
    if len(detections) != 4 or len(targets) != 3:
        raise TypeError("average_precision takes Detections first, and then BoxTargets")
    boxes, scores, kinds, frames = detections
    boxes, kinds, frames = _checked("detections", (boxes, kinds, frames), range(classes))
    true_boxes, true_kinds, true_frames = _checked("targets", targets, range(-1, classes))
    check_tensor("detections.scores", scores, (len(boxes),))
    scores = scores.detach().cpu()
    require_all("detections.scores", scores, ~scores.isnan(), "a number")

    ap = torch.full((classes,), math.nan, dtype=torch.float64)
    by_score = scores.argsort(descending=True, stable=True)
    for number in true_kinds[true_kinds >= 0].unique().tolist():
        found, true = by_score[kinds[by_score] == number], true_kinds == number
        sides = boxes[found], frames[found], true_boxes[true], true_frames[true]
        ap[number] = _area(_hits(*sides, least[number], kind), int(true.sum()), points)
    return ap


def _thresholds(iou: float | Sequence[float] | Tensor, classes: int) -> list[float]:
    values = np.asarray(iou.cpu() if isinstance(iou, Tensor) else iou)
    if values.shape not in ((), (classes,)):
        raise ValueError(f"iou must be one number, or {classes} of them, got {iou!r}")
    return [as_real("iou", value, 0, 1) for value in np.broadcast_to(values, classes).tolist()]


def _checked(name: str, rows: Sequence[Tensor], classes: range) -> tuple[Tensor, Tensor, Tensor]:
    boxes, kinds, frames = rows
    check_tensor(f"{name}.boxes", boxes, ("M", 7))
    check_tensor(f"{name}.classes", kinds, (len(boxes),), INTEGERS)
    check_tensor(f"{name}.batch", frames, (len(boxes),), INTEGERS)
    boxes, kinds = boxes.detach().cpu().double(), kinds.cpu().long()
    sound = boxes.isfinite().all(1) & (boxes[:, 3:6] >= 0).all(1)
    require_all(f"{name}.boxes", boxes, sound, "finite, with no negative size")
    known = (kinds >= classes[0]) & (kinds <= classes[-1])
    require_all(f"{name}.classes", kinds, known, f"from {classes[0]} to {classes[-1]}")
    return boxes, kinds, frames.cpu().long()


def _hits(
    boxes: Tensor, frames: Tensor, true_boxes: Tensor, true_frames: Tensor, least: float, kind: str
) -> np.ndarray:
    """Whether each detection finds a true box. They come best first."""
    overlap_of = F.box_iou3d if kind == "3d" else F.box_iou_bev
    by_frame = np.argsort(frames.numpy())
    matches: list[tuple[int, float, int]] = []
    for true, place in pairs_within_frames(true_frames.numpy(), frames.numpy()[by_frame]):
        found = by_frame[place]
        overlap = overlap_of(boxes[found], true_boxes[true], paired=True).numpy()
        close = (overlap >= least - 1e-9) & (overlap > 0)  # equal boxes may round to under 1
        matches += zip(found[close].tolist(), (-overlap[close]).tolist(), true[close].tolist())
    hits, taken = np.zeros(len(boxes), bool), set()
    for detection, _, target in sorted(matches):
        if not hits[detection] and target not in taken:
            hits[detection] = True
            taken.add(target)
    return hits


def _area(hits: np.ndarray, total: int, points: int) -> float:
    right = hits.cumsum()
    precision = np.append(right / np.arange(1, len(hits) + 1), 0)
    best_beyond = np.maximum.accumulate(precision[::-1])[::-1]
    # In whole numbers, so that a recall of exactly k/n counts.
    reached = np.searchsorted(right * points, np.arange(1, points + 1) * total)
    return float(best_beyond[reached].mean())
