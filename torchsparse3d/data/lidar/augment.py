"""Random changes to a whole scan and its boxes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._checks import as_real, check_same_device, check_tensor


class AugmentedScan(NamedTuple):
    points: Tensor
    boxes: Tensor


def check_points(points: Tensor) -> None:
    check_tensor("points", points, ("P", "C"), (torch.float32, torch.float64))
    if points.shape[1] < 3:
        raise ValueError(f"points must start with x, y and z, got shape {list(points.shape)}")


def check_scan(points: Tensor, boxes: Tensor) -> None:
    check_points(points)
    check_tensor("boxes", boxes, ("M", 7), (torch.float32, torch.float64))
    check_same_device(points=points, boxes=boxes)


def augment_scan(
    points: Tensor,
    boxes: Tensor | None = None,
    *,
    mirror: bool = True,
    rotation: float = math.pi / 4,
    scale: Sequence[float] = (0.95, 1.05),
    generator: torch.Generator | None = None,
) -> AugmentedScan:
    """Mirrors y half of the time, turns about z by up to `rotation` either way, and scales.

    The defaults are the usual ones for KITTI detection.

    Args:
        points, boxes: `[P, 3 + C]` and `[M, 7]`, which move together.
        rotation: in radians.
        scale: the least and the greatest factor.
        generator: a CPU generator.

    Returns:
        `points` and `boxes`, with their rows and other columns as they were.
    """
    if boxes is None:
        boxes = points.new_zeros(0, 7) if isinstance(points, Tensor) else torch.zeros(0, 7)
    check_scan(points, boxes)
    rotation = as_real("rotation", rotation, 0)
    if (
        not isinstance(scale, Sequence)
        or len(scale) != 2
        or not 0 < scale[0] <= scale[1] < math.inf
    ):
        raise ValueError(f"scale must be a positive (lowest, highest), got {scale!r}")
    coin, turn, size = torch.rand(3, generator=generator, dtype=torch.float64).tolist()
    sign = -1 if mirror and coin < 0.5 else 1
    angle, factor = (2 * turn - 1) * rotation, scale[0] + size * (scale[1] - scale[0])
    cos, sin = factor * math.cos(angle), factor * math.sin(angle)

    # No matrix product, which autocast and TF32 would round.
    def moved(rows: Tensor) -> Tensor:
        x, y, result = rows[:, 0], rows[:, 1], rows.clone()
        result[:, 0] = x * cos - y * (sign * sin)
        result[:, 1] = x * sin + y * (sign * cos)
        result[:, 2] *= factor
        return result

    boxes = moved(boxes)
    boxes[:, 3:6] *= factor
    boxes[:, 6] = (sign * boxes[:, 6] + angle + math.pi) % math.tau - math.pi
    return AugmentedScan(moved(points), boxes)
