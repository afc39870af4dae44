"""OpenPCDet's compiled modules, called as its Python calls them."""

import itertools
import math

import numpy as np
import pytest
import torch
from reference import box, extensions, point
from torch.testing import assert_close

from torchsparse3d.compat._extensions.pcdet import (
    batch,
    ingroup,
    iou_nms,
    kitti_iou,
    roiaware,
    roipoint,
    stack,
)


@pytest.fixture
def ints(device):
    return lambda *shape: torch.zeros(shape, dtype=torch.int32, device=device)


def boxes_on(device, count, spread=3.0):
    return box.random_boxes(count, spread, torch.float32).to(device)


def areas(a, b):
    return torch.tensor([[box.clipped_area(p, q) for q in b.tolist()] for p in a.tolist()])


def ious(a, b):
    shared = areas(a, b)
    return shared / ((a[:, 3:4] * a[:, 4:5] + b[:, 3] * b[:, 4]).cpu() - shared)


def test_overlaps(device):
    a, b = boxes_on(device, 12), boxes_on(device, 12)
    shared, iou = areas(a, b), ious(a, b)
    a[0, 3], shared[0], iou[0] = math.inf, 0, 0
    for call, expected in [
        (iou_nms.boxes_overlap_bev_gpu, shared),
        (iou_nms.boxes_iou_bev_gpu, iou),
        (iou_nms.paired_boxes_overlap_bev_gpu, shared.diag()[:, None]),
        (iou_nms.boxes_aligned_iou_bev_cpu, iou.diag()[:, None]),
    ]:
        out = torch.full(expected.shape, math.nan, device=device)
        call(a.requires_grad_(), b, out)
        assert_close(out.cpu(), expected, atol=1e-5, rtol=1e-5)
        assert not out.requires_grad


@pytest.mark.parametrize("turned", [True, False])
def test_nms(device, turned):
    boxes, keep = boxes_on(device, 60), torch.empty(60, dtype=torch.int64)
    count = (iou_nms.nms_gpu if turned else iou_nms.nms_normal_gpu)(boxes, keep, 0.2)
    boxes[:, 6] *= turned
    assert keep[:count].tolist() == box.greedy_nms(ious(boxes, boxes), -torch.arange(60), 0.2)


def test_the_kitti_scorers_angles_are_clockwise():
    long, small = np.array([[0, 0, 8, 1, math.pi / 4]]), np.array([[2, -2, 0.5, 0.5, 0]] * 2)
    small[1, 1] = 2
    for criterion, expected in [(-1, 1 / 32), (0, 1), (1, 1 / 32), (2, 0.25)]:
        found = kitti_iou.rotate_iou_gpu_eval(long, small, criterion)
        np.testing.assert_allclose(found, [[expected, 0]], rtol=1e-5)
    assert kitti_iou.rotate_iou_gpu_eval(long[:0], small).shape == (0, 2)


def test_points_in_boxes(device, ints):
    boxes, points = boxes_on(device, 16).view(2, 8, 7), 2 * torch.randn(2, 300, 3, device=device)
    roiaware.points_in_boxes_gpu(boxes, points, out := ints(2, 300))
    for ours, own_boxes, own_points in zip(out, boxes, points):
        inside = box.membership(own_points, own_boxes)[0]
        assert torch.equal(ours.long(), inside.byte().argmax(0).where(inside.any(0), -1))

    cubes = torch.tensor([[0, 0, 0, 2, 2, 2, 0.0], [1, 0, 0, 2, 2, 2, 0]], device=device)
    edges = cubes.new_tensor([[1.009, 0, 0], [0, -1.009, 1], [1.011, 0, 0], [0, 0, 1.005]])
    roiaware.points_in_boxes_cpu(cubes, edges, mask := ints(2, 4))
    assert mask.tolist() == [[1, 1, 0, 0], [1, 1, 1, 0]] and cubes[0, 3] == 2


def test_part_a2s_targets_stay_between_0_and_1(device, ints):
    boxes = torch.tensor([[[3, 1, 0, 4, 2, 2, 0.7], [0.0] * 7]], device=device)
    cos, sin = boxes[0, 0, 6].cos(), boxes[0, 0, 6].sin()
    local = 2 * torch.rand(2000, 3, device=device) - 1
    local[:, 1] = 1 + 1e-4 * local[:, 1]  # on either side of a face
    turn = boxes.new_tensor([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])
    points = local @ turn + boxes[0, 0, :3]
    roiaware.points_in_boxes_gpu(boxes, points[None], out := ints(1, 2000))
    targets = (points - boxes[0, 0, :3]) @ turn.T / boxes[0, 0, 3:6] + 0.5
    assert targets[out[0] == 0].max() <= 1 and (out[0][local[:, 1] < 1 - 2e-5] == 0).all()


