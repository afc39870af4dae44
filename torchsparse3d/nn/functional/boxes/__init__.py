"""Box geometry and RoI pooling."""

from .geometry import (
    box_corners,
    decode_boxes,
    encode_boxes,
    points_in_boxes,
    points_in_boxes_mask,
    roi_grid_points,
)
from .iou import box_intersection_bev, box_iou3d, box_iou_bev
from .neighbors import voxel_query
from .nms import nms3d, nms_bev
from .roi_pool import roi_align3d, roi_pool3d
from .roiaware_pool import roiaware_pool3d
from .roipoint_pool import RoIPoints, roipoint_pool3d

__all__ = [
    "RoIPoints",
    "box_corners",
    "box_intersection_bev",
    "box_iou3d",
    "box_iou_bev",
    "decode_boxes",
    "encode_boxes",
    "nms3d",
    "nms_bev",
    "points_in_boxes",
    "points_in_boxes_mask",
    "roi_align3d",
    "roi_grid_points",
    "roi_pool3d",
    "roiaware_pool3d",
    "roipoint_pool3d",
    "voxel_query",
]
