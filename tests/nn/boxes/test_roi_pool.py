"""RoIPool and RoIAlign, on volumes whose sides, scales and bins all differ."""

import itertools
import math
from fractions import Fraction

import pytest
import torch
from helpers import FLOATS, TOLERANCE, assert_near, random_coords, short_name

import torchsparse3d as ts3
import torchsparse3d.nn as spnn
import torchsparse3d.nn.functional as F

SHAPE, SCALE, BINS = (7, 12, 9), (0.7, 1.3, 0.45), (3, 2, 4)
both_ops = pytest.mark.parametrize("op", [F.roi_pool3d, F.roi_align3d])
both_inputs = pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])


def make_rois():
    """Ordinary, tiny, flat, reversed, enclosing and distant ones."""
    extent = torch.tensor(SHAPE) / torch.tensor(SCALE)
    low = (torch.rand(12, 3) - 0.2) * extent
    high = low + torch.rand(12, 3) * extent
    high[0], high[1], high[2] = low[0] + 0.3, low[1], low[2] - 4
    low[3], high[3] = -0.6 * extent, 1.7 * extent
    low[4], high[4] = 3 * extent, 4 * extent
    return torch.cat([torch.randint(2, (12, 1)), low, high], 1)


def rounded(value):
    return int(math.copysign(math.floor(abs(value) + 0.5), value))


def naive_pool(volume, present, rois):
    outputs = []
    for sample, *corners in rois.tolist():
        axes = []
        for low, high, scale, bins in zip(corners[:3], corners[3:], SCALE, BINS):
            start = rounded(low * scale)
            step = Fraction(max(rounded(high * scale) - start + 1, 1), bins)
            edges = [(math.floor(p * step), math.ceil((p + 1) * step)) for p in range(bins)]
            axes.append([slice(max(start + a, 0), max(start + b, 0)) for a, b in edges])
        for window in itertools.product(*axes):
            values = volume[(int(sample), slice(None), *window)][:, present[int(sample)][window]]
            outputs.append(values.max(1).values if values.numel() else values.sum(1))
    return torch.stack(outputs).view(len(rois), *BINS, -1).movedim(4, 1)


def naive_align(volume, rois, ratio, aligned):
    """Takes every sample with torch's `grid_sample`."""
    outputs = []
    for sample, *corners in rois.tolist():
        axes = []
        for low, high, scale, bins in zip(corners[:3], corners[3:], SCALE, BINS):
            length = high * scale - low * scale
            length = length if aligned else max(length, 1)
            count = bins * (ratio if ratio > 0 else max(math.ceil(length / bins), 0))
            steps = (torch.arange(count, dtype=torch.float64) + 0.5) / max(count, 1)
            axes.append(low * scale - 0.5 * aligned + steps * length)
        if not all(map(len, axes)):
            outputs.append(volume.new_zeros(volume.shape[1], *BINS))
            continue
        at, size = torch.stack(torch.meshgrid(*axes, indexing="ij"), 3), torch.tensor(SHAPE)
        grid = (2 * at / (size - 1) - 1).flip(3)[None]
        values = torch.nn.functional.grid_sample(
            volume[int(sample)][None], grid, padding_mode="border", align_corners=True
        )
        values = values[0] * ((at >= -1) & (at <= size)).all(3)
        outputs.append(torch.nn.functional.adaptive_avg_pool3d(values, BINS))
    return torch.stack(outputs)


def compare(layer, naive, device, dtype, sparse):
    coords = random_coords(500 if sparse else 10**6, SHAPE)
    where = tuple(coords.long().t())
    feats = torch.randint(-9, 3, (len(coords), 11)).double().requires_grad_()
    volume = feats.new_zeros(2, *SHAPE, 11).index_put(where, feats).movedim(4, 1)
    present = torch.zeros(2, *SHAPE, dtype=torch.bool).index_put(where, torch.tensor(True))
    rois, exact = make_rois(), feats if sparse else volume
    expected = naive(volume, present, rois)
    leaf = exact.detach().to(device, dtype).requires_grad_()
    x = ts3.SparseTensor(leaf, coords.to(device), 2, spatial_shape=SHAPE) if sparse else leaf
    out = layer(x, rois.to(device))
    assert out.dtype == dtype
    assert_near(out, expected, TOLERANCE[dtype])
    grad = torch.randn(out.shape).to(dtype)
    out.backward(grad.to(device))
    (expected_grad,) = torch.autograd.grad(expected, exact, grad.double())
    assert_near(leaf.grad, expected_grad, TOLERANCE[dtype], "gradients")


@both_inputs
@pytest.mark.parametrize("dtype", FLOATS, ids=short_name)
def test_pool_equals_loop(any_device, dtype, sparse):
    compare(spnn.RoIPool3d(BINS, SCALE), naive_pool, any_device, dtype, sparse)


@both_inputs
@pytest.mark.parametrize(
    ("ratio", "aligned", "dtype"),
    [(-1, True, dtype) for dtype in FLOATS]
    + [(*rule, torch.float64) for rule in [(-1, False), (1, True), (2, False), (6, True)]],
    ids=short_name,
)
def test_align_equals_grid_sample(any_device, ratio, aligned, dtype, sparse):
    def naive(volume, _, rois):
        return naive_align(volume, rois, ratio, aligned)

    compare(spnn.RoIAlign3d(BINS, SCALE, ratio, aligned), naive, any_device, dtype, sparse)


