"""Non-maximum suppression."""

from torch import Tensor

from ...._checks import as_int, as_real, check_same_device, check_tensor
from ....backend import accumulator_dtype
from ....backend import boxes as native
from ._arguments import as_labels


def nms_bev(
    boxes: Tensor,
    scores: Tensor,
    threshold: float,
    *,
    groups: Tensor | None = None,
    max_keep: int | None = None,
) -> Tensor:
    """Drops each box whose footprint's IoU with a better, kept box is above `threshold`.

    Args:
        boxes: `[R, 7]`.
        scores: `[R]`. On ties the lower index is the better.
        threshold: from 0 to 1.
        groups: `[R]` integers, such as classes or samples. Groups do not suppress each other.
        max_keep: the most boxes to keep in each group.

    Returns:
        int64 `[K]`: the kept boxes, by descending score.
    """
    check_tensor("boxes", boxes, ("R", 7))
    return _nms(boxes, scores, threshold, groups, max_keep)


def nms3d(
    boxes: Tensor,
    scores: Tensor,
    threshold: float,
    *,
    groups: Tensor | None = None,
    max_keep: int | None = None,
) -> Tensor:
    """Non-maximum suppression by the volumes of axis-aligned boxes.

    Args:
        boxes: `[R, 6]`: low corner, high corner.
        scores, threshold, groups, max_keep: as for `nms_bev`.

    Returns:
        The rows that are kept, as from `nms_bev`.
    """
    check_tensor("boxes", boxes, ("R", 6))
    return _nms(boxes, scores, threshold, groups, max_keep)


def _nms(
    boxes: Tensor, scores: Tensor, threshold: float, groups: Tensor | None, max_keep: int | None
) -> Tensor:
    check_tensor("scores", scores, (boxes.shape[0],))
    groups = as_labels("groups", groups, boxes.shape[0])
    check_same_device(boxes=boxes, scores=scores, groups=groups)
    return native.nms(
        boxes.detach().to(accumulator_dtype(boxes.dtype)),
        scores.detach(),
        groups,
        as_real("threshold", threshold, 0, 1),
        2**31 - 1 if max_keep is None else as_int("max_keep", max_keep, 0),
    )
