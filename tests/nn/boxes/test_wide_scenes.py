"""Scenes of many boxes, of which the CPU looks only at those that its grids find near a place."""

import pytest
import torch
from helpers import assert_near, random_coords
from reference.box import greedy_nms, membership, random_boxes

import torchsparse3d as ts3
import torchsparse3d.nn.functional as F


def some_huge(boxes):
    boxes[::20, 3:6] *= 30
    boxes[::110, 3:6] *= 1e4


def every_size(boxes):
    boxes[:, 3:6] *= 10 ** (5 * torch.rand(len(boxes), 3) ** 4 - 1)


SCENES = {
    "even": lambda boxes: None,
    "some huge": some_huge,
    "every size": every_size,
    "outliers": lambda boxes: boxes[::30, :3].mul_(1e30),
    "far from the origin": lambda boxes: boxes[:, :2].add_(3e6),
    "along a road": lambda boxes: boxes[:, :2].mul_(torch.tensor([20, 0.01])),
    "mostly flat": lambda boxes: boxes[10:, 5].zero_(),
    "some inside out": lambda boxes: boxes[::3, 3:6].neg_(),
    "tiny": lambda boxes: boxes[:, :6].mul_(1e-6),
}


def scene(kind, dtype, count=400):
    boxes = random_boxes(count, spread=25, dtype=dtype)
    SCENES[kind](boxes)
    return boxes


each_scene = pytest.mark.parametrize("kind", SCENES)


@each_scene
def test_points_meet_every_box_that_holds_them(device, kind):
    boxes = scene(kind, torch.float64)
    corners = F.box_corners(boxes)
    points = (
        boxes[:, None, :3].lerp(corners, 0.9 + torch.rand(400, 8, 1).double() / 8).flatten(0, 1)
    )
    batches = {"point_batch": torch.randint(2, (3200,)), "box_batch": torch.randint(2, (400,))}
    inside, _ = membership(points, boxes, **batches)
    assert inside.any()
    points, boxes = points.to(device), boxes.to(device)
    batches = {name: batch.to(device) for name, batch in batches.items()}
    found = F.points_in_boxes(points, boxes, **batches)
    assert torch.equal(found.cpu(), torch.where(inside.any(0), inside.byte().argmax(0), -1))
    feats = torch.rand(3200, 1, dtype=torch.float64)
    means = F.roiaware_pool3d(points, feats.to(device), boxes, 1, mode="mean", **batches)
    assert_near(means.view(400, 1), inside.double() @ feats / inside.sum(1, True).clamp(1), 1e-12)


@each_scene
@pytest.mark.parametrize("threshold", [0, 0.1])
def test_nms(device, kind, threshold):
    boxes, scores, groups = scene(kind, torch.float32), torch.rand(400), torch.randint(2, (400,))
    expected = greedy_nms(F.box_iou_bev(boxes, boxes), scores, threshold, groups)
    kept = F.nms_bev(boxes.to(device), scores.to(device), threshold, groups=groups.to(device))
    assert kept.tolist() == expected


@each_scene
def test_aligned_nms(device, kind):
    boxes, scores = scene(kind, torch.float64), torch.rand(400)
    low, high = boxes[:, :3] - boxes[:, 3:6], boxes[:, :3] + boxes[:, 3:6]
    touch = (high.minimum(high[:, None]) > low.maximum(low[:, None])).all(2)
    kept = F.nms3d(torch.cat([low, high], 1).to(device), scores.to(device), 0)
    assert kept.tolist() == greedy_nms(touch.double(), scores, 0)


@pytest.mark.parametrize("pool", [F.roi_pool3d, F.roi_align3d])
def test_sparse_pools_equal_dense_ones(device, pool):
    shape = (60, 60, 12)
    coords = random_coords(6000, shape).to(device)
    feats = torch.rand(len(coords), 2, device=device)
    x = ts3.SparseTensor(feats, coords, spatial_shape=shape)
    low, size = torch.rand(300, 3) * torch.tensor(shape), 3 * torch.rand(300, 3)
    size[::30] *= 15
    rois = torch.cat([torch.randint(2, (300, 1)), low, low + size], 1).to(device)
    assert_near(pool(x, rois, 2), pool(x.dense(), rois, 2), 1e-5)
