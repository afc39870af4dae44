"""Layers with many taps: their cost follows their voxels, and their results stay exact."""

import subprocess
import sys
import warnings

import pytest
import torch
from helpers import assert_all_near, assert_near, random_coords, random_tensor

import torchsparse3d as ts3
import torchsparse3d.nn as spnn
import torchsparse3d.nn.functional as F

PEAK = """
import sys, torch, torchsparse3d as ts3, torchsparse3d.nn as spnn
from torchsparse3d.compat import spconv

def run(kind, scale, outputs):
    cells = torch.randperm(64**3)[: outputs // scale**3]
    coords = torch.stack(torch.unravel_index(cells, (1, 64, 64, 64)), 1).int()
    feats = torch.ones(len(coords), 2, requires_grad=True)
    x = ts3.SparseTensor(feats, coords)
    if kind == "upsample":
        out = spnn.Upsample(scale, generative=True)(x).feats
    elif kind == "transposed":
        out = spnn.Conv3d(2, 2, scale, scale, padding=0, transposed=True, generative=True)(x).feats
    else:
        up = spconv.SparseConvTranspose3d(2, 2, scale, scale)
        fine = up(spconv.SparseConvTensor(feats, coords, [64] * 3, 1))
        out = spconv.SparseMaxPool3d(scale)(fine).features
    out.sum().backward()

def kibibytes(field):
    return int(open("/proc/self/status").read().split(field)[1].split()[0])

run(sys.argv[1], 2, 1000)
open("/proc/self/clear_refs", "w").write("5")
before = kibibytes("VmRSS:")
run(sys.argv[1], int(sys.argv[2]), 500_000)
print(kibibytes("VmHWM:") - before)
"""


@pytest.mark.no_sanitizer
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("kind", ["upsample", "transposed", "spconv"])
def test_memory_follows_the_outputs_and_not_the_scale(kind):
    by_2, by_6 = (
        int(subprocess.check_output([sys.executable, "-c", PEAK, kind, scale])) for scale in "26"
    )
    assert by_6 <= 2.5 * by_2


def at(volume, x):
    batch, i, j, k = x.coords.long().unbind(1)
    return volume[batch, :, i, j, k]


@pytest.mark.parametrize(
    "kernel, stride, padding, groups", [(6, 6, 0, 1), ((8, 4, 5), (4, 4, 5), (2, 0, 1), 2)]
)
@pytest.mark.parametrize("generative", [True, False])
def test_a_large_stride_up_and_down(device, kernel, stride, padding, groups, generative):
    x = random_tensor(200, 4, device, torch.float64, (6, 6, 6), spatial_shape=6)
    options = {"stride": stride, "padding": padding, "groups": groups}
    up = spnn.Conv3d(4, 6, kernel, transposed=True, generative=True, bias=True, **options)
    up = up.to(device).double()
    inputs = (x.feats.requires_grad_(), up.weight, up.bias)
    fine = up(x)
    if not generative:
        target = F.prune(fine, torch.rand(len(fine.feats), device=device) < 0.7)
        fine = F.conv3d(x, up.weight, up.bias, transposed=True, target=target, **options)
    coarse = F.conv3d(fine, up.weight, target=x, **options)
    dense = torch.nn.functional.conv_transpose3d(x.dense(), up.weight, up.bias, **options)
    dense = fine.replace_feats(at(dense, fine)).dense()
    expected = at(torch.nn.functional.conv3d(dense, up.weight, **options), x)
    assert_near(fine.feats, at(dense, fine), 1e-12)
    grads = [torch.autograd.grad(out.sin().sum(), inputs) for out in (coarse.feats, expected)]
    assert_all_near(*grads, 1e-10)


@pytest.mark.parametrize("training", [True, False])
def test_a_large_stride_in_a_fused_block(device, training, exact_float32):
    up = spnn.Conv3d(4, 8, 6, 6, padding=0, transposed=True, generative=True)
    model = spnn.Sequential(up, spnn.BatchNorm(8), spnn.ReLU()).to(device).train(training)
    x = random_tensor(100, 4, device)
    with torch.set_grad_enabled(training):
        assert_near(model(x).feats, model[1](up(x)).feats.relu(), 1e-5)


