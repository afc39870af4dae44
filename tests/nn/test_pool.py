"""Pooling and resampling, against loops over the voxels."""

import itertools
import math
from fractions import Fraction

import pytest
import torch
from helpers import (
    FLOATS,
    TOLERANCE,
    assert_matches,
    by_x,
    on_x_axis,
    random_coords,
    random_tensor,
    short_name,
)
from reference.conv import linked_sites

import torchsparse3d as ts3
import torchsparse3d.nn as spnn
import torchsparse3d.nn.functional as F

REDUCTIONS = {"mean": torch.mean, "sum": torch.sum, "max": lambda rows, dim: rows.max(dim).values}
# kernel, stride, padding, dilation
WINDOWS = [
    ((2, 2, 2), (2, 2, 2), (0, 0, 0), (1, 1, 1)),
    ((3, 3, 3), (2, 2, 2), (1, 1, 1), (1, 1, 1)),
    ((3, 2, 1), (1, 1, 1), (2, 0, 0), (2, 1, 1)),
    ((1, 4, 2), (3, 2, 1), (0, 2, 1), (1, 1, 2)),
]


def assert_reduces(out, feats, groups, reduce):
    """Row i of `out` is the reduction of the rows `groups[i]` of `feats`, or 0."""

    def reference(feats):
        zero = feats.new_zeros(feats.shape[1])
        return torch.stack([REDUCTIONS[reduce](feats[g], 0) if g else zero for g in groups])

    assert out.dtype == feats.dtype
    assert_matches(out, [feats], reference, TOLERANCE[feats.dtype])


def check_window_pool(device, dtype, reduce, window, shape):
    kernel, stride, padding, dilation = window
    coords = random_coords(80, (5, 6, 5), low=0 if shape else -3)
    feats = torch.randn(80, 18).to(device, dtype).requires_grad_()
    x = ts3.SparseTensor(feats, coords.to(device), spatial_shape=shape)
    layer = spnn.MaxPool3d if reduce == "max" else spnn.AvgPool3d
    out = layer(kernel, stride, padding=padding, dilation=dilation)(x)

    sites = coords
    if stride != (1, 1, 1):
        if shape:
            ones = torch.ones(1, 1, *shape), torch.ones(1, 1, *kernel)
            shape = torch.conv3d(*ones, None, stride, padding, dilation).shape[2:]
        sites = linked_sites(coords, *window, False, shape)
    assert out.coords.cpu().tolist() == sites.tolist()
    assert (out.stride, out.spatial_shape) == (stride, shape)
    row_of = {tuple(cell): row for row, cell in enumerate(coords.tolist())}
    groups = []
    for batch, *site in sites.tolist():
        axes = [range(s * o - p, s * o - p + d * k, d) for o, k, s, p, d in zip(site, *window)]
        cells = itertools.product([batch], *axes)
        groups.append([row_of[cell] for cell in cells if cell in row_of])
    assert_reduces(out.feats, feats, groups, reduce)


@pytest.mark.parametrize("reduce", ["max", "mean"])
@pytest.mark.parametrize("window", WINDOWS, ids=lambda window: str(window[0]))
def test_window_pools(any_device, reduce, window):
    for shape in (None, (5, 6, 5)):
        check_window_pool(any_device, torch.float32, reduce, window, shape)


@pytest.mark.parametrize("reduce", ["max", "mean"])
@pytest.mark.parametrize("dtype", FLOATS, ids=short_name)
def test_window_pools_in_every_dtype(device, reduce, dtype):
    check_window_pool(device, dtype, reduce, WINDOWS[1], None)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("channels", [0, 3, 32])
def test_pooling_is_the_same_without_a_gradient(any_device, dtype, channels):
    x = random_tensor(200, 32, any_device, dtype)
    part = x.replace_feats(x.feats[:, :channels].clone())
    x.feats.requires_grad_()
    for pool in (F.max_pool3d, F.avg_pool3d):
        result, whole = pool(part, 3, 2), pool(x, 3, 2)
        assert torch.equal(result.coords.cpu(), whole.coords.cpu())
        assert torch.equal(result.feats.cpu(), whole.feats.cpu()[:, :channels])


