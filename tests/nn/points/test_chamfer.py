import math

import numpy as np
import pytest
import torch
from helpers import FLOATS, assert_near, short_name, whole_graphs
from reference import point as reference
from reference.point import CLOUDS, lattice, pairwise, sphere

import torchsparse3d as ts3
import torchsparse3d.nn as spnn
import torchsparse3d.nn.functional as F

LOSSES = {
    "l2": F.chamfer_distance,
    "l1": lambda x, y, **options: F.chamfer_distance(x, y, kind="l1", **options),
    "density": lambda x, y, **options: F.density_aware_chamfer(x, y, alpha=3, **options),
}


def assert_nearest(x, y, distances, indices):
    """Each distance is the float64 minimum to float32 rounding, and is that of its index."""
    spatial = pytest.importorskip("scipy.spatial")
    x, y = x.cpu().double(), y.cpu().double()
    expected = torch.from_numpy(spatial.cKDTree(y).query(x)[0]).square()
    for actual in (distances.cpu().double(), (x - y[indices.cpu()]).square().sum(1)):
        torch.testing.assert_close(actual, expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=short_name)
@pytest.mark.parametrize(
    ("n", "m", "dims"),
    [(1, 1, 3), (7, 5, 3), (1, 300, 3), (33, 65, 3), (1025, 257, 3), (200, 90, 2), (70, 99, 5)],
)
def test_ties_go_to_the_lowest_index(kernel_device, dtype, n, m, dims):
    x, y = lattice(2, n, dims).to(dtype), lattice(2, m, dims).to(dtype)
    found = [part.cpu() for part in F.nn_distance(x.to(kernel_device), y.to(kernel_device))]
    for pair in range(2):
        distances = pairwise(x[pair], y[pair]).to(dtype)
        for actual, expected in zip(found, (*distances.min(1), *distances.min(0))):
            assert torch.equal(actual[pair], expected)


@pytest.mark.parametrize("first", CLOUDS)
@pytest.mark.parametrize("second", CLOUDS)
def test_awkward_clouds(device, first, second):
    x, y = CLOUDS[first](1500).to(device), CLOUDS[second](700).to(device)
    dist1, idx1, dist2, idx2 = F.nn_distance(x, y)
    assert_nearest(x, y, dist1, idx1)
    assert_nearest(y, x, dist2, idx2)


