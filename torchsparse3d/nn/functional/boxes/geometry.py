"""Corners, contents and residual coding of rotated boxes."""

import math

import torch
from torch import Tensor

from ...._checks import Size3, as_triple, check_fits_in_memory, check_same_device, check_tensor
from ....backend import accumulator_dtype
from ....backend import boxes as native
from ....backend.pairs import box_pairs
from ._arguments import check_box_rows, checked_scene, geometry_dtype


def points_in_boxes(
    points: Tensor,
    boxes: Tensor,
    *,
    point_batch: Tensor | None = None,
    box_batch: Tensor | None = None,
) -> Tensor:
    """Finds the box that holds each point. Faces count as inside.

    Args:
        points, boxes: `[P, 3]` and `[R, 7]`.
        point_batch, box_batch: `[P]` and `[R]`. With them a box holds only points of its own
            sample.

    Returns:
        int64 `[P]`: the first such box, or -1.
    """
    return native.points_in_boxes(*checked_scene(points, boxes, point_batch, box_batch))


def points_in_boxes_mask(
    points: Tensor,
    boxes: Tensor,
    *,
    point_batch: Tensor | None = None,
    box_batch: Tensor | None = None,
) -> Tensor:
    """Finds every box that holds each point.

    Args:
        points, boxes, point_batch, box_batch: as for `points_in_boxes`.

    Returns:
        bool `[P, R]`.
    """
    scene = checked_scene(points, boxes, point_batch, box_batch)
    shape = (points.shape[0], boxes.shape[0])
    check_fits_in_memory("the mask", math.prod(shape), points.device)
    _, holders, rows = box_pairs(*scene, (1, 1, 1))
    mask = points.new_zeros(shape, dtype=torch.bool)
    return mask.index_put_((rows.long(), holders.long()), mask.new_ones(()))


def box_corners(boxes: Tensor) -> Tensor:
    """The corners of rotated boxes.

    Args:
        boxes: `[..., 7]`.

    Returns:
        `[..., 8, 3]`. Corners 0 to 3 are the bottom's front left, front right, back right and back
        left, and 4 to 7 lie above them.
    """
    check_box_rows("boxes", boxes)
    boxes = boxes.to(accumulator_dtype(boxes.dtype))
    corner = torch.arange(8, device=boxes.device)
    forward, left, up = corner % 4 < 2, (corner + 1) % 4 < 2, corner >= 4
    return _placed(torch.stack([forward, left, up], 1).to(boxes.dtype) - 0.5, boxes)


def roi_grid_points(boxes: Tensor, grid_size: Size3 = 6) -> Tensor:
    """The centres of a grid of equal cells in each box.

    Args:
        boxes: `[R, 7]`.
        grid_size: cells along a side; one number or three.

    Returns:
        `[R, gx, gy, gz, 3]`.
    """
    check_tensor("boxes", boxes, ("R", 7))
    boxes = boxes.to(accumulator_dtype(boxes.dtype))
    sizes = as_triple("grid_size", grid_size, 1, 1024)
    size = (boxes.shape[0] + 1) * math.prod(sizes) * 3 * boxes.element_size()
    check_fits_in_memory("the grid points", size, boxes.device)
    axes = [(torch.arange(n, device=boxes.device, dtype=boxes.dtype) + 0.5) / n for n in sizes]
    return _placed(torch.cartesian_prod(*axes) - 0.5, boxes).unflatten(1, sizes)


def encode_boxes(boxes: Tensor, anchors: Tensor) -> Tensor:
    """The residuals of boxes against anchors.

    Args:
        boxes, anchors: `[..., 7]`, which broadcast together.

    Returns:
        `[..., 7]`: the offset in x and y over the anchor's footprint diagonal, that in z over its
        height, the logarithms of the size ratios, and the difference in heading.
    """
    boxes, anchors = _coder_inputs("boxes", boxes, anchors)
    difference = boxes - anchors
    ratios = boxes[..., 3:6] / anchors[..., 3:6]
    return torch.cat([difference[..., :3] / _units(anchors), ratios.log(), difference[..., 6:]], -1)


def decode_boxes(residuals: Tensor, anchors: Tensor) -> Tensor:
    """The inverse of `encode_boxes`.

    Args:
        residuals, anchors: `[..., 7]`, which broadcast together.

    Returns:
        Boxes `[..., 7]`.
    """
    residuals, anchors = _coder_inputs("residuals", residuals, anchors)
    centres = torch.addcmul(anchors[..., :3], residuals[..., :3], _units(anchors))
    sizes = residuals[..., 3:6].exp() * anchors[..., 3:6]
    return torch.cat([centres, sizes, residuals[..., 6:] + anchors[..., 6:]], -1)


def _placed(fractions: Tensor, boxes: Tensor) -> Tensor:
    """World positions `[..., K, 3]` of `[K, 3]` fractions of each box's size, from its centre."""
    boxes = boxes[..., None, :]
    offsets = fractions * boxes[..., 3:6]
    u, v, w = (offsets[..., axis] for axis in range(3))  # the lazy device has no unbind
    cos, sin = boxes[..., 6].cos(), boxes[..., 6].sin()
    return torch.stack([u * cos - v * sin, u * sin + v * cos, w], -1) + boxes[..., :3]


def _coder_inputs(name: str, values: Tensor, anchors: Tensor) -> tuple[Tensor, Tensor]:
    check_box_rows(name, values)
    check_box_rows("anchors", anchors)
    check_same_device(**{name: values}, anchors=anchors)
    if any(a != b and 1 not in (a, b) for a, b in zip(values.shape[::-1], anchors.shape[::-1])):
        raise ValueError(
            f"{name} and anchors must broadcast together, got shapes {list(values.shape)} and "
            f"{list(anchors.shape)}"
        )
    dtype = geometry_dtype(values, anchors)
    return values.to(dtype), anchors.to(dtype)


def _units(anchors: Tensor) -> Tensor:
    diagonal = torch.hypot(anchors[..., 3], anchors[..., 4])
    return torch.stack([diagonal, diagonal, anchors[..., 5]], -1)
