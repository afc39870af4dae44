"""The boxes that the detector's parts pass to each other."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._checks import INTEGERS, check_same_device, check_tensor
from ...nn import functional as F

_LARGEST_LOG_RATIO = 3.0


class Detections(NamedTuple):
    """The boxes of a whole batch."""

    boxes: Tensor  # [R, 7]
    scores: Tensor  # [R], from 0 to 1
    classes: Tensor  # int64 [R]
    batch: Tensor  # int64 [R], each box's sample

    def select(self, rows: Tensor) -> "Detections":
        """By indices or by a mask: `found.select(found.batch == 0)`."""
        if rows.dtype == torch.bool:
            rows = rows.nonzero()[:, 0]
        return Detections(*(field[rows] for field in self))


class BoxTargets(NamedTuple):
    """The true boxes of a whole batch."""

    boxes: Tensor  # [M, 7]
    classes: Tensor  # [M]; a box of class -1 is background
    batch: Tensor  # [M], each box's sample


class _CheckedTargets(BoxTargets):
    """Passed from the detector to its heads, which then need not wait for the GPU to check them."""


def check_detections(name: str, found: Detections) -> None:
    if not isinstance(found, Detections):
        raise TypeError(f"{name} must be Detections, got {type(found).__name__}")
    check_tensor(f"{name}.boxes", found.boxes, ("R", 7))
    check_tensor(f"{name}.scores", found.scores, (len(found.boxes),))
    check_tensor(f"{name}.classes", found.classes, (len(found.boxes),), INTEGERS)
    check_tensor(f"{name}.batch", found.batch, (len(found.boxes),), INTEGERS)


def checked_targets(targets: BoxTargets, classes: int, samples: int, feats: Tensor) -> BoxTargets:
    if isinstance(targets, _CheckedTargets):
        return targets
    if not isinstance(targets, BoxTargets):
        raise TypeError(f"targets must be BoxTargets, got {type(targets).__name__}")
    boxes, kinds, batch = targets
    check_tensor("targets.boxes", boxes, ("M", 7))
    check_tensor("targets.classes", kinds, (len(boxes),), INTEGERS)
    check_tensor("targets.batch", batch, (len(boxes),), INTEGERS)
    check_same_device(input=feats, **{f"targets.{k}": v for k, v in targets._asdict().items()})
    kinds, batch = kinds.long(), batch.long()
    rules = {
        "boxes": (boxes.isfinite().all(1) & (boxes[:, 3:6] > 0).all(1), "finite, of positive size"),
        "classes": ((kinds >= -1) & (kinds < classes), f"from -1 to {classes - 1}"),
        "batch": ((batch >= 0) & (batch < samples), f"from 0 to {samples - 1}"),
    }
    if not torch.cat([good for good, _ in rules.values()]).all():
        for name, (good, rule) in rules.items():
            for row in (~good).nonzero()[:1, 0].tolist():
                value = getattr(targets, name)[row].tolist()
                raise ValueError(f"targets.{name}[{row}] must be {rule}, got {value}")
    return _CheckedTargets(boxes.detach().float(), kinds, batch)


def checked_range(point_range: Sequence[float]) -> tuple[float, ...]:
    bounds = torch.as_tensor(point_range, dtype=torch.float64)
    if bounds.shape != (6,) or not (bounds.isfinite().all() and (bounds[:3] < bounds[3:]).all()):
        raise ValueError(f"point_range must be (x0, y0, z0, x1, y1, z1), got {point_range!r}")
    return tuple(bounds.tolist())


def decoded(residuals: Tensor, anchors: Tensor) -> Tensor:
    """Bounded, so that an untrained network cannot make a box that holds the whole scene."""
    return F.decode_boxes(residuals.clamp(-_LARGEST_LOG_RATIO, _LARGEST_LOG_RATIO), anchors)


def without_overflow(found: Detections) -> Detections:
    """Box ops refuse NaN, so a box that overflowed becomes a unit cube of score 0."""
    good = torch.cat([found.boxes, found.scores[:, None]], 1).isfinite().all(1)
    return found._replace(
        boxes=found.boxes.where(good[:, None], 1), scores=found.scores.where(good, 0)
    )


def turned(vectors: Tensor, angle: Tensor) -> Tensor:
    """`[..., 2 + C]` with its first two columns turned about z."""
    cos, sin, x, y = angle.cos(), angle.sin(), vectors[..., 0], vectors[..., 1]
    return torch.cat(
        [torch.stack([x * cos - y * sin, x * sin + y * cos], -1), vectors[..., 2:]], -1
    )