def test_absent_voxels_are_not_zeros(device):
    x = on_x_axis([0, 1, 2, 4, 5], [-3, -1, -math.inf, 1, math.nan], device)
    maxima = by_x(F.max_pool3d(x, 2))
    assert (maxima[0], maxima[1]) == (-1, -math.inf) and math.isnan(maxima[2])
    assert by_x(F.avg_pool3d(x, 2))[0] == -2


def test_a_half_mean_does_not_overflow(device):
    x = on_x_axis([0, 1], [60000, 60000], device).half()
    assert F.avg_pool3d(x, 2).feats.item() == F.global_avg_pool(x).item() == 60000


@pytest.mark.parametrize("reduce", ["max", "mean"])
@pytest.mark.parametrize("rows", [30, 1500])
@pytest.mark.parametrize("dtype", FLOATS, ids=short_name)
def test_global_pools(device, reduce, rows, dtype):
    coords = random_coords(rows, (12, 12, 12))
    coords[:, 0] *= 2
    feats = (torch.randn(rows, 5) - 4).to(device, dtype).requires_grad_()
    layer = spnn.GlobalMaxPool() if reduce == "max" else spnn.GlobalAvgPool()
    out = layer(ts3.SparseTensor(feats, coords.to(device), batch_size=4))
    groups = [(coords[:, 0] == sample).nonzero()[:, 0].tolist() for sample in range(4)]
    assert_reduces(out, feats, groups, reduce)


@pytest.mark.parametrize("mode", ["stack", "sum", "mean", "max"])
def test_to_bev(any_device, mode):
    x = random_tensor(70, 3, any_device, shape=(4, 5, 3), spatial_shape=(4, 6, 3), batch_size=3)
    feats, cells = x.feats.requires_grad_(), x.coords.cpu().tolist()
    out = spnn.ToBEV(mode)(x)
    if mode == "stack":
        expected = x.dense().detach().cpu().permute(0, 1, 4, 2, 3).reshape(3, 9, 4, 6)
        assert torch.equal(out.cpu(), expected)
        (grad,) = torch.autograd.grad(out, feats, out.detach())
        assert torch.equal(grad.cpu(), feats.cpu())
        return
    columns = itertools.product(range(3), range(4), range(6))
    groups = [[row for row, cell in enumerate(cells) if (*cell[:3],) == at] for at in columns]
    assert out.shape == (3, 3, 4, 6)
    assert_reduces(out.permute(0, 2, 3, 1).flatten(0, 2), feats, groups, mode)


def test_prune(any_device):
    x = random_tensor(50, 3, any_device, stride=2, spatial_shape=8)
    keep = (x.coords.cpu()[:, 0] == 0) & (torch.rand(50) < 0.6)
    feats = x.feats.requires_grad_()
    out = spnn.Prune()(x, keep.to(any_device))
    assert out.coords.cpu().tolist() == x.coords.cpu()[keep].tolist()
    assert (out.stride, out.spatial_shape, out.batch_size) == ((2, 2, 2), (8, 8, 8), 2)
    assert_matches(out.feats, [feats], lambda feats: feats[keep], 0)
    rows = torch.where(keep, keep.cumsum(0) - 1, -1)
    assert F.lookup(out, x.coords).cpu().tolist() == rows.tolist()


def test_children_of_pruned_voxels_get_the_bias(device):
    coarse = F.max_pool3d(on_x_axis([0, 1, 4], [1, 2, 4], device), 2)
    kept = F.prune(coarse, torch.tensor([False, True], device=device))
    weight, bias = torch.ones(1, 1, 2, 2, 2, device=device), torch.tensor([10.0], device=device)
    assert by_x(F.conv3d(kept, weight, bias, stride=2, transposed=True)) == {0: 10, 1: 10, 4: 14}


