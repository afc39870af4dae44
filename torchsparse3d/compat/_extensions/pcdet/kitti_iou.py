"""`rotate_iou` of OpenPCDet's KITTI scorer, which would need numba's CUDA compiler."""

import numpy as np
import torch
from torch import Tensor

from ....nn import functional as F
from ._boxes import finite

__all__ = ["rotate_iou_gpu_eval"]


def rotate_iou_gpu_eval(
    boxes: np.ndarray, query_boxes: np.ndarray, criterion: int = -1, device_id: int = 0
) -> np.ndarray:
    """float32 `[N, K]`, for rows (x, y, length, width, clockwise angle).

    `criterion` -1 gives the IoU, and any other the shared area: for 0 over the query box's, and
    for 1 over the box's.
    """
    a, b = _as_boxes(boxes), _as_boxes(query_boxes)
    if criterion == -1:
        return F.box_iou_bev(a, b).numpy()
    areas = {0: b[:, 3] * b[:, 4], 1: a[:, 3:4] * a[:, 4:5]}
    return (F.box_intersection_bev(a, b) / areas.get(criterion, 1)).numpy()


def _as_boxes(rows: np.ndarray) -> Tensor:
    boxes = np.ones((len(rows), 7), np.float32)
    boxes[:, [0, 1, 3, 4, 6]] = np.reshape(rows, (-1, 5)) * [1, 1, 1, 1, -1]
    return finite(torch.from_numpy(boxes))
