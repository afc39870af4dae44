import copy
import math

import pytest
import torch
from helpers import assert_near, random_coords
from reference.box import random_boxes, voxel_query

import torchsparse3d as ts3
import torchsparse3d.nn as spnn
import torchsparse3d.nn.functional as F

VOXEL, RANGE, GRID, WINDOW = (0.3, 0.4, 0.5), (-3, -3.2, -2, 3, 3.2, 2), (3, 2, 2), (3, 2, 1)


def make_levels(device="cpu", dtype=torch.float64):
    return [
        ts3.SparseTensor(
            torch.randn(rows, channels).to(device, dtype).requires_grad_(),
            random_coords(rows, shape).to(device),
            stride,
        )
        for rows, channels, shape, stride in [(900, 4, (20, 16, 8), 1), (200, 8, (10, 8, 4), 2)]
    ]


def make_pool(channels=7):
    options = {
        "radii": (0.7, 1.5),
        "grid_size": GRID,
        "channels": channels,
        "k": 5,
        "window": WINDOW,
    }
    pool = spnn.RoIGridPool((4, 8), VOXEL, point_range=RANGE, **options)
    for parameter in pool.parameters():
        torch.nn.init.normal_(parameter)
    return pool


def unfused(pool, levels, boxes, box_batch):
    query = F.roi_grid_points(boxes, GRID).view(-1, 3)
    batch = box_batch.repeat_interleave(math.prod(GRID))
    feats, offsets = [], []
    for level, x in enumerate(levels):
        rows, centres = voxel_query(x, query, batch, VOXEL, RANGE[:3], pool.radii[level], 5, WINDOW)
        found = (rows >= 0)[..., None]
        assert found.any() and not found.all()
        feats.append(pool.feature_norms[level](pool.feature_linears[level](x.feats))[rows] * found)
        offsets.append((centres[rows] - query[:, None]) * found @ pool.offset_weight[level].t())
    encoded = pool.offset_norm(torch.cat(offsets, 2).transpose(1, 2)).transpose(1, 2)
    pooled = (torch.cat(feats, 2) + encoded).relu().max(1).values
    out = pool.out_norm(pooled @ torch.block_diag(*pool.out_weight).t()).relu()
    return out.view(len(boxes), *GRID, -1).movedim(4, 1)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize(("radius", "k"), [(0.9, 4), (math.inf, 40)])
def test_voxel_query_equals_brute_force(any_device, dtype, radius, k):
    query, batch = (2.5 * torch.randn(150, 3)).to(dtype), torch.randint(2, (150,))
    query[0, 1], query[1, 0] = math.nan, math.inf
    options = {"window": WINDOW, "batch": batch.to(any_device), "point_range": RANGE}
    for x in make_levels(any_device):
        expected, _ = voxel_query(x, query, batch, VOXEL, RANGE[:3], radius, k, WINDOW)
        found = F.voxel_query(x, query.to(any_device), VOXEL, radius, k, **options)
        assert torch.equal(found.cpu(), expected)


@pytest.mark.parametrize("window", [(0, 0, 0), (1, 0, 40), (7, 6, 9), (30, 20, 2), (64, 64, 1)])
@pytest.mark.parametrize("outlier", [0, 10**5])
def test_voxel_query_in_large_windows_and_deep_indices(device, window, outlier):
    coords = random_coords(3000, (30, 25, 70), low=-9)
    coords[0, 1:] += outlier
    x = ts3.SparseTensor(torch.ones(3000, 1, device=device), coords.to(device))
    query, batch = 8 * torch.randn(60, 3).double() + 4, torch.randint(2, (60,))
    for k in (7, 300):
        expected, _ = voxel_query(x, query, batch, VOXEL, (0, 0, 0), 9, k, window)
        found = F.voxel_query(
            x, query.to(device), VOXEL, 9, k, window=window, batch=batch.to(device)
        )
        assert torch.equal(found.cpu(), expected)


