"""RoI-aware pooling and RoI point pooling."""

import math

import pytest
import torch
from helpers import FLOATS, TOLERANCE, assert_near, short_name
from reference.box import membership, random_boxes, roiaware_pool

import torchsparse3d.nn as spnn
import torchsparse3d.nn.functional as F

both_modes = pytest.mark.parametrize("mode", ["max", "mean"])


def scene(points=400, boxes=35, channels=19, dtype=torch.float32):
    """The features are small integers, so that maxima tie. Box 0 is empty."""
    xyz, rois = 2 * torch.randn(points, 4)[:, :3], random_boxes(boxes, 2, torch.float32)
    rois[0, 0] = 100
    batches = {"point_batch": torch.randint(2, (points,)), "box_batch": torch.randint(2, (boxes,))}
    return xyz, torch.randint(-3, 3, (channels, points)).to(dtype).t(), rois, batches


def moved(batches, device):
    return {name: batch.to(device) for name, batch in batches.items()}


def assert_same_with_gradients(out, feats, expected, exact):
    grad = torch.randn(expected.shape).to(out.dtype)
    assert out.dtype == feats.dtype
    assert_near(out, expected, TOLERANCE[out.dtype])
    (actual_grad,) = torch.autograd.grad(out, feats, grad.to(out.device))
    (expected_grad,) = torch.autograd.grad(expected, exact, grad.double())
    assert_near(actual_grad, expected_grad, TOLERANCE[out.dtype], "gradients")


@both_modes
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("dtype", FLOATS, ids=short_name)
def test_roiaware_equals_loop(any_device, mode, sparse, dtype):
    points, feats, boxes, batches = scene(dtype=dtype)
    exact = feats.detach().double().requires_grad_()
    expected, occupied = roiaware_pool(points, exact, boxes, (3, 2, 4), mode, **batches)
    feats = feats.to(any_device).requires_grad_()
    pool = spnn.RoIAwarePool3d((3, 2, 4), mode=mode, sparse=sparse)
    out = pool(points.to(any_device), feats, boxes.to(any_device), **moved(batches, any_device))
    if sparse:
        assert (out.batch_size, out.spatial_shape) == (35, (3, 2, 4))
        assert torch.equal(out.coords.cpu().long(), occupied.nonzero())
        out, expected = out.feats, expected.movedim(1, 4)[occupied]
    assert_same_with_gradients(out, feats, expected, exact)


def test_roiaware_worked_example(device):
    points = torch.tensor([-0.5, -0.2, 0, 1], device=device)[:, None].expand(4, 3)
    feats = torch.tensor([[-3.0], [-1], [5], [7]], device=device)
    box = torch.tensor([[0.0, 0, 0, 2, 2, 2, 0]], device=device)
    for mode, first, last in [("max", -1, 7), ("mean", -2, 6)]:
        out = F.roiaware_pool3d(points, feats, box, 2, mode=mode)
        assert out.flatten().tolist() == [first, 0, 0, 0, 0, 0, 0, last]
    box[0, 6] = math.pi / 2
    out = F.roiaware_pool3d(box.new_tensor([[0.5, -0.5, 0.5]]), feats[:1], box, 2)
    assert out[0, 0].nonzero().tolist() == [[0, 0, 1]]


def test_roiaware_reads_every_point_of_a_bin_and_keeps_nan(device):
    points, box = torch.zeros(5000, 3, device=device), random_boxes(1).abs().to(device)
    box[0, :3] = 0
    feats = torch.ones(5000, 2, dtype=torch.float16, device=device)
    assert F.roiaware_pool3d(points, feats, box, 1, mode="mean").flatten().tolist() == [1, 1]
    feats[-1, 0], feats[7, 1] = 2, math.nan
    highest, undefined = F.roiaware_pool3d(points, feats, box, 1).flatten().tolist()
    assert highest == 2 and math.isnan(undefined)


@both_modes
def test_roiaware_gradients_repeat_in_any_layout(device, mode):
    points, feats, boxes = (part.to(device) for part in scene(3000)[:3])
    feats = torch.randn_like(feats).requires_grad_()
    grad = torch.randn(35, 19, 2, 2, 2, device=device)
    results = []
    for layout in (torch.contiguous_format, torch.channels_last_3d):
        out = F.roiaware_pool3d(points, feats, boxes, 2, mode=mode).relu_()
        results.append(torch.autograd.grad(out, feats, grad.contiguous(memory_format=layout))[0])
    assert torch.equal(*results)


