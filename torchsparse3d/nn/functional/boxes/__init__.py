"""Box geometry and RoI pooling."""

from .geometry import box_corners, decode_boxes, encode_boxes, points_in_boxes, roi_grid_points
from .iou import box_iou3d, box_iou_bev
from .nms import nms3d, nms_bev

__all__ = [
    "box_corners",
    "box_iou3d",
    "box_iou_bev",
    "decode_boxes",
    "encode_boxes",
    "nms3d",
    "nms_bev",
    "points_in_boxes",
    "roi_grid_points",
]