def test_voxel_query_includes_the_radius_and_checks_samples(device):
    coords = torch.tensor([[0, 2, 0, 0], [0, -2, 0, 0], [0, 0, 0, -2], [0, 2, 1, 0]], device=device)
    x = ts3.SparseTensor(torch.ones(4, 1, device=device), coords)
    query = torch.full((1, 3), 0.5, device=device)
    assert F.voxel_query(x, query, 1, 2, 5).tolist() == [[2, 1, 0, 2, 2]]
    assert F.voxel_query(x, query[:0], 1, 2).shape == (0, 16)
    with pytest.raises(ValueError, match=r"batch\[0\] is 1, outside batch size 1"):
        F.voxel_query(x, query, 1, 2, batch=coords.new_ones(1))
    with pytest.raises(ValueError, match="batch must be given"):
        F.voxel_query(make_levels(device)[0], query, 1, 2)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 2e-4)])
@pytest.mark.parametrize(("hooked", "channels"), [(False, 7), (False, 16), (True, 7)])
def test_equals_unfused_layers(any_device, training, dtype, tolerance, hooked, channels):
    levels, boxes, box_batch = make_levels(), random_boxes(9, 3), torch.randint(2, (9,))
    boxes[0, 2] = 9
    reference = make_pool(channels).double()
    unfused(reference, levels, boxes, box_batch)  # moves the running statistics
    pool = copy.deepcopy(reference.train(training)).to(any_device, dtype)
    calls = []
    if hooked:
        pool.feature_norms[1].register_forward_hook(lambda *_: calls.append(1))
    inputs = [x.detach().to(any_device, dtype) for x in levels]
    leaves = [x.feats.requires_grad_() for x in inputs]
    expected = unfused(reference, levels, boxes, box_batch)
    out = pool(inputs, boxes.to(any_device, dtype), box_batch.to(any_device))
    assert_near(out, expected, tolerance)
    assert len(calls) == hooked
    for (name, buffer), wanted in zip(pool.named_buffers(), reference.buffers()):
        assert_near(buffer, wanted, tolerance, name)
    grad = torch.randn_like(expected)
    wanted = torch.autograd.grad(
        expected, [*(x.feats for x in levels), *reference.parameters()], grad
    )
    grads = torch.autograd.grad(out, [*leaves, *pool.parameters()], grad.to(any_device, dtype))
    for actual, exact in zip(grads, wanted):
        assert_near(actual, exact, tolerance, "gradients")


def stop_tracking(pool):
    pool.offset_norm.track_running_stats = False


def average_cumulatively(pool):
    pool.offset_norm.momentum = None


def drop_affine(pool):
    pool.offset_norm = torch.nn.BatchNorm1d(pool.out_channels, affine=False)


def share_a_norm(pool):
    pool.feature_norms[1] = pool.feature_norms[0]


def freeze_some(pool):
    pool.feature_norms[0].eval(), pool.offset_norm.eval()
    pool.feature_norms[1].eps, pool.feature_norms[1].momentum = 0.5, 0.7


@pytest.mark.parametrize(
    "change", [stop_tracking, average_cumulatively, drop_affine, share_a_norm, freeze_some]
)
def test_the_norms_keep_their_settings(device, change):
    reference = make_pool(8)
    change(reference)
    levels, boxes, box_batch = make_levels(), random_boxes(9, 3), torch.randint(2, (9,))
    pool, inputs = copy.deepcopy(reference).to(device), [x.to(device).float() for x in levels]
    out = pool(inputs, boxes.to(device), box_batch.to(device))
    assert_near(out, unfused(reference.double(), levels, boxes, box_batch), 2e-4)
    for (name, buffer), wanted in zip(pool.named_buffers(), reference.buffers()):
        assert_near(buffer, wanted, 2e-4, name)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("channels", [7, 12])