@pytest.mark.parametrize("size", [0, 900])
@pytest.mark.parametrize("method", [0, 1])
def test_roiaware_pooling_keeps_the_first_points_of_a_bin(device, ints, method, size):
    rois, points = boxes_on(device, 4, 1.0), torch.randn(size, 3, device=device)
    feats, sizes = point.lattice(size, 5).to(device).requires_grad_(), (3, 2, 4)
    argmax, contents, pooled = ints(4, *sizes, 5), ints(4, *sizes, 4), ints(4, *sizes, 5).float()
    roiaware.forward(rois, points, feats, argmax, contents, pooled, method)

    inside, local = box.membership(points, rois)
    bins = ((local / rois[:, None, 3:6] + 0.5) * local.new_tensor(sizes)).long()
    expected = torch.zeros_like(pooled) + 0 * feats.sum()
    for roi, *place in itertools.product(range(4), *map(range, sizes)):
        rows = (inside[roi] & (bins[roi] == bins.new_tensor(place)).all(1)).nonzero()[:3, 0]
        if len(rows):
            members = feats[rows]
            expected[(roi, *place)] = members.mean(0) if method else members.max(0).values
    grad_out, grad_in = torch.randn_like(pooled), torch.zeros_like(feats)
    roiaware.backward(contents, argmax, grad_out, grad_in, method)
    assert_close((pooled, grad_in), (expected, *torch.autograd.grad(expected, feats, grad_out)))
    assert contents[..., 0].max() == (3 if size else 0)


def test_roi_point_pooling(device, ints):
    boxes, scene = boxes_on(device, 10).view(2, 5, 7), 2 * torch.randn(2, 90, 5, device=device)
    boxes[1, 2, 0] = 99
    pooled, empty = scene.new_zeros(2, 5, 6, 5), ints(2, 5)
    roipoint.forward(scene[..., :3], boxes, scene[..., 3:], pooled, empty)
    for b, r in itertools.product(range(2), range(5)):
        rows = box.membership(scene[b, :, :3], boxes[b])[0][r].nonzero()[:, 0].tolist()
        assert empty[b, r] == (not rows)
        assert (pooled[b, r] == (scene[b, (rows * 6)[:6]] if rows else 0)).all()


def test_ingroup_indices(device):
    groups = torch.tensor([5, 0, 5, 5, 2, 0], device=device)
    ingroup.forward(groups, out := torch.empty_like(groups))
    assert out.tolist() == [0, 0, 1, 2, 0, 1]


def test_padded_point_ops(device, ints):
    xyz, feats = point.lattice(2, 1100, 3, side=3).to(device), torch.randn(2, 4, 1100).to(device)
    batch.farthest_point_sampling_wrapper(2, 1100, 30, xyz, None, chosen := ints(2, 30))
    assert chosen.tolist() == [extensions.block_sample(cloud, 30, 1024) for cloud in xyz]
    centres = xyz[:, :7] * 2
    batch.ball_query_wrapper(2, 1100, 7, 0.5, 3, centres, xyz, idx := ints(2, 7, 3))
    balls = [[extensions.ball(q, x, 0.5, 3, [0] * 3) for q in c] for c, x in zip(centres, xyz)]
    assert idx.tolist() == balls

    batch.three_nn_wrapper(2, 7, 1100, centres, xyz, squares := xyz.new_empty(2, 7, 3), idx)
    expected = point.knn(centres[1], xyz[1], 3)
    assert (squares[1].tolist(), idx[1].tolist()) == (expected[0].tolist(), expected[1].tolist())
    grouped = torch.stack([f[:, rows.long()] for f, rows in zip(feats.requires_grad_(), idx)])
    for forward, backward, inputs, expected in [
        (batch.group_points_wrapper, batch.group_points_grad_wrapper, [idx], grouped),
        (
            batch.three_interpolate_wrapper,
            batch.three_interpolate_grad_wrapper,
            [idx, squares],
            (grouped * squares[:, None]).sum(3),
        ),
    ]:
        forward(2, 4, 1100, 7, feats, *inputs, out := torch.empty_like(expected))
        backward(2, 4, 1100, 7, out, *inputs, grad := torch.zeros_like(feats))
        wanted = torch.autograd.grad(expected, feats, out, retain_graph=True)
        assert_close((out, grad), (expected, *wanted))