@both_inputs
@pytest.mark.parametrize("axis", range(3))
def test_worked_examples(device, axis, sparse):
    shape = [3, 4, 5]
    shape[axis] = 8
    volume = torch.meshgrid(*map(torch.arange, shape), indexing="ij")[axis][None, None].float()
    x = ts3.SparseTensor.from_dense(volume.to(device)) if sparse else volume.to(device)

    def along(op, low, high, **options):
        roi, bins = torch.tensor([[0.0, 1, 1, 1, 2, 2, 2]], device=device), [1, 1, 1]
        roi[0, 1 + axis], roi[0, 4 + axis], bins[axis] = low, high, 2
        return op(x, roi, bins, **options).flatten().tolist()

    assert along(F.roi_pool3d, 1, 4) == [2, 4]
    assert along(F.roi_pool3d, 0.5, 2.5) == [2, 3]
    assert along(F.roi_align3d, 1, 5) == [1.5, 3.5]
    assert along(F.roi_align3d, 1, 5, sampling_ratio=2, aligned=False) == [2, 4]
    assert along(F.roi_align3d, 6, 10, sampling_ratio=2) == [6.5, 3.5]
    assert along(F.roi_align3d, 6, 10, sampling_ratio=2, aligned=False) == [6.75, 0]


@both_ops
def test_unbounded_space_has_no_edges(device, op):
    coords, feats = random_coords(300, SHAPE).to(device), torch.randn(300, 3).double().to(device)
    rois, shift = make_rois().double().to(device), coords.new_tensor([0, 1, 1, 1])
    bounded = ts3.SparseTensor(feats, coords + 100 * shift, spatial_shape=300)
    unbounded = ts3.SparseTensor(feats, coords - 10**6 * shift)
    moved = torch.cat([shift, shift[1:]])
    expected = op(bounded, rois + 100 * moved, BINS)
    assert_near(op(unbounded, rois - 10**6 * moved, BINS), expected, 1e-8)


@both_inputs
def test_a_huge_roi_costs_only_the_cells_that_exist(device, sparse):
    volume = torch.rand(1, 1, *SHAPE, dtype=torch.float64, device=device)
    x = ts3.SparseTensor.from_dense(volume) if sparse else volume
    roi = torch.tensor([[0, *[-(10**11)] * 3, *[10**11] * 3]], device=device)
    assert F.roi_pool3d(x, roi, 1).item() == volume.max().item()
    assert 1 <= F.roi_align3d(x, roi, 1).item() * 8e33 / volume.sum().item() < 3


@both_ops
@both_inputs
def test_nan_reaches_only_the_bins_that_read_it(device, op, sparse):
    volume = torch.ones(1, 1, 8, 2, 2, device=device)
    volume[0, 0, 5, 1, 0] = math.nan
    x = ts3.SparseTensor.from_dense(volume) if sparse else volume
    out = op(x, torch.tensor([[0, 0, 0, 0, 7, 2, 2]], device=device), (2, 1, 1))
    assert out.isnan().flatten().tolist() == [False, True]


@both_ops
@both_inputs
@pytest.mark.parametrize(("count", "side"), [(0, 3), (12, 0)])
def test_no_rois_or_no_cells(device, op, sparse, count, side):
    volume = torch.ones(2, 3, 4, side, 5, device=device, requires_grad=True)
    x = volume
    if sparse:
        coords = torch.ones(2, 4, side, 5).nonzero().to(device)
        x = ts3.SparseTensor(volume.movedim(1, 4).flatten(0, 3), coords, batch_size=2)
    out = op(x, make_rois()[:count].to(device), BINS)
    assert out.shape == (count, 3, *BINS) and not out.any()
    out.sum().backward()
    assert not volume.grad.any()


@both_ops
def test_backward_repeats_under_the_deterministic_flag(device, op):
    volume = torch.randn(2, 9, *SHAPE, device=device, requires_grad=True)
    out = op(volume, make_rois().repeat(20, 1).to(device), BINS, SCALE)
    grad = torch.randn_like(out)
    (usual,) = torch.autograd.grad(out, volume, grad, retain_graph=True)
    torch.use_deterministic_algorithms(True)
    try:
        grads = [torch.autograd.grad(out, volume, grad, retain_graph=True)[0] for _ in range(5)]
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(torch.equal(grads[0], other) for other in grads)
    assert_near(grads[0], usual, 1e-5)


@both_ops
@both_inputs
@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        (0, 2, r"rois\[5\] has batch index 2.*batch size 2"),
        (0, -1, r"rois\[5\] has batch index -1"),
        (0, 0.5, r"rois\[5\] has batch index 0.5"),
        (3, math.nan, r"finite, but rois\[5\]"),
        (4, 1e30, r"rois\[5\].*2\^40"),
    ],
)
def test_bad_rois(device, op, sparse, column, value, message):
    volume, rois = torch.ones(2, 1, *SHAPE, device=device), make_rois().to(device)
    rois[5, column] = value
    with pytest.raises(ValueError, match=message):
        op(ts3.SparseTensor.from_dense(volume) if sparse else volume, rois, BINS)


@pytest.mark.gpu
def test_a_cuda_graph_takes_dense_pooling_and_refuses_what_needs_a_count():
    volume, rois = torch.randn(2, 3, *SHAPE, device="cuda"), make_rois().cuda()
    graph, boxes = torch.cuda.CUDAGraph(), rois.abs()
    F.roi_align3d(volume, rois, BINS)
    with torch.cuda.graph(graph):
        out = F.roi_align3d(volume, rois, BINS)
        with pytest.raises(RuntimeError, match="cannot be captured"):
            F.nms_bev(boxes, boxes[:, 0], 0.5)
        with pytest.raises(RuntimeError, match="cannot be captured"):
            F.roiaware_pool3d(boxes[:, :3], boxes, boxes, 2)
    volume.normal_()
    graph.replay()
    assert torch.equal(out, F.roi_align3d(volume, rois, BINS))
