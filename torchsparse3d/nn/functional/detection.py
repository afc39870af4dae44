"""The steps before and after a detection head's layers. Neither has a gradient."""

from typing import NamedTuple

from torch import Tensor, nn

from ..._checks import Size3, as_real, check_same_device, check_tensor
from ...backend import detection as native
from ...backend import pairs
from ...backend.boxes import as_dtype
from .boxes._arguments import checked_scene, detached, geometry_dtype
from .boxes.roiaware_pool import pool_scene


class ScoredBoxes(NamedTuple):
    boxes: Tensor
    scores: Tensor


class RoIGeometry(NamedTuple):
    bins: Tensor
    view: Tensor


def decode_detections(
    outputs: Tensor, anchors: Tensor, *, anchor_scores: Tensor | None = None, scale: float = 1.0
) -> ScoredBoxes:
    """Boxes `[R, 7]` and scores `[R]` that are safe for NMS, from a head's raw outputs.

    Residuals are those of `decode_boxes`, but x and y lie along and across the anchor's heading.
    The first six are clamped to [-3, 3], and headings are wrapped to [-pi, pi]. A row whose input
    or result is not finite gives a box of ones with score 0.

    Args:
        outputs: `[R, 8]`: seven residuals and the score's logit. With `[R, 11]`, the turn t from
            the anchor's heading takes four columns, (cos 2t, sin 2t, cos t, sin t): the first pair
            fixes the axis, and the second only chooses the front.
        anchors: `[R, 7]`, such as an earlier stage's boxes.
        anchor_scores: `[R]`, probabilities and not logits. A score is then the geometric mean of
            the two, which for a negative one is not finite.
        scale: multiplies the residuals, before the clamp.

    Returns:
        `boxes` and `scores`, with no gradient.
    """
    check_tensor("outputs", outputs, ("R", "C"))
    if outputs.shape[1] not in (8, 11):
        raise ValueError(f"outputs must have shape [R, 8] or [R, 11], got {list(outputs.shape)}")
    check_tensor("anchors", anchors, (outputs.shape[0], 7))
    dtype = geometry_dtype(outputs, anchors)
    if anchor_scores is not None:
        check_tensor("anchor_scores", anchor_scores, (outputs.shape[0],))
        anchor_scores = as_dtype(detached(anchor_scores), dtype)
    check_same_device(outputs=outputs, anchors=anchors, anchor_scores=anchor_scores)
    outputs, anchors = as_dtype(detached(outputs), dtype), as_dtype(detached(anchors), dtype)
    return ScoredBoxes(
        *native.decode_detections(outputs, anchors, anchor_scores, as_real("scale", scale))
    )


def roi_geometry(
    points: Tensor,
    boxes: Tensor,
    output_size: Size3,
    *,
    point_batch: Tensor | None = None,
    box_batch: Tensor | None = None,
) -> RoIGeometry:
    """Where the points and the sensor are, in each box's own axes: what pooled features leave out.

    Args:
        points, boxes, output_size, point_batch, box_batch: as for `roiaware_pool3d`, whose bins
            these are.

    Returns:
        `bins` `[R, 7, ox, oy, oz]`, channels-last in memory: the offset of a bin's mean point from
        the bin's centre, its offset from the box's centre, and 1; all 0 in an empty bin.
        `view` `[R, 3]`, seen from above: the unit vector from the origin towards the box, along
        and across it, and the distance.
    """
    scene = checked_scene(points, boxes, point_batch, box_batch)
    counted = nn.functional.pad(scene.points, (0, 1), value=1)
    means = pool_scene(scene, counted, output_size, pairs.MEAN, sparse=False)
    bins, view = native.roi_geometry(means.permute(0, 2, 3, 4, 1), scene.boxes)
    return RoIGeometry(bins.permute(0, 4, 1, 2, 3), view)