def test_upsampling_negative_coordinates_by_a_large_factor(device):
    x = ts3.SparseTensor(torch.randn(20, 2), random_coords(20, low=-4)).to(device)
    fine = F.upsample(x, (7, 2, 5), generative=True)
    holders = F.lookup(x, fine.coords // fine.coords.new_tensor([1, 7, 2, 5]))
    assert len(fine.feats) == 20 * 70 and torch.equal(fine.feats, x.feats[holders])


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    "kernel, stride, padding, dilation",
    [(7, 1, 3, 1), ((9, 5, 4), 1, (0, 4, 1), (1, 2, 1)), ((13, 12, 11), 2, (6, 0, 2), 1)],
)
def test_a_wide_kernel_reaches_the_dense_layers_sites(
    device, transposed, kernel, stride, padding, dilation
):
    x = random_tensor(5, 1, device, torch.float64, (20, 20, 20), spatial_shape=20)
    x = x.replace_feats(torch.ones_like(x.feats))
    options = {"stride": stride, "padding": padding, "dilation": dilation}
    weight = torch.ones_like(spnn.Conv3d(1, 1, kernel).weight).to(x.feats)
    out = F.conv3d(x, weight, transposed=transposed, generative=True, **options)
    layer = torch.nn.functional.conv_transpose3d if transposed else torch.nn.functional.conv3d
    expected = ts3.SparseTensor.from_dense(layer(x.dense(), weight, **options).round())
    assert torch.equal(out.coords, expected.coords) and torch.equal(out.feats, expected.feats)


@pytest.mark.parametrize("side", [200, 2000])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_hopeless_kernel_is_refused(device, side, transposed):
    coords = torch.randint(side, (60_000, 4)).index_fill(1, torch.tensor(0), 0).unique(dim=0)
    x = ts3.SparseTensor(torch.ones(len(coords), 1), coords).to(device)
    with pytest.raises(ValueError, match="GiB"):
        spnn.Conv3d(1, 1, 31, generative=True, transposed=transposed).to(device)(x)


def one_voxel(position, size, device="cpu"):
    coords = torch.tensor([[0, position, 0, 0]])
    return ts3.SparseTensor(torch.ones(1, 1), coords, spatial_shape=size).to(device)


@pytest.mark.parametrize(
    "layer",
    [
        lambda: spnn.MaxPool3d(4),
        lambda: spnn.AvgPool3d(4),
        lambda: spnn.Conv3d(1, 1, 4, 4),
        lambda: spnn.Sequential(spnn.Conv3d(1, 1, 4, 4), spnn.BatchNorm(1)),
        lambda: spnn.ResidualBlock(1, 1, 4, 4),
    ],
)
def test_a_default_padding_that_drops_a_voxel_warns(device, layer):
    with pytest.warns(UserWarning, match="padding=0"):
        assert len(layer().to(device)(one_voxel(7, 8, device)).feats) == 0


@pytest.mark.parametrize("kernel", range(1, 6))
@pytest.mark.parametrize("stride", range(2, 5))
@pytest.mark.parametrize("dilation", [1, 2])
def test_it_warns_only_if_padding_0_reads_the_voxel(kernel, stride, dilation):
    window = {"stride": (stride, 1, 1), "dilation": dilation}
    weight = torch.ones(1, 1, kernel, 1, 1)
    for size in (9, 10, 11, 12, None):
        for position in range(size or 4):
            x = one_voxel(position, size)
            with warnings.catch_warnings(record=True) as said:
                warnings.simplefilter("always")
                unpadded = F.conv3d(x, weight, padding=0, **window)
                F.conv3d(x, weight, padding=(dilation * (kernel - 1) // 2, 0, 0), **window)
                assert not said
                default = F.conv3d(x, weight, **window)
            assert bool(said) == (len(unpadded.feats) > 0 == len(default.feats))
