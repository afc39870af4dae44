import math

import pytest
import torch
from helpers import FLOATS, short_name
from reference.box import greedy_nms, random_boxes

import torchsparse3d.nn.functional as F


@pytest.mark.parametrize("count", [0, 1, 33, 1024, 2100])
@pytest.mark.parametrize(
    ("threshold", "group_count", "max_keep"),
    [(0.0, 0, None), (0.5, 0, None), (0.3, 5, None), (0.7, 0, 40), (0.4, 3, 400), (0.1, 2, 0)],
)
def test_rotated_equals_greedy_loop(device, count, threshold, group_count, max_keep):
    boxes = random_boxes(count, spread=20, dtype=torch.float32)
    scores = torch.randint(-50, 50, (count,)).float()
    groups = torch.randint(group_count, (count,)) * 2**33 - 7 if group_count else None
    expected = greedy_nms(F.box_iou_bev(boxes, boxes), scores, threshold, groups, max_keep)
    groups = None if groups is None else groups.to(device)
    kept = F.nms_bev(
        boxes.to(device), scores.to(device), threshold, groups=groups, max_keep=max_keep
    )
    assert kept.dtype == torch.int64 and kept.tolist() == expected


@pytest.mark.parametrize("width", [2, 1e-3])
@pytest.mark.parametrize("turn", [0, 1e-4, 0.3])
def test_pairs_just_above_and_at_the_threshold(device, width, turn):
    for first in random_boxes(15, spread=1000, dtype=torch.float32):
        first[4] = width
        noise = torch.tensor([width / 9, width / 9, 0, 0.1, width / 9, 0, turn]) * torch.rand(7)
        boxes = torch.stack([first, first + noise]).to(device)
        iou, scores = F.box_iou_bev(boxes, boxes)[0, 1], boxes.new_tensor([1, 0])
        assert F.nms_bev(boxes, scores, iou).tolist() == [0, 1]
        assert F.nms_bev(boxes, scores, iou.nextafter(iou * 0)).tolist() == [0] or iou == 0


@pytest.mark.parametrize("dtype", FLOATS, ids=short_name)
def test_aligned_equals_greedy_loop(any_device, dtype):
    low = torch.rand(300, 3) * torch.tensor([4, 6, 9])
    boxes = torch.cat([low, low + 1 + 3 * torch.rand(300, 3)], 1).to(dtype)
    scores = torch.rand(300).to(dtype)
    low, high = boxes.double().split(3, 1)
    shared = (high.minimum(high[:, None]) - low.maximum(low[:, None])).clamp(min=0).prod(2)
    volumes = (high - low).prod(1)
    expected = greedy_nms(shared / (volumes + volumes[:, None] - shared), scores, 0.2345)
    assert F.nms3d(boxes.to(any_device), scores.to(any_device), 0.2345).tolist() == expected


def test_a_long_chain_keeps_every_other_box(device):
    boxes = torch.tensor([0, 0, 0, 1.5, 1, 1, 0], device=device).repeat(2500, 1)
    boxes[:, 0] = torch.arange(2500)
    assert F.nms_bev(boxes, -boxes[:, 0], 0.1).tolist() == list(range(0, 2500, 2))


def test_only_an_iou_above_the_threshold_suppresses(device):
    boxes = torch.tensor([[0.0, 0, 0, 2, 1, 1], [0, 0, 0, 1, 1, 1], [2, 0, 0, 3, 1, 1]]).to(device)
    scores = torch.tensor([-0.0, 0.0, math.inf], device=device)
    assert F.nms3d(boxes, scores, 0.5).tolist() == [2, 0, 1]
    assert F.nms3d(boxes, scores, 0).tolist() == [2, 0]


def test_errors(device):
    boxes, scores = random_boxes(4).to(device), torch.rand(4, device=device)
    with pytest.raises(ValueError, match="threshold must be from 0 to 1"):
        F.nms_bev(boxes, scores, 70)
    with pytest.raises(ValueError, match=r"boxes must have shape \[R, 6\]"):
        F.nms3d(boxes, scores, 0.5)
    with pytest.raises(TypeError, match="groups"):
        F.nms_bev(boxes, scores, 0.5, groups=scores)
    scores[1] = -math.nan
    with pytest.raises(ValueError, match=r"scores\[1\] is NaN"):
        F.nms_bev(boxes, scores, 0.5)
    boxes[3, 2] = math.nan
    with pytest.raises(ValueError, match=r"boxes\[3\]"):
        F.nms_bev(boxes, torch.ones_like(scores), 0.5, max_keep=1)