@pytest.mark.parametrize("dtype", FLOATS, ids=short_name)
def test_roipoint_equals_loop(any_device, dtype):
    points, feats, boxes, batches = scene(dtype=dtype)
    inside, _ = membership(points, boxes + torch.tensor([0, 0, 0, 0.5, 0.25, 1, 0]), **batches)
    assert inside.sum(1).max() > 20 > inside.sum(1)[1:].min()
    indices = torch.tensor([((own.nonzero()[:, 0].tolist() or [-1]) * 20)[:20] for own in inside])
    exact = feats.detach().double().requires_grad_()
    feats = feats.to(any_device).requires_grad_()
    pool = spnn.RoIPointPool3d(20, extra_width=(0.5, 0.25, 1))
    out = pool(points.to(any_device), feats, boxes.to(any_device), **moved(batches, any_device))
    assert torch.equal(out.indices.cpu(), indices)
    assert torch.equal(out.empty.cpu(), ~inside.any(1))
    used = (indices >= 0)[..., None]
    assert torch.equal(out.points.cpu(), points[indices] * used)
    assert_same_with_gradients(out.feats.mul_(1), feats, exact[indices] * used, exact)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=short_name)
@pytest.mark.parametrize(("point_count", "box_count"), [(20000, 9), (300, 900)])
def test_crowded_scenes_with_distant_sample_numbers(device, dtype, point_count, box_count):
    points, feats, boxes, batches = scene(point_count, box_count, 16, dtype)
    points, batches = points.double(), {name: 2**40 * batch + 3 for name, batch in batches.items()}
    exact = feats.detach().double().requires_grad_()
    feats = feats.to(device).requires_grad_()
    arguments, options = (points.to(device), feats, boxes.to(device)), moved(batches, device)
    for mode in ("max", "mean"):
        expected, _ = roiaware_pool(points, exact, boxes, (1, 2, 1), mode, **batches)
        out = F.roiaware_pool3d(*arguments, (1, 2, 1), mode=mode, **options)
        assert_same_with_gradients(out, feats, expected, exact)
    inside, _ = membership(points, boxes, **batches)
    indices = torch.tensor([((own.nonzero()[:, 0].tolist() or [-1]) * 70)[:70] for own in inside])
    out = F.roipoint_pool3d(*arguments, 70, **options)
    assert torch.equal(out.indices.cpu(), indices)
    assert_same_with_gradients(out.feats, feats, exact[indices] * (indices >= 0)[..., None], exact)


def test_roipoint_gradcheck(device):
    points, feats, boxes = (part.double().to(device) for part in scene(40, 5, 2)[:3])
    inputs = (points.requires_grad_(), feats.requires_grad_())
    assert torch.autograd.gradcheck(lambda *x: F.roipoint_pool3d(*x, boxes, 5)[:2], inputs)


POOLS = {
    "dense": lambda *scene: F.roiaware_pool3d(*scene, 2),
    "sparse": lambda *scene: F.roiaware_pool3d(*scene, 2, mode="mean", sparse=True).dense(),
    "points": lambda *scene: F.roipoint_pool3d(*scene, 8).feats.transpose(1, 2),
}


@pytest.mark.parametrize("pool", POOLS)
@pytest.mark.parametrize(("point_count", "box_count"), [(0, 3), (9, 0), (0, 0), (9, 1)])
def test_nothing_to_pool(device, pool, point_count, box_count):
    points, feats, boxes = (part.to(device) for part in scene()[:3])
    feats = feats[:point_count].requires_grad_()
    out = POOLS[pool](points[:point_count], feats, boxes[:box_count])
    assert out.shape[:2] == (box_count, 19) and not out.any()
    out.sum().backward()
    assert feats.grad.shape == feats.shape and not feats.grad.any()


@pytest.mark.parametrize("pool", POOLS)
def test_autocast_keeps_the_features_dtype_and_errors_say_where(device, pool):
    points, feats, boxes = (part.to(device) for part in scene()[:3])
    with torch.autocast(device, torch.bfloat16):
        out = POOLS[pool](points, feats.requires_grad_(), boxes)
    assert torch.equal(out, POOLS[pool](points, feats, boxes))
    with pytest.raises(ValueError, match=r"feats must have shape \[400, C\]"):
        POOLS[pool](points, feats[1:], boxes)
    boxes[7, 4] = math.nan
    with pytest.raises(ValueError, match=r"boxes\[7\]"):
        POOLS[pool](points, feats, boxes)


def test_oversized_outputs_are_refused():
    points, feats, boxes, _ = scene()
    with pytest.raises(ValueError, match="limit"):
        F.roiaware_pool3d(points, feats, boxes, 1024)
    with pytest.raises(ValueError, match="GiB"):
        F.roipoint_pool3d(points, feats, boxes, 2**31 - 1)
