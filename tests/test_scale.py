"""Large inputs work, impossible ones are refused at once, and memory does not grow."""

import gc
import os
import weakref
from pathlib import Path

import pytest
import torch
from helpers import assert_near, on_x_axis, random_coords, random_tensor

import torchsparse3d as ts3
import torchsparse3d.nn as spnn
import torchsparse3d.nn.functional as F

ROWS, CHANNELS = 8_400_000, 256


@pytest.fixture
def huge():
    """Isolated voxels with over 2^31 features, of which only the last row is not zero."""
    if torch.cuda.mem_get_info()[0] < 36 * 2**30:
        pytest.skip("needs 36 GiB of free GPU memory")
    number = torch.arange(ROWS, device="cuda")
    coords = 2 * torch.stack(torch.unravel_index(number, (1, 210, 200, 200)), 1)
    feats = torch.zeros(ROWS, CHANNELS, dtype=torch.float16, device="cuda")
    feats[-1] = torch.arange(1, CHANNELS + 1)
    yield ts3.SparseTensor(feats.requires_grad_(), coords)
    feats.data = feats.new_empty(0)
    torch.cuda.empty_cache()


def assert_only_the_last_row(tensor, expected):
    assert torch.equal(tensor[-1], expected)
    assert tensor[:-1].max() == tensor[:-1].min() == 0


