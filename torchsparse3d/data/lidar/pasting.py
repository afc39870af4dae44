"""Copies labelled objects from some scans into others."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._checks import INTEGERS, as_int, check_tensor
from ..._warn import warn
from ...nn import functional as F
from .._folders import NEARLY_NONE
from .augment import check_scan

_GROUND_CELL, _GROUND_CELLS = 2.0, 128  # the ground is known within 128 m of the sensor
_LARGEST_DROP = 0.7


class PastedScan(NamedTuple):
    points: Tensor
    boxes: Tensor
    classes: Tensor


class ObjectBank:
    """The objects of some frames, each with its points, held in memory on the CPU.

    Args:
        frames: with `points`, `boxes` and `classes`, as those of `Kitti` and `SimulatedStreets`.
            Objects of a negative class are left out.
        min_points: so are objects with fewer points.
    """

    def __init__(self, frames: Iterable[Any], *, min_points: int = 5) -> None:
        min_points = as_int("min_points", min_points)
        clouds, boxes, classes = [], [torch.zeros(0, 7)], [torch.zeros(0, dtype=torch.int64)]
        offered = 0
        for frame in frames:
            offered += len(frame.boxes)
            _check_frame(frame.points, frame.boxes, frame.classes)
            owner = F.points_in_boxes(frame.points[:, :3], frame.boxes)
            counts = torch.bincount(owner + 1, minlength=len(frame.boxes) + 1)[1:]
            kept = ((counts >= min_points) & (frame.classes >= 0)).nonzero()[:, 0]
            points, owner = frame.points[owner >= 0], owner[owner >= 0]
            clouds += [points[owner == row] for row in kept.tolist()]
            boxes.append(frame.boxes[kept])
            classes.append(frame.classes[kept].long())
        # One tensor, because thousands of small ones are slow to hand to a loader process.
        self._points = torch.cat(clouds) if clouds else torch.zeros(0, 0)
        self._offsets = torch.tensor([0, *map(len, clouds)]).cumsum(0)
        self._boxes, self._classes = torch.cat(boxes), torch.cat(classes)
        if len(self) < NEARLY_NONE * offered:
            warn(
                f"only {len(self):,} of {offered:,} objects can be pasted: the others have a "
                f"negative class or fewer than {min_points} points in their boxes"
            )

    def __len__(self) -> int:
        return len(self._boxes)

    def paste(
        self,
        points: Tensor,
        boxes: Tensor,
        classes: Tensor,
        quotas: Sequence[int] | None = None,
        *,
        generator: torch.Generator | None = None,
    ) -> PastedScan:
        """Tops class k up towards `quotas[k]` objects; the new boxes come after the scan's own.

        By default the first class has a quota of 20, and every other one 15.
        An object keeps its x and y, and so its point density. It is left out if its footprint
        meets another's, and is set on the lowest point near it if that is within 0.7 m of its
        bottom. The scan's points inside it are removed.
        """
        _check_frame(points, boxes, classes)
        if quotas is None:
            quotas = [20] + [15] * (int(self._classes.max()) if len(self) else 0)
        if not isinstance(quotas, Iterable):
            raise TypeError(f"quotas must be a count for each class, got {quotas!r}")
        if len(self) and points.shape[1] != self._points.shape[1]:
            raise ValueError(
                f"points must have {self._points.shape[1]} columns, got {points.shape[1]}"
            )
        drawn = [torch.zeros(0, dtype=torch.int64)]
        for kind, quota in enumerate(quotas):
            wanted = max(as_int("quotas", quota, 0) - int((classes == kind).sum()), 0)
            rows = (self._classes == kind).nonzero()[:, 0]
            drawn.append(rows[torch.randperm(len(rows), generator=generator)[:wanted]])
        rows = torch.cat(drawn)
        rows = rows[(F.box_iou_bev(self._boxes[rows].to(boxes), boxes) == 0).all(1)]
        rows = rows[F.nms_bev(self._boxes[rows], torch.rand(len(rows), generator=generator), 0.0)]

        new = self._boxes[rows].to(boxes)
        lift = _ground_under(new, points) - (new[:, 2] - new[:, 5] / 2)
        lift = lift.where(lift.abs() <= _LARGEST_DROP, 0)
        new[:, 2] += lift
        parts = [points[F.points_in_boxes(points[:, :3], new) < 0]]
        for row, height in zip(rows.tolist(), lift.tolist()):
            parts.append(
                self._points[self._offsets[row] : self._offsets[row + 1]].to(points, copy=True)
            )
            parts[-1][:, 2] += height
        classes = torch.cat([classes.long(), self._classes[rows]])
        return PastedScan(torch.cat(parts), torch.cat([boxes, new]), classes)


def _check_frame(points: Tensor, boxes: Tensor, classes: Tensor) -> None:
    check_scan(points, boxes)
    check_tensor("classes", classes, (len(boxes),), INTEGERS)
    if not (points.is_cpu and classes.is_cpu):
        raise ValueError(f"pasting needs CPU tensors, got {points.device} and {classes.device}")


def _ground_under(boxes: Tensor, points: Tensor) -> Tensor:
    """The lowest z in the ground cell of each box's centre; inf where that has no point."""

    def cell_of(rows: Tensor) -> Tensor:
        steps = (rows[:, :2] / _GROUND_CELL + _GROUND_CELLS / 2).nan_to_num(0)
        i, j = steps.clamp(0, _GROUND_CELLS - 1).long().unbind(1)
        return i * _GROUND_CELLS + j

    lowest = points.new_full((_GROUND_CELLS**2,), torch.inf)
    lowest.scatter_reduce_(0, cell_of(points), points[:, 2].nan_to_num(torch.inf), "amin")
    return lowest[cell_of(boxes)].to(boxes)