@pytest.mark.parametrize(("n", "m"), [(16384, 4097), (16385, 100), (40000, 33000)])
def test_large_padded_clouds(device, n, m):
    x, y = sphere(2, n).to(device), torch.randn(2, m, 3, device=device)
    x_lengths, y_lengths = torch.tensor([[n, n // 3], [m - 9, m]], device=device)
    dist1, idx1, dist2, idx2 = F.nn_distance(x, y, x_lengths=x_lengths, y_lengths=y_lengths)
    for pair, (n, m) in enumerate(zip(x_lengths, y_lengths)):
        assert_nearest(x[pair, :n], y[pair, :m], dist1[pair, :n], idx1[pair, :n])
        assert_nearest(y[pair, :m], x[pair, :n], dist2[pair, :m], idx2[pair, :m])
        assert (dist1[pair, n:] == 0).all() and (idx1[pair, n:] == -1).all()


@pytest.mark.parametrize(("scale", "offset"), [(1e-3, 0), (1, 0), (1e3, 0), (1, 1e4)])
def test_real_shapes_at_any_scale_and_offset(device, real_data, scale, offset):
    folder = real_data("shapes/redwood")
    x, y = (
        torch.as_tensor(ts3.data.read_points(folder / part / "01184.ply").xyz).float()[::12]
        for part in ("partial", "complete")
    )
    x, y = torch.cat([x, x[:200]]) * scale + offset, y * scale + offset
    for kind in ("l1", "l2"):
        actual = F.chamfer_distance(x.to(device), y.to(device), kind=kind)
        assert_near(actual, reference.chamfer(x, y, kind), 1e-6)


def test_two_lidar_scans(device, real_data):
    folder = real_data("kitti/training/velodyne")
    x, y = (
        torch.from_numpy(np.fromfile(folder / name, np.float32)).view(-1, 4)[:, :3].to(device)
        for name in ("000001.bin", "000002.bin")
    )
    dist1, idx1, dist2, idx2 = F.nn_distance(x, y)
    assert_nearest(x[::7], y, dist1[::7], idx1[::7])
    assert_nearest(y[::7], x, dist2[::7], idx2[::7])


def test_identical_points_are_not_compared_pair_by_pair(device):
    x = torch.ones(400_000, 3, device=device)
    dist1, idx1, _, _ = F.nn_distance(x, x * 2)
    assert (dist1 == 3).all() and (idx1 == 0).all()


@pytest.mark.gpu
def test_ten_million_points():
    x = torch.rand(10_000_000, 3, device="cuda", requires_grad=True)
    y = torch.rand(10_000_000, 3, device="cuda")
    dist1, idx1, _, _ = F.nn_distance(x, y)
    for row in (0, 5_000_000, 9_999_999):
        assert idx1[row] == (y.double() - x[row].double()).square().sum(1).argmin()
    dist1.sum().backward()
    torch.testing.assert_close(x.grad, 2 * (x - y[idx1]))


@pytest.mark.gpu
@pytest.mark.parametrize("size", [50, 3000, 50_000])
def test_devices_agree_bit_for_bit(size):
    x, y = torch.randn(2, 3, size, 3)
    for on_cpu, on_gpu in zip(F.nn_distance(x, y), F.nn_distance(x.cuda(), y.cuda())):
        assert torch.equal(on_cpu, on_gpu.cpu())


def test_published_conventions(any_device):
    x = torch.tensor([[0.0, 0, 0], [1, 0, 0]]).to(any_device)
    y = torch.tensor([[0.0, 0, 0], [1, 3, 4]]).to(any_device)
    assert spnn.ChamferLoss()(x, y).item() == 13
    assert spnn.ChamferLoss(kind="l1")(x, y).item() == 1.5
    assert [part.tolist() for part in spnn.ChamferDistance()(x, y)] == [[0, 1], [0, 25]]
    assert ts3.metrics.f_score(x, y).item() == 0.5
    assert ts3.metrics.f_score(x, y, 1).item() == 0.5
    assert ts3.metrics.f_score(x, y, 1.01).item() == pytest.approx(2 / 3)
    assert ts3.metrics.f_score(x, y + 9).item() == 0
    assert spnn.DensityAwareChamferLoss()(x * 0, x).item() == pytest.approx(0.625, abs=1e-5)


def test_density_aware_chamfer_follows_its_definition(device):
    x, y = torch.rand(90, 3).double(), torch.rand(40, 3).double()
    expected = 0
    for distances in (pairwise(x, y), pairwise(y, x)):
        nearest, indices = distances.min(1)
        shared = torch.bincount(indices)[indices].double()
        ratio = distances.shape[0] / distances.shape[1]
        expected += (1 - torch.exp(-40 * nearest) * ratio / (shared**0.5 + 1e-6)).mean() / 2
    actual = F.density_aware_chamfer(x.to(device), y.to(device), alpha=40, count_power=0.5)
    assert_near(actual, expected, 1e-12)


@pytest.mark.parametrize("kind", ["l2", "l1"])
@pytest.mark.parametrize("deterministic", [False, True])
def test_gradients_of_a_padded_batch(any_device, kind, deterministic):
    x, y = torch.randn(3, 150, 3, requires_grad=True), torch.randn(3, 80, 3, requires_grad=True)
    x_lengths, y_lengths = torch.tensor([[150, 1, 77], [80, 33, 1]])
    weights = torch.tensor([2.0, -3, 0.5])
    expected = torch.stack(
        [reference.chamfer(a[:n], b[:m], kind) for a, b, n, m in zip(x, y, x_lengths, y_lengths)]
    )
    ours = [cloud.detach().to(any_device).requires_grad_() for cloud in (x, y)]
    torch.use_deterministic_algorithms(deterministic)
    try:
        loss = spnn.ChamferLoss(kind, "none")
        actual = loss(*ours, x_lengths.to(any_device), y_lengths.int().to(any_device))
        actual.backward(weights.to(any_device))
    finally:
        torch.use_deterministic_algorithms(False)
    expected.backward(weights.double())
    assert_near(actual, expected, 1e-6)
    assert_near(ours[0].grad, x.grad, 1e-5)
    assert_near(ours[1].grad, y.grad, 1e-5)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_reductions_over_many_pairs(device, reduction):
    x, y = torch.randn(2, 700, 5, 3, device=device).requires_grad_()
    expected = getattr(F.chamfer_distance(x, y, kind="l1", reduction="none"), reduction)()
    actual = F.chamfer_distance(x, y, kind="l1", reduction=reduction)
    assert_near(actual, expected, 1e-6)
    assert_near(*(torch.autograd.grad(3 * loss, y)[0] for loss in (actual, expected)), 1e-6)


@pytest.mark.parametrize("function", [*LOSSES.values(), spnn.ChamferDistance()])
@pytest.mark.parametrize("dims", [2, 3, 4])
def test_gradcheck(device, function, dims):
    x, y = (torch.rand(2, n, dims, device=device).double().requires_grad_() for n in (9, 5))
    assert torch.autograd.gradcheck(function, (x, y), nondet_tol=1e-12)


def test_backward_repeats_under_the_deterministic_flag(device):
    x = (torch.randn(10_000, 3, device=device) * 1e-3).requires_grad_()
    y = sphere(5000).to(device)
    torch.use_deterministic_algorithms(True)
    try:
        grads = [torch.autograd.grad(F.chamfer_distance(x, y), x)[0] for _ in range(5)]
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(torch.equal(grad, grads[0]) for grad in grads)


@pytest.mark.parametrize("kind", ["l2", "l1"])
def test_coincident_points_have_no_gradient(device, kind):
    x = torch.randn(100, 3, device=device, requires_grad=True)
    loss = F.chamfer_distance(x, x.detach().flip(0), kind=kind)
    loss.backward()
    assert loss == 0 and (x.grad == 0).all()


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("size", [5, 200])
def test_an_empty_cloud_is_infinitely_far_and_padding_is_not_read(device, name, size):
    x, y = torch.randn(2, 2, size, 3, device=device)
    x[0, 2:] = x[1] = math.nan
    x.requires_grad_(), y.requires_grad_()
    values = LOSSES[name](x, y, x_lengths=torch.tensor([2, 0], device=device), reduction="none")
    assert values[1] == math.inf
    assert_near(values[0], LOSSES[name](x[0, :2], y[0]), 1e-6)
    values.sum().backward()
    assert x.grad[0, :2].abs().sum() > 0 and y.grad.isfinite().all()
    assert (x.grad[0, 2:] == 0).all() and (x.grad[1] == 0).all() and (y.grad[1] == 0).all()


@pytest.mark.parametrize("size", [0, 3, 200])
def test_clouds_without_points(device, size):
    x, y = torch.zeros(2, 0, 3, device=device), torch.ones(2, size, 3, device=device)
    dist1, _, dist2, idx2 = F.nn_distance(x, y)
    assert dist1.shape == (2, 0) and (dist2 == math.inf).all() and (idx2 == -1).all()
    assert ts3.metrics.f_score(x, y) == 0
    for loss in LOSSES.values():
        assert loss(x, y) == math.inf
        assert (torch.autograd.grad(loss(x, y.requires_grad_()), y)[0] == 0).all()
        assert loss(y[:0], y[:0]) == 0


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("size", [6, 500, 17_000])
def test_a_non_finite_point_spoils_only_its_own_pair(device, bad, size):
    x, y = torch.randn(2, 2, size, 3, device=device)
    x[0, 0, 1] = bad
    dist1, idx1, dist2, idx2 = F.nn_distance(x, y)
    assert dist1[0, 0].isnan() and idx1[0, 0] == -1
    assert_nearest(y[0], x[0, 1:], dist2[0], idx2[0] - 1)
    assert ts3.metrics.f_score(x, y, reduction="none").isnan().tolist() == [True, False]
    for loss in LOSSES.values():
        values = loss(x.requires_grad_(), y, reduction="none")
        (grad,) = torch.autograd.grad(values.sum(), x)
        assert values[0].isnan() and grad[0, 0].isnan().all() and grad[1].isfinite().all()
        assert_near(values[1], loss(x[1], y[1]), 1e-6)


@pytest.mark.parametrize("size", [4, 300])
def test_distances_that_overflow_are_inf(device, size):
    x = torch.full((size, 3), 3e38, device=device)
    dist1, idx1, _, _ = F.nn_distance(x, -x)
    assert (dist1 == math.inf).all() and (idx1 == 0).all()


@pytest.mark.parametrize("dtype", FLOATS, ids=short_name)
def test_geometry_is_never_below_float32(device, dtype):
    x = torch.zeros(1, 3, dtype=dtype, device=device, requires_grad=True)
    y = torch.tensor([[300, 0, 0]], dtype=torch.float16, device=device)
    with torch.autocast(device, torch.bfloat16):
        dist1 = F.nn_distance(x, y).dist1
        loss = F.chamfer_distance(x, y)
    assert dist1.dtype == loss.dtype == torch.promote_types(dtype, torch.float32)
    assert dist1.item() == 90000
    loss.backward()
    assert x.grad.dtype == dtype and x.grad.tolist() == [[-1200, 0, 0]]


def test_strided_clouds(device):
    rows = torch.randn(2, 3, 100, device=device, requires_grad=True)
    wide = torch.randn(2, 70, 4, device=device, requires_grad=True)
    x, y = rows.transpose(1, 2), wide[..., :3]
    strided, packed = F.chamfer_distance(x, y), F.chamfer_distance(x.contiguous(), y.contiguous())
    assert strided == packed
    for a, b in zip(*(torch.autograd.grad(loss, (rows, wide)) for loss in (strided, packed))):
        assert_near(a, b, 1e-6)


def test_a_second_derivative_is_refused():
    x = torch.randn(9, 3, requires_grad=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(F.chamfer_distance(x, x.detach() + 1), x, create_graph=True)


@whole_graphs
def test_compiles_as_one_graph(device):
    def loss(x, y, lengths):
        dist1 = F.nn_distance(x, y).dist1
        return F.chamfer_distance(x, y, kind="l1", x_lengths=lengths) + dist1.sum()

    x, y = torch.randn(2, 2, 90, 3, device=device).requires_grad_()
    lengths = torch.tensor([90, 4], device=device)
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    eager, traced = loss(x, y, lengths), compiled(x, y, lengths)
    assert_near(traced, eager, 1e-6)
    assert_near(torch.autograd.grad(traced, x)[0], torch.autograd.grad(eager, x)[0], 1e-6)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"x": [[0.0, 0, 0]]}, TypeError, "x must be a torch.Tensor"),
        ({"x": torch.zeros(3)}, ValueError, r"x must have shape \[B, N, D\]"),
        ({"x": torch.zeros(2, 15, 0)}, ValueError, "x must have at least one coordinate"),
        ({"x": torch.zeros(2, 15, 3).long()}, TypeError, "x must have a floating-point dtype"),
        ({"y": torch.zeros(3, 9, 3)}, ValueError, r"y must have shape \[2, M, 3\]"),
        ({"y": torch.zeros(2, 3, 9)}, ValueError, r"y must have shape \[2, M, 3\]"),
        ({"y": torch.zeros(2, 9, 3, device="meta")}, ValueError, "y is on device meta"),
        ({"x_lengths": torch.tensor([20, 1])}, ValueError, "x_lengths .* size 15, got 20"),
        ({"y_lengths": torch.tensor([1, -1])}, ValueError, "y_lengths .* got -1"),
        ({"y_lengths": torch.tensor([1])}, ValueError, r"y_lengths must have shape \[2\]"),
        ({"y_lengths": torch.ones(2)}, TypeError, "y_lengths must have an integer dtype"),
        ({"kind": "l3"}, ValueError, "kind must be one of"),
        ({"reduction": "max"}, ValueError, "reduction must be one of"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        F.chamfer_distance(**{"x": torch.zeros(2, 15, 3), "y": torch.zeros(2, 9, 3)} | options)


@pytest.mark.gpu
@pytest.mark.no_sanitizer
def test_it_does_not_wait_for_another_streams_kernel():
    x, y = torch.rand(2, 600, 2000, 3, device="cuda")
    slow = torch.cuda.Stream()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        expected = F.chamfer_distance(x, y).item()  # loading kernels and allocating would wait
        with torch.cuda.stream(slow):
            torch.cuda._sleep(2_000_000_000)
        assert F.chamfer_distance(x, y).item() == expected
        assert not slow.query()
    slow.synchronize()