@pytest.mark.gpu
@pytest.mark.no_sanitizer
@pytest.mark.parametrize("kernel_device", ["cuda", "sm80"], indirect=True)
@pytest.mark.parametrize("groups", [1, CHANNELS])
def test_convolution_of_over_2_to_31_elements(huge, kernel_device, groups):
    weight = torch.zeros(CHANNELS, CHANNELS // groups, 3, 3, 3).to(huge.feats)
    weight[:, :, 1, 1, 1] = torch.eye(CHANNELS) if groups == 1 else 1
    out = F.conv3d(huge, weight.requires_grad_(), groups=groups).feats
    last = huge.feats[-1].detach()
    assert_only_the_last_row(out, last)
    feats_grad, weight_grad = torch.autograd.grad(out, (huge.feats, weight), out.detach() / 4)
    assert_only_the_last_row(feats_grad, last / 4)
    expected = torch.zeros_like(weight)
    expected[:, :, 1, 1, 1] = last[:, None] / 4 * (last if groups == 1 else last[:, None])
    assert torch.equal(weight_grad, expected)


@pytest.mark.gpu
@pytest.mark.no_sanitizer
def test_batch_norm_of_over_2_to_31_elements(huge):
    norm = spnn.BatchNorm(CHANNELS, eps=1.0, momentum=1.0).cuda()
    out = norm(huge).feats
    last = huge.feats[-1].detach().double()
    assert_near(norm.running_mean, last / ROWS, 1e-4)
    assert_near(out[-1], last / (1 + last**2 / ROWS).sqrt(), 1e-3)
    feats_grad, bias_grad = torch.autograd.grad(out, (huge.feats, norm.bias), huge.feats.detach())
    assert_near(bias_grad, last, 1e-6)
    assert_near(feats_grad[-1], last / (1 + last**2 / ROWS) ** 1.5, 1e-3)


@pytest.mark.gpu
@pytest.mark.no_sanitizer
def test_segments_of_over_2_to_31_elements(huge):
    rows = torch.arange(ROWS, device="cuda")
    out = F.spvoxelize(huge.feats, rows, torch.ones_like(rows))
    last = huge.feats[-1].detach()
    assert_only_the_last_row(out, last)
    assert_only_the_last_row(torch.autograd.grad(out, huge.feats, out.detach())[0], last)
    assert torch.equal(F.global_max_pool(huge.detach())[0], last)


@pytest.mark.no_sanitizer
def test_ten_million_points_through_voxelize(device):
    points = torch.rand(10_000_000, 3, device=device) * 128
    x, rows = F.voxelize(points, torch.ones_like(points[:, :1]), 1.0, reduce="sum")
    cells = points.int()
    counts = torch.bincount((cells[:, 0] * 128 + cells[:, 1]) * 128 + cells[:, 2])
    assert torch.equal(x.feats[:, 0].long(), counts[counts > 0])
    assert torch.equal(x.coords[rows, 1:], cells)


@pytest.mark.gpu
@pytest.mark.no_sanitizer
def test_ten_million_points_through_chamfer():
    # A jittered lattice: each point's nearest in the other cloud is its own twin.
    number = torch.randperm(10_000_000, device="cuda")
    x = torch.stack(torch.unravel_index(number, (250, 200, 200)), 1).float()
    y = (x + 0.2 * torch.rand_like(x)).flip(0)
    nearest = F.nn_distance(x, y)
    twins = torch.arange(len(x), device="cuda").flip(0)
    assert torch.equal(nearest.idx1, twins) and torch.equal(nearest.idx2, twins)
    offsets = (x - y.flip(0)).double()
    loss = F.chamfer_distance(x.requires_grad_(), y)
    assert_near(loss, 2 * offsets.square().sum(1).mean(), 1e-5)
    assert_near(torch.autograd.grad(loss, x)[0], 4 * offsets / len(x), 1e-5)


def test_what_cannot_fit_is_refused_before_allocating(device):
    wide = on_x_axis([0], device=device, spatial_shape=2**20)
    many = random_tensor(1, 512, device, batch_size=2**31 - 1)
    block = ts3.SparseTensor(torch.ones(100_000, 1), random_coords(100_000, (50, 50, 50)))
    block, boxes = block.to(device), torch.zeros(1000, 7, device=device)
    boxed = ts3.SparseTensor(block.feats, block.coords, spatial_shape=50)
    generate = spnn.Conv3d(1, 1, 32, 32, padding=0, transposed=True, generative=True).to(device)
    for call in [
        wide.dense,
        on_x_axis([2**31 - 1], device=device).replace_feats(many.feats).dense,
        lambda: F.to_bev(wide),
        lambda: F.to_bev(wide, "max"),
        lambda: F.global_avg_pool(many),
        lambda: F.group_norm(many, 1),
        many.unbind,
        lambda: F.upsample(block, 32, generative=True),
        lambda: generate(block),
        lambda: generate(boxed),
        lambda: F.roi_grid_points(boxes, 1024),
        lambda: F.roi_pool3d(wide, boxes, 1024),
        lambda: F.roiaware_pool3d(boxes[:, :3], boxes, boxes, 1024),
        lambda: F.box_iou3d(boxes[:1].expand(10**7, 7), boxes[:1].expand(10**7, 7)),
        lambda: F.knn(boxes, boxes, 2**30),
        lambda: F.voxel_query(wide, boxes[:1, :3].expand(10**8, 3), 1.0, 1.0, 2**16),
    ]:
        with pytest.raises(ValueError, match=r"GiB|the limit"):
            call()


def memory_in_use(device):
    if device == "cuda":
        return torch.cuda.memory_allocated()
    statm = Path("/proc/self/statm")
    if not statm.exists():
        pytest.skip("resident memory is read from /proc")
    return int(statm.read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.fixture
def no_garbage_collector():
    gc.disable()
    yield
    gc.enable()


def assert_memory_is_flat(step, steps, device):
    for _ in range(steps // 10):
        step()
    before = memory_in_use(device)
    for _ in range(steps):
        step()
    assert memory_in_use(device) - before <= (0 if device == "cuda" else 2**20)


def down_and_up():
    return spnn.Sequential(
        spnn.Conv3d(2, 4, 2, 2),
        spnn.BatchNorm(4),
        spnn.ReLU(),
        spnn.Conv3d(4, 2, 2, 2, transposed=True),
        spnn.Conv3d(2, 2),
    )


@pytest.mark.no_sanitizer
@pytest.mark.parametrize("fresh", [False, True], ids=["fixed", "fresh"])
def test_memory_is_flat_over_1000_steps(device, fresh, no_garbage_collector):
    model, fixed = down_and_up().to(device), random_tensor(200, 2, device)

    def step():
        model(random_tensor(200, 2, device) if fresh else fixed).feats.sum().backward()

    assert_memory_is_flat(step, 1000, device)


@pytest.mark.no_sanitizer
def test_memory_is_flat_over_10000_voxelize_calls(no_garbage_collector):
    points = torch.randn(100, 3)
    assert_memory_is_flat(lambda: F.voxelize(points, points, 0.5), 10_000, "cpu")


def test_maps_go_with_the_last_tensor(device, no_garbage_collector):
    x = random_tensor(50, 2, device)
    model = down_and_up().to(device)
    coarse = model[0](x)
    out = model(x)
    out.feats.sum().backward()
    sites = [weakref.ref(tensor._voxels.sites) for tensor in (x, coarse)]
    del coarse, out
    assert sites[0]() is not None and sites[1]() is None
    del x
    assert sites[0]() is None
