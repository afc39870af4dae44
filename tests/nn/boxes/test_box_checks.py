"""The verdict on a call's boxes reaches that call, and no other."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from reference.box import random_boxes

import torchsparse3d.nn.functional as F


@pytest.mark.parametrize("row", [0, 300, 40_000])
def test_one_bad_row_among_many(device, row):
    boxes, batch = random_boxes(40_001).to(device), torch.zeros(40_001, device=device).long()
    points, good = boxes[:, :3].clone(), boxes[:1].clone()
    boxes[row, 6], batch[row] = torch.inf, -1
    with pytest.raises(ValueError, match=rf"b\[{row}\]"):
        F.box_iou_bev(good, boxes)
    with pytest.raises(ValueError, match=rf"boxes\[{row}\]"):
        F.roipoint_pool3d(points[:2], points[:2], boxes, 1)
    for op in (F.points_in_boxes, lambda p, b, **batches: F.roiaware_pool3d(p, p, b, 2, **batches)):
        with pytest.raises(ValueError, match=rf"point_batch\[{row}\]"):
            op(points, good, point_batch=batch, box_batch=batch.new_zeros(1))


@pytest.mark.gpu
def test_threads_on_busy_streams():
    def work(number):
        with torch.cuda.stream(torch.cuda.Stream()):
            boxes = torch.tensor([[0, 0, 0, 2, 2, 2, 0.0]], device="cuda")
            points = torch.zeros(number + 1, 3, device="cuda")
            for step in range(20):
                torch.cuda._sleep(step % 4 * 700_000)  # up to past the time that the host polls
                if (step + number) % 3:
                    pooled = F.roiaware_pool3d(points, points + 1, boxes, 1, mode="mean")
                    assert pooled.sum() == 3 and F.box_iou3d(boxes, boxes) == 1
                else:
                    with pytest.raises(ValueError, match=r"a\[0\]"):
                        F.box_iou3d(boxes / 0, boxes)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
