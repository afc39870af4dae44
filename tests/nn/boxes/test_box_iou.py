import math

import pytest
import torch
from helpers import FLOATS, assert_near, short_name
from reference.box import clipped_area, outline, paired_iou, random_boxes

import torchsparse3d.nn as spnn
import torchsparse3d.nn.functional as F

both_ious = pytest.mark.parametrize("iou", [F.box_iou_bev, F.box_iou3d])


def awkward_pairs():
    """Identical, turned, touching, nested and almost equal boxes."""
    a = random_boxes(40)
    heading = torch.stack([a[:, 6].cos(), a[:, 6].sin()], 1)
    others = [a.clone() for _ in range(9)]
    others[1][:, 6] += math.pi
    others[2][:, 6] += math.pi / 2
    others[3][:, :2] += heading * a[:, 3:4]
    others[4][:, :2] += heading * a[:, 3:4] / 2
    others[5][:, 3:6] /= 3
    others[6][:, 6] += 1e-6
    others[7] += 1e-7 * torch.randn_like(a)
    others[8][:, 2] += a[:, 5]
    return a.repeat(10, 1), torch.cat([*others, random_boxes(40)])


@both_ious
@pytest.mark.parametrize("dtype", FLOATS, ids=short_name)
def test_matrix_equals_polygon_clipping(any_device, iou, dtype):
    a, b = random_boxes(13, dtype=dtype), random_boxes(17, dtype=dtype)
    expected = paired_iou(a.repeat_interleave(17, 0), b.repeat(13, 1), iou is F.box_iou3d)
    actual = iou(a.to(any_device), b.to(any_device).t().contiguous().t())
    assert actual.dtype == (dtype if dtype == torch.float64 else torch.float32)
    assert_near(actual, expected.view(13, 17), 1e-12 if dtype == torch.float64 else 2e-6)
    assert torch.equal(actual.cpu().flatten() == 0, expected == 0)


@both_ious
@pytest.mark.parametrize("reference", ["clipping", "shapely"])
@pytest.mark.parametrize(
    ("dtype", "offset"),
    [(torch.float32, 0), (torch.float32, 1e4), (torch.float64, 0), (torch.float64, 5e6)],
)
def test_awkward_pairs(device, iou, reference, dtype, offset):
    options = {}
    if reference == "shapely":
        shapely = pytest.importorskip("shapely")
        # Without a grid, GEOS itself can fail on edges that almost coincide.
        options["shared_area"] = lambda *boxes: (
            shapely.intersection(
                *(shapely.Polygon(outline(b)) for b in boxes), grid_size=1e-12
            ).area
        )
    shift = torch.tensor([offset, -offset, 0, 0, 0, 0, 0])
    a, b = ((boxes + shift).to(dtype) for boxes in awkward_pairs())
    actual = iou(a.to(device), b.to(device), paired=True)
    expected = paired_iou(a, b, iou is F.box_iou3d, **options)
    assert_near(actual, expected, 1e-10 if dtype == torch.float64 else 3e-6)
    assert (actual[:40] == 1).all() and actual.min() >= 0 and actual.max() <= 1


@both_ious
def test_known_values_with_finite_gradients(device, iou):
    car, cube = [-49.3915, 17.5002, 0, 6.41644, 2.78625, 1, 3.13511], [0, 0, 0, 1, 1, 1, 0]
    a = torch.tensor([car, car, cube, cube, cube], device=device)
    b = a.clone()
    b[:, 6] += math.pi * torch.tensor([0, 1, 1, 0.5, 0.25], device=device)
    values = iou(a.requires_grad_(), b.requires_grad_(), paired=True)
    assert values.tolist() == pytest.approx([1, 1, 1, 1, 0.707107], abs=1e-6)
    values.sum().backward()
    assert a.grad.abs().max() <= 2 and b.grad.abs().max() <= 2
    assert a.grad[0].abs().max() < 1e-6


@both_ious
def test_gradcheck(device, iou):
    a, b = (random_boxes(24, spread=1.5).to(device).requires_grad_() for _ in range(2))
    assert torch.autograd.gradcheck(lambda a, b: iou(a, b, paired=True), (a, b))


def test_gradients_in_half_precision_under_autocast(any_device):
    a, b = random_boxes(20, 1, torch.bfloat16), random_boxes(20, 1, torch.float32)
    exact = a.double().requires_grad_()
    F.box_iou3d(exact, b, paired=True).sum().backward()
    a = a.to(any_device).requires_grad_()
    with torch.autocast("cuda" if any_device == "cuda" else "cpu", torch.bfloat16):
        values = spnn.BoxIoU3d(paired=True)(a, b.to(any_device))
    assert values.dtype == torch.float32
    values.sum().backward()
    assert_near(a.grad, exact.grad, 8e-3)


@both_ious
def test_empty_and_flat_boxes(device, iou):
    boxes = random_boxes(3, spread=0).to(device)
    assert iou(boxes[:0], boxes).shape == (0, 3)
    assert iou(boxes, boxes[:0]).shape == (3, 0)
    flat = boxes.clone()
    flat[0, 3], flat[1, 3:5], flat[2, 3:6] = 0, -1, 0
    assert not iou(flat, torch.cat([flat, boxes])).any()
    iou(flat.requires_grad_(), boxes, paired=True).sum().backward()
    assert not flat.grad.any()


def test_errors(device):
    boxes = random_boxes(3).to(device)
    broken = boxes.clone()
    broken[2, 6] = math.inf
    with pytest.raises(ValueError, match=r"b\[2\]"):
        F.box_iou3d(boxes, broken)
    with pytest.raises(ValueError, match=r"b must have shape \[3, 7\]"):
        spnn.BoxIoUBEV(paired=True)(boxes, boxes[:2])
    with pytest.raises(RuntimeError, match="second derivative"):
        value = F.box_iou_bev(boxes.requires_grad_(), boxes, paired=True).sum()
        torch.autograd.grad(value, boxes, create_graph=True)


@pytest.mark.gpu
def test_devices_agree_bit_for_bit():
    boxes = random_boxes(500, dtype=torch.float32)
    assert torch.equal(F.box_iou3d(boxes, boxes), F.box_iou3d(boxes.cuda(), boxes.cuda()).cpu())


def test_intersection_area(device):
    a, b = random_boxes(30, spread=2), random_boxes(30, spread=2)
    a[0, 3], b[1] = -1, a[1]
    expected = a.new_tensor([[clipped_area(p, q) for q in b.tolist()] for p in a[1:].tolist()])
    expected = torch.cat([a.new_zeros(1, 30), expected])
    a, b = a.to(device).requires_grad_(), b.to(device).requires_grad_()
    torch.testing.assert_close(F.box_intersection_bev(a, b).cpu(), expected)
    torch.testing.assert_close(F.box_intersection_bev(a, b, paired=True).cpu(), expected.diag())
    assert torch.autograd.gradcheck(
        lambda a, b: F.box_intersection_bev(a, b, paired=True), (a[2:8], b[2:8])
    )
