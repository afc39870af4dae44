"""`iou3d_nms_cuda`."""

from collections.abc import Callable

from torch import Tensor

from ....nn import functional as F
from ._boxes import finite

__all__ = [
    "boxes_aligned_iou_bev_cpu",
    "boxes_aligned_overlap_bev_gpu",
    "boxes_iou_bev_cpu",
    "boxes_iou_bev_gpu",
    "boxes_overlap_bev_gpu",
    "nms_gpu",
    "nms_normal_gpu",
    "paired_boxes_overlap_bev_gpu",
]


def _filling(measure: Callable[..., Tensor], paired: bool) -> Callable[..., int]:
    def fill(boxes_a: Tensor, boxes_b: Tensor, out: Tensor) -> int:
        out.copy_(measure(finite(boxes_a), finite(boxes_b), paired=paired).view_as(out))
        return 1

    return fill


boxes_iou_bev_gpu = boxes_iou_bev_cpu = _filling(F.box_iou_bev, paired=False)
boxes_aligned_iou_bev_cpu = _filling(F.box_iou_bev, paired=True)
boxes_overlap_bev_gpu = _filling(F.box_intersection_bev, paired=False)
boxes_aligned_overlap_bev_gpu = _filling(F.box_intersection_bev, paired=True)
paired_boxes_overlap_bev_gpu = boxes_aligned_overlap_bev_gpu


def nms_gpu(boxes: Tensor, keep: Tensor, threshold: float) -> int:
    """The boxes come best first. Returns how many of `keep` it has filled."""
    kept = F.nms_bev(finite(boxes), boxes.new_zeros(len(boxes)), threshold)
    keep[: len(kept)].copy_(kept)
    return len(kept)


def nms_normal_gpu(boxes: Tensor, keep: Tensor, threshold: float) -> int:
    """The same, with the headings taken as 0."""
    unturned = boxes.detach().clone()
    unturned[:, 6] = 0
    return nms_gpu(unturned, keep, threshold)