@pytest.mark.parametrize("mode", ["nearest", "trilinear"])
@pytest.mark.parametrize("voxels", ["finer", "generative", "target"])
@pytest.mark.parametrize("scale", [(2, 2, 2), (3, 1, 2)], ids=str)
def test_upsample(any_device, mode, voxels, scale):
    # In floating point, 3 / 147 * 147 is not 3.
    fine = ts3.SparseTensor(torch.ones(40, 1), random_coords(40, (7, 4, 6), low=-3), 49)
    x = F.max_pool3d(fine.to(any_device), scale, padding=0)
    feats = torch.randn(len(x.feats), 3).to(any_device).requires_grad_()
    coords, sites, target = x.coords.cpu(), fine.coords, None
    if voxels == "generative":
        sites = linked_sites(coords, scale, scale, (0, 0, 0), (1, 1, 1), True)
    elif voxels == "target":
        sites = random_coords(300, (9, 6, 8), samples=3, low=-4)
        target = ts3.SparseTensor(torch.ones(300, 1), sites, 49).to(any_device)
    layer = spnn.Upsample(scale, mode=mode, generative=voxels == "generative")
    out = layer(x.replace_feats(feats), target=target)
    assert (out.coords.cpu().tolist(), out.stride) == (sites.tolist(), (49, 49, 49))

    position = (sites[:, 1:].double() + 0.5) / torch.tensor(scale)
    offsets = (position[:, None] - (coords[:, 1:] + 0.5)).abs()
    weights = (offsets < 0.5).all(2) if mode == "nearest" else (1 - offsets).clamp(0).prod(2)
    weights = weights.double() * (sites[:, :1] == coords[:, 0])
    matrix = weights / weights.sum(1, keepdim=True).clamp(1e-300)
    assert_matches(out.feats, [feats], lambda feats: matrix @ feats, 1e-6)


@pytest.mark.parametrize("mode", ["nearest", "trilinear"])
def test_upsampling_a_full_block_equals_interpolate(device, mode):
    volume = torch.rand(2, 3, 3, 4, 2, device=device) + 1
    out = F.upsample(ts3.SparseTensor.from_dense(volume), 2, mode=mode, generative=True)
    assert out.stride == (Fraction(1, 2),) * 3
    expected = torch.nn.functional.interpolate(volume, scale_factor=2, mode=mode)
    torch.testing.assert_close(out.dense(), expected)


def test_bad_arguments(device):
    x = on_x_axis([0, 1], device=device)
    keep = torch.ones(2, dtype=torch.bool, device=device)
    for call, error, message in [
        (lambda: F.max_pool3d(x, 0), ValueError, "kernel_size"),
        (lambda: F.max_pool3d(x.feats, 2), TypeError, "x must be a SparseTensor"),
        (lambda: F.avg_pool3d(x, 3, 1, padding=0), ValueError, "needs padding"),
        (lambda: F.avg_pool3d(x.to(torch.int32), 2), TypeError, "floating-point"),
        (lambda: F.global_max_pool(on_x_axis([1, 1], device=device)), ValueError, "duplicate"),
        (lambda: F.prune(x, keep[:1]), ValueError, r"keep must have shape \[2\]"),
        (lambda: F.prune(x, keep.long()), TypeError, "keep must have dtype torch.bool"),
        (lambda: F.upsample(x), ValueError, "target="),
        (lambda: F.upsample(x, 1.5), TypeError, "scale_factor"),
        (lambda: F.upsample(x, mode="cubic"), ValueError, "mode"),
        (lambda: F.to_bev(x), ValueError, "spatial_shape"),
        (lambda: spnn.ToBEV("min"), ValueError, "mode"),
    ]:
        with pytest.raises(error, match=message):
            call()