def test_stacked_point_ops(device, ints):
    sizes, query_sizes = [30, 2, 50], [4, 3, 6]
    counts, query_counts = (torch.tensor(s, device=device).int() for s in (sizes, query_sizes))
    xyz, queries = point.lattice(82, 3, side=3).to(device), point.lattice(13, 3, side=5).to(device)
    clouds, starts = xyz.split(sizes), [0, 30, 32]
    samples = [b for b, size in enumerate(query_sizes) for _ in range(size)]
    firsts = torch.tensor([[starts[b]] for b in samples], device=device)

    stack.stack_farthest_point_sampling_wrapper(xyz, None, counts, chosen := ints(13), query_counts)
    expected = [extensions.block_sample(c, k, 1024) for c, k in zip(clouds, query_sizes)]
    assert (chosen - firsts[:, 0]).tolist() == list(itertools.chain(*expected))

    stack.ball_query_wrapper(3, 13, 0.6, 3, queries, query_counts, xyz, counts, idx := ints(13, 3))
    balls = [extensions.ball(q, clouds[b], 0.6, 3, [-1, 0, 0]) for q, b in zip(queries, samples)]
    assert idx.tolist() == balls and [-1, 0, 0] in balls

    feats, idx = torch.randn(82, 5, device=device, requires_grad=True), idx.clamp(min=0)
    out, grad = feats.new_empty(13, 5, 3), torch.zeros_like(feats)
    stack.group_points_wrapper(3, 13, 5, 3, feats, counts, idx, query_counts, out)
    stack.group_points_grad_wrapper(3, 13, 5, 82, 3, out, idx, query_counts, counts, grad)
    expected = feats[idx + firsts].mT
    assert_close((out, grad), (expected, *torch.autograd.grad(expected, feats, out)))

    stack.three_nn_wrapper(queries, query_counts, xyz, counts, squares := xyz.new_empty(13, 3), idx)
    found = [point.knn(query[None], clouds[b], 3) for query, b in zip(queries, samples)]
    assert torch.equal(squares.cpu().double(), torch.cat([pair[0] for pair in found]))
    assert torch.equal((idx - firsts).cpu(), torch.cat([pair[1] for pair in found]).clamp(min=0))

    weight, out, grad = torch.rand_like(squares), feats.new_empty(13, 5), torch.zeros_like(feats)
    stack.three_interpolate_wrapper(feats, idx, weight, out)
    stack.three_interpolate_grad_wrapper(out, idx, weight, grad)
    expected = (feats[idx.long()] * weight[..., None]).sum(1)
    assert_close((out, grad), (expected, *torch.autograd.grad(expected, feats, out)))
    with pytest.raises(ValueError, match="hold 85 rows in all, but the tensor has 82"):
        stack.three_nn_wrapper(queries, query_counts, xyz, counts + 1, squares, idx)


def test_voxel_query(device, ints):
    cells = (torch.rand(2, 4, 6, 7) < 0.3).nonzero()
    cells = cells[torch.randperm(len(cells))]
    table = torch.full((2, 4, 6, 7), -1, dtype=torch.int32)
    table[tuple(cells.T)] = torch.arange(len(cells), dtype=torch.int32)
    homes = torch.cat([torch.randint(2, (200, 1)), torch.randint(-2, 8, (200, 3))], 1)
    xyz, queries = cells[:, 1:].flip(1) + 0.5, homes[:, 1:].flip(1) + torch.randint(2, (200, 3)) / 2
    inputs = (tensor.to(device) for tensor in (queries, xyz, homes.int(), table))
    stack.voxel_query_wrapper(200, 4, 6, 7, 4, 2.0, 1, 2, 1, *inputs, idx := ints(200, 4))
    near = ((cells - homes[:, None]).abs() <= torch.tensor([0, 1, 2, 1])).all(2)
    for ours, hits in zip(idx.tolist(), near & (point.pairwise(queries, xyz) <= 4)):
        rows = sorted(hits.nonzero()[:, 0].tolist(), key=cells.tolist().__getitem__)
        assert ours == ((rows + rows[:1] * 4)[:4] or [-1, 0, 0, 0])
