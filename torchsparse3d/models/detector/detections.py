"""The boxes that the detector's parts pass to each other."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._checks import INTEGERS, check_same_device, check_tensor, require_all, too_far_for_float32


class Detections(NamedTuple):
    """The boxes of a whole batch.

    Attributes:
        boxes: `[R, 7]`.
        scores: `[R]`, from 0 to 1.
        classes: int64 `[R]`.
        batch: int64 `[R]`, each box's sample.
    """

    boxes: Tensor
    scores: Tensor
    classes: Tensor
    batch: Tensor

    def select(self, rows: Tensor) -> "Detections":
        """By indices or by a mask: `found.select(found.batch == 0)`."""
        if rows.dtype == torch.bool:
            rows = rows.nonzero()[:, 0]
        return Detections(*(field[rows] for field in self))


class BoxTargets(NamedTuple):
    """The true boxes of a whole batch.

    Attributes:
        boxes: `[M, 7]`.
        classes: `[M]`. A box of class -1 is background.
        batch: `[M]`, each box's sample.
    """

    boxes: Tensor
    classes: Tensor
    batch: Tensor


# The detector hands these to its heads, which then need not wait for the GPU to check them.
class _CheckedTargets(BoxTargets):
    pass


class CheckedProposals(Detections):
    pass


def check_proposals(proposals: Detections, classes: int, samples: int, feats: Tensor) -> None:
    if not isinstance(proposals, Detections):
        raise TypeError(f"proposals must be Detections, got {type(proposals).__name__}")
    if not isinstance(proposals, CheckedProposals):
        _check_rows("proposals", proposals, range(classes), samples, feats)


def checked_targets(targets: BoxTargets, classes: int, samples: int, feats: Tensor) -> BoxTargets:
    if isinstance(targets, _CheckedTargets):
        return targets
    if not isinstance(targets, BoxTargets):
        raise TypeError(f"targets must be BoxTargets, got {type(targets).__name__}")
    _check_rows("targets", targets, range(-1, classes), samples, feats)
    boxes, kinds, batch = targets
    return _CheckedTargets(boxes.detach().float(), kinds.long(), batch.long())


def _check_rows(
    name: str, rows: BoxTargets | Detections, classes: range, samples: int, feats: Tensor
) -> None:
    boxes = rows.boxes
    check_tensor(f"{name}.boxes", boxes, ("M", 7))
    check_tensor(f"{name}.classes", rows.classes, (len(boxes),), INTEGERS)
    check_tensor(f"{name}.batch", rows.batch, (len(boxes),), INTEGERS)
    check_same_device(input=feats, **{f"{name}.{k}": v for k, v in rows._asdict().items()})
    kinds, batch, first, last = rows.classes.long(), rows.batch.long(), classes[0], classes[-1]
    rules = {
        "boxes": (boxes.isfinite().all(1) & (boxes[:, 3:6] > 0).all(1), "finite, of positive size"),
        "classes": ((kinds >= first) & (kinds <= last), f"from {first} to {last}"),
        "batch": ((batch >= 0) & (batch < samples), f"from 0 to {samples - 1}"),
    }
    if isinstance(rows, Detections):
        check_tensor(f"{name}.scores", rows.scores, (len(boxes),))
        rules["scores"] = ((rows.scores >= 0) & (rows.scores <= 1), "from 0 to 1")
    if not torch.cat([good for good, _ in rules.values()]).all():
        for field, (good, rule) in rules.items():
            require_all(f"{name}.{field}", getattr(rows, field), good, rule)


def finite_numbers(name: str, value: Any, shape: Sequence[int], meaning: str) -> Tensor:
    """float64, on the CPU. A size of -1 in `shape` is any but 0."""
    try:
        numbers = torch.as_tensor(value, dtype=torch.float64, device="cpu").detach()
    except (TypeError, ValueError):
        numbers = torch.empty(0)
    sizes = zip(shape, numbers.shape)
    fits = numbers.dim() == len(shape) and all(wanted in (-1, size) for wanted, size in sizes)
    if not (fits and numbers.numel() and numbers.isfinite().all()):
        raise ValueError(f"{name} must be {meaning}, got {value!r}")
    return numbers


def checked_range(point_range: Sequence[float], voxel_size: Sequence[float]) -> tuple[float, ...]:
    bounds = finite_numbers("point_range", point_range, (6,), "(x0, y0, z0, x1, y1, z1)")
    if not (bounds[:3] < bounds[3:]).all():
        raise ValueError(f"point_range must have its low corner first, got {point_range!r}")
    check_near_origin("point_range", bounds.tolist(), voxel_size)
    return tuple(bounds.tolist())


def check_near_origin(name: str, places: Sequence[float], sizes: Sequence[float]) -> None:
    if too_far_for_float32(far := max(map(abs, places)), min(sizes)):
        raise ValueError(
            f"{name} reaches {far:,.0f} from the origin, where float32 boxes are too coarse: "
            "subtract the sensor's position from the points"
        )
