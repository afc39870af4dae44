"""The frames that a detector trains on, and the settings that follow from them."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._warn import warn
from ..data import BoxFolder, ObjectBank, augment_scan
from ..data._folders import NEARLY_NONE
from ..nn import functional as F
from ._clouds import FARTHEST_MEDIAN
from ._loading import Items, parts_of, sampled, source_of

_TALLEST_OBJECT = 50.0  # metres; boxes that are usually larger are in other units


class Frame(NamedTuple):
    points: Tensor
    boxes: Tensor
    classes: Tensor


def frame_of(item: object) -> Frame:
    points, boxes, classes = map(torch.as_tensor, parts_of(item, *Frame._fields))
    return Frame(points.float(), boxes.float() if len(boxes) else torch.zeros(0, 7), classes.long())


class Augmentation:
    """Pastes objects, and mirrors, turns and scales as far as that keeps them in range."""

    def __init__(self, point_range: Sequence[float], bank: ObjectBank | None, classes: int) -> None:
        # Where the sensor is along each axis, from -1 at the range's low end to 1 at its high end.
        x, y = (
            (point_range[k] + point_range[k + 3]) / (point_range[k] - point_range[k + 3])
            for k in (0, 1)
        )
        self.mirror, self.all_around = abs(y) < 0.5, max(abs(x), abs(y)) < 0.5
        self.bank = bank
        self.quotas = (20, 15, 15)[:classes] if classes <= 3 else [max(50 // classes, 2)] * classes

    def __call__(self, item: object) -> Frame:
        frame = frame_of(item)
        if self.bank is not None:
            frame = Frame(*self.bank.paste(*frame, self.quotas))
        turn = math.pi / 4 if self.mirror else math.pi / 16
        points, boxes = augment_scan(frame.points, frame.boxes, mirror=self.mirror, rotation=turn)
        if self.all_around and torch.rand(()) < 0.5:
            points[:, :2] *= -1
            boxes[:, :2] *= -1
            boxes[:, 6] = boxes[:, 6] % math.tau - math.pi
        return Frame(points, boxes, frame.classes)


def boxes_of(data: Items, most: int) -> Iterable[tuple[Tensor, Tensor]]:
    """Each frame's boxes and classes; of at most `most` frames, if their scans must be read."""
    if isinstance(data, BoxFolder):
        return map(data._boxes, range(len(data)))
    return (frame_of(item)[1:] for item in sampled(data, most))


def anchors_of(boxes: Tensor, classes: Tensor, count: int) -> list[list[float]]:
    """Each class's median (z, dx, dy, dz); that of all boxes for a class that has none."""
    own = (boxes[classes == k] if (classes == k).any() else boxes for k in range(count))
    return [[round(value, 3) for value in rows[:, 2:6].median(0).values.tolist()] for rows in own]


def range_of(boxes: Tensor) -> list[float]:
    """Holds the boxes, but for a few strays, with some of their surroundings."""
    if (size := float(boxes[:, 3:6].amax(1).median())) > _TALLEST_OBJECT:
        raise ValueError(f"boxes must be in metres, but a usual one is {size:,.0f} long")
    if (distance := float(boxes[:, :3].median(0).values.norm())) > 5 * FARTHEST_MEDIAN:
        raise ValueError(
            f"boxes must be in the sensor's frame, but lie {distance:,.0f} m from the origin"
        )
    corners = F.box_corners(boxes).double()
    low, high = corners.amin(1).quantile(0.002, 0), corners.amax(1).quantile(0.998, 0)
    margin = torch.tensor([size / 2, size / 2, (high[2] - low[2]) / 5])
    low, high = low - margin, high + margin
    for axis in (0, 1):  # mirrored frames need as much room on the other side
        if min(-low[axis], high[axis]) > max(-low[axis], high[axis]) / 3:
            high[axis] = max(-low[axis], high[axis])
            low[axis] = -high[axis]
    return [*((10 * low).floor() / 10).tolist(), *((10 * high).ceil() / 10).tolist()]


def check_frames(data: Items, class_names: Sequence[str], point_range: Sequence[float]) -> None:
    """Refuses frames that would teach nothing."""
    low, high = torch.tensor(point_range).view(2, 3)
    counts = torch.zeros(len(class_names) + 1, dtype=torch.int64)
    within = 0
    for boxes, classes in boxes_of(data, 16):
        if len(wrong := classes[(classes < -1) | (classes >= len(class_names))]):
            raise ValueError(f"classes must be from -1 to {len(class_names) - 1}, got {wrong[0]}")
        counts += torch.bincount(classes + 1, minlength=len(counts))
        within += int(((boxes[:, :3] >= low) & (boxes[:, :3] < high))[classes >= 0].all(1).sum())
    total = int(counts[1:].sum())
    if not total and not any((own >= 0).any() for _, own in boxes_of(data, 1000)):
        found = getattr(source_of(data), "_classes_found", lambda: "none")()
        raise ValueError(
            f"no training box is a {' or '.join(class_names)}. The classes found are: {found}; "
            "--classes chooses among them"
        )
    if within < NEARLY_NONE * total:
        raise ValueError(f"only {within} of {total} boxes lie in the range {tuple(point_range)}")
    if isinstance(data, BoxFolder):
        for name in (name for name, count in zip(class_names, counts[1:]) if not count):
            warn(f"no training frame has a box of the class {name}")
    filled = offered = 0
    for points, boxes, _ in map(frame_of, sampled(data, 16)):
        owners = F.points_in_boxes(points[:, :3], boxes)
        filled, offered = filled + len(owners[owners >= 0].unique()), offered + len(boxes)
    if filled < NEARLY_NONE * offered:
        raise ValueError(
            f"only {filled} of {offered} boxes hold a point: boxes and points must be in one frame "
            "and one unit, and a box's position is its centre"
        )