def test_autocast(device, dtype, channels):
    pool, levels = make_pool(channels).to(device), make_levels(device, torch.float32)
    boxes, box_batch = random_boxes(9, 3).to(device), torch.randint(2, (9,), device=device)
    with torch.autocast(device, dtype):
        out = pool(levels, boxes, box_batch)
    assert out.dtype == dtype
    assert_near(out, pool(levels, boxes, box_batch), 0.04)
    out.float().square().mean().backward()
    assert all(p.grad.dtype == torch.float32 and p.grad.isfinite().all() for p in pool.parameters())


def test_backward_repeats_under_the_deterministic_flag(device, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    pool, levels = make_pool().to(device), make_levels(device, torch.float32)
    loss = pool(levels, random_boxes(300).to(device), torch.randint(2, (300,), device=device)).sum()
    (usual,) = torch.autograd.grad(loss, levels[1].feats, retain_graph=True)
    torch.use_deterministic_algorithms(True)
    try:
        grads = [torch.autograd.grad(loss, levels[1].feats, retain_graph=True)[0] for _ in range(5)]
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(torch.equal(grads[0], other) for other in grads)
    assert_near(grads[0], usual, 1e-4)


@pytest.mark.parametrize(("box_count", "voxel_count"), [(0, 50), (3, 0)])
def test_no_boxes_or_no_voxels(device, box_count, voxel_count):
    pool = make_pool().to(device)
    levels = [
        ts3.SparseTensor(x.feats[:voxel_count], x.coords[:voxel_count], batch_size=2)
        for x in make_levels(device, torch.float32)
    ]
    out = pool(levels, random_boxes(box_count).to(device), torch.ones(box_count).long().to(device))
    assert out.shape == (box_count, pool.out_channels, *GRID)
    out.sum().backward()
    for tensor in [out, *pool.buffers(), *(parameter.grad for parameter in pool.parameters())]:
        assert tensor.isfinite().all()


def test_errors(device):
    pool, levels = make_pool().to(device), make_levels(device, torch.float32)
    boxes, box_batch = random_boxes(3).to(device), torch.arange(3, device=device)
    before = copy.deepcopy(pool.state_dict())
    with pytest.raises(ValueError, match=r"box_batch\[2\] is 2, outside batch size 2"):
        pool(levels, boxes, box_batch)
    with pytest.raises(ValueError, match="box_batch must be given"):
        pool(levels, boxes)
    with pytest.raises(ValueError, match=r"levels\[0\].feats must have shape \[N, 4\]"):
        pool(levels[::-1], boxes, box_batch)
    with pytest.raises(TypeError, match=r"levels\[1\].feats has dtype torch.float16, but"):
        pool([levels[0], levels[1].half()], boxes, box_batch // 2)
    boxes[1, 0] = math.inf
    with pytest.raises(ValueError, match=r"boxes\[1\]"):
        pool(levels, boxes, box_batch // 2)
    assert all(torch.equal(value, before[name]) for name, value in pool.state_dict().items())
    with pytest.raises(ValueError, match="one value for each level"):
        spnn.RoIGridPool((4,), VOXEL)
    with pytest.raises(ValueError, match="at most 8 levels, got 9"):
        spnn.RoIGridPool([4] * 9, VOXEL, radii=[1] * 9)
    pool.offset_norm = torch.nn.GroupNorm(1, pool.out_channels)
    with pytest.raises(TypeError, match=r"offset_norm .* got GroupNorm"):
        pool(levels, boxes[:1], box_batch[:1])


@pytest.mark.gpu
def test_a_cuda_graph_replays_it_on_new_boxes():
    pool, levels = make_pool(8).cuda().eval(), make_levels("cuda", torch.float32)
    boxes, box_batch = random_boxes(9, 3).cuda(), torch.randint(2, (9,)).cuda()
    with torch.no_grad():
        pool(levels, boxes, box_batch)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = pool(levels, boxes, box_batch)
        boxes.copy_(random_boxes(9, 3))
        graph.replay()
        assert torch.equal(out, pool(levels, boxes, box_batch))
