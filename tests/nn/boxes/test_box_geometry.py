import math

import pytest
import torch
from helpers import FLOATS, assert_near, short_name
from reference.box import membership, random_boxes

import torchsparse3d.nn.functional as F


@pytest.mark.parametrize("dtype", FLOATS, ids=short_name)
@pytest.mark.parametrize("batched", [False, True])
def test_points_in_boxes_equals_brute_force(any_device, dtype, batched):
    points, boxes = (3 * torch.randn(500, 4)).to(dtype)[:, :3], random_boxes(70, dtype=dtype)
    points[0, 0], points[1, 2] = math.nan, math.inf
    batches = {"point_batch": torch.randint(3, (500,)), "box_batch": torch.randint(4, (70,)).int()}
    batches = batches if batched else {}
    inside, _ = membership(points, boxes, **batches)
    batches = {name: batch.to(any_device) for name, batch in batches.items()}
    found = F.points_in_boxes(points.to(any_device), boxes.to(any_device), **batches)
    assert torch.equal(found.cpu(), torch.where(inside.any(0), inside.byte().argmax(0), -1))


def test_points_in_boxes_cases(device):
    boxes = torch.tensor([[0, 0, 0, 4, 1, 1, math.pi / 4], [9, 0, 0, 2, 2, 2, 0]], device=device)
    points = torch.tensor([[1, 1, 0], [1, -1, 0], [10, 1, 1], [10.001, 0, 0]], device=device)
    assert F.points_in_boxes(points, boxes).tolist() == [0, -1, 1, -1]
    assert F.points_in_boxes(points, boxes[:0]).tolist() == [-1] * 4
    assert F.points_in_boxes(points[:0], boxes).shape == (0,)
    batch = torch.tensor([0, 0, -1, 0], device=device)
    with pytest.raises(ValueError, match="given together"):
        F.points_in_boxes(points, boxes, point_batch=batch)
    with pytest.raises(ValueError, match=r"point_batch\[2\] is -1"):
        F.points_in_boxes(points, boxes, point_batch=batch, box_batch=batch[:2])
    with pytest.raises(ValueError, match=r"box_batch\[0\] is -1"):
        F.points_in_boxes(points, boxes, point_batch=batch.abs(), box_batch=batch[2:])


def test_corners_and_grid_points(device):
    box = torch.tensor([[10, 20, 30, 4, 2, 6, math.pi / 2]], device=device)
    footprint = [[9, 22], [11, 22], [11, 18], [9, 18]]
    expected = torch.tensor([[*corner, z] for z in (27, 33) for corner in footprint])
    assert_near(F.box_corners(box[0]), expected, 1e-6)
    assert F.box_corners(box.half().expand(2, 0, 7)).shape == (2, 0, 8, 3)
    expected = torch.tensor([[[[[10, y, z] for z in (28, 30, 32)]] for y in (19, 21)]])
    assert_near(F.roi_grid_points(box, (2, 1, 3)), expected, 1e-6)


def test_coder(device):
    anchor = torch.tensor([1.0, 2, 3, 3, 4, 2, 0.5], device=device)
    box = torch.tensor([6.0, -8, 4, 3, 8, 1, 2], device=device)
    expected = torch.tensor([1, -2, 0.5, 0, math.log(2), -math.log(2), 1.5])
    assert_near(F.encode_boxes(box, anchor), expected, 1e-6)
    boxes, anchors = random_boxes(6).view(2, 3, 7).to(device), random_boxes(3).to(device)
    assert_near(F.decode_boxes(F.encode_boxes(boxes, anchors), anchors), boxes, 1e-12)
    assert F.decode_boxes(boxes.half(), anchors.half()).dtype == torch.float32
    with pytest.raises(ValueError, match="broadcast"):
        F.encode_boxes(boxes, anchors[:2])


@pytest.mark.parametrize("batched", [False, True])
def test_the_mask_has_every_box_that_holds_a_point(device, batched):
    scene = {"points": 2 * torch.randn(400, 3).double(), "boxes": random_boxes(40)}
    if batched:
        scene |= {"point_batch": torch.randint(3, (400,)), "box_batch": torch.randint(3, (40,))}
    expected = membership(**scene)[0].T
    mask = F.points_in_boxes_mask(**{name: part.to(device) for name, part in scene.items()})
    assert expected.sum(1).max() > 1 and torch.equal(mask.cpu(), expected)
