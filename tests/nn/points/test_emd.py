"""Approxmatch against its definition, and what both earth mover's methods promise."""

import math

import pytest
import torch
from helpers import FLOATS, assert_near, short_name, whole_graphs
from reference.emd import PLACEMENTS, approxmatch_plan, cost_and_gradients, real_shapes

import torchsparse3d.nn as spnn
import torchsparse3d.nn.functional as F
from torchsparse3d.backend import transport

each_method = pytest.mark.parametrize("method", ["certified", "approxmatch"])


def clouds(device, pairs=3, n=24, m=24, dims=3, dtype=torch.float32):
    return [torch.rand(pairs, size, dims).to(device, dtype) for size in (n, m)]


def with_gradients(x, y, weights=None, **options):
    x, y = x.detach().requires_grad_(), y.detach().requires_grad_()
    distance = F.earth_mover_distance(x, y, reduction="none", **options)
    weights = torch.ones_like(distance) if weights is None else weights
    return distance, *torch.autograd.grad(distance, (x, y), weights)


def assert_equal(results, expected):
    for actual, wanted in zip(results, expected, strict=True):
        assert torch.equal(actual.cpu(), wanted.cpu())


def assert_is_approxmatch(x, y):
    expected = cost_and_gradients(approxmatch_plan(x, y), x, y)
    tolerances = (1e-5, 2e-3, 2e-3) if x.dtype == torch.float32 else (1e-11, 1e-7, 1e-7)
    for values in zip(with_gradients(x, y, method="approxmatch"), expected, tolerances):
        assert_near(*values)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=short_name)
@pytest.mark.parametrize(
    "n, m, dims",
    [(1, 1, 3), (20, 20, 3), (600, 600, 3), (130, 70, 3), (33, 100, 2), (40, 50, 4), (9, 9, 19)],
)
def test_approxmatch_equals_its_definition(kernel_device, n, m, dims, dtype):
    x, y = clouds(kernel_device, 1, n, m, dims, dtype)
    assert_is_approxmatch(x[0], y[0])


@pytest.mark.parametrize("scale, offset", [(0.001, 0), (0.1, 0), (1000, 0), (1, 1e4)])
def test_approxmatch_at_other_scales_with_coincident_points(device, scale, offset):
    x, y = (points[0] * scale + offset for points in clouds(device, 1, 100, 100))
    y[:10] = x[:10] = x[10:20]
    assert_is_approxmatch(x, y)


@pytest.mark.parametrize("scale, offset", PLACEMENTS)
def test_approxmatch_on_real_shapes(device, real_data, scale, offset):
    first, second = ((shape * scale + offset).to(device) for shape in real_shapes(real_data))
    assert_is_approxmatch(first[:400], first[400:800])
    assert_is_approxmatch(first[:400], second[:300])


@each_method
def test_gradients_scale_with_each_pairs_incoming_gradient(any_device, method):
    x, y = clouds("cpu", m=18)
    weights = torch.tensor([2.0, 0, -3])
    distance, *grads = with_gradients(*(t.to(any_device) for t in (x, y)), method=method)
    _, *scaled = with_gradients(*(t.to(any_device) for t in (x, y, weights)), method=method)
    assert distance.device.type == any_device and grads[0].cpu().any()
    assert_equal(scaled, [grad.cpu() * weights[:, None, None] for grad in grads])


@each_method
@pytest.mark.parametrize("side", [0, 1])
def test_either_cloud_alone_can_want_a_gradient(device, method, side):
    pair = clouds(device, m=18)
    expected = with_gradients(*pair, method=method)[1 + side]
    pair[side].requires_grad_()
    F.earth_mover_distance(*pair, method=method, reduction="sum").backward()
    assert torch.equal(pair[side].grad, expected)


@pytest.mark.parametrize("m", [6, 4])
def test_gradcheck(device, m):
    x, y = (points.requires_grad_() for points in clouds(device, 2, 6, m, dtype=torch.float64))
    assert torch.autograd.gradcheck(spnn.EMDLoss(tol=0, reduction="none"), (x, y))


@each_method
def test_second_derivatives_are_refused(device, method):
    x, y = clouds(device)
    distance = F.earth_mover_distance(x.requires_grad_(), y, method=method)
    with pytest.raises(RuntimeError, match="second derivative"):
        torch.autograd.grad(distance, x, create_graph=True)


@each_method
def test_reductions_and_the_module(device, method):
    x, y = clouds(device)
    each = F.earth_mover_distance(x, y, method=method, reduction="none")
    assert spnn.EMDLoss(method=method)(x, y) == each.mean()
    assert spnn.EMDLoss(method=method, reduction="sum")(x, y) == each.sum()
    alone = spnn.EMDLoss(method=method, reduction="none")(x[1], y[1])
    assert alone.shape == () and alone == each[1]


@each_method
def test_padding_is_ignored_and_an_empty_cloud_is_infinite(device, method):
    x, y = clouds(device, 4)
    sizes = [(24, 7), (10, 20), (0, 5), (5, 0)]
    for pair, (n, m) in enumerate(sizes):
        x[pair, n:] = y[pair, m:] = math.nan
    x_lengths, y_lengths = torch.tensor(sizes, device=device).unbind(1)
    distance, x_grad, y_grad = with_gradients(
        x, y, method=method, x_lengths=x_lengths, y_lengths=y_lengths
    )
    for pair, (n, m) in enumerate(sizes[:2]):
        alone = with_gradients(x[pair, :n], y[pair, :m], method=method)
        assert_equal((distance[pair], x_grad[pair, :n], y_grad[pair, :m]), alone)
        assert not x_grad[pair, n:].any() and not y_grad[pair, m:].any()
    assert distance[2:].tolist() == [math.inf] * 2
    assert not x_grad[2:].any() and not y_grad[2:].any()


@each_method
@pytest.mark.parametrize("pairs, n, m", [(0, 4, 4), (2, 0, 4), (2, 4, 0), (2, 0, 0)])
def test_empty_input(device, method, pairs, n, m):
    distance, x_grad, y_grad = with_gradients(*clouds(device, pairs, n, m), method=method)
    assert distance.tolist() == [math.inf] * pairs
    assert x_grad.shape == (pairs, n, 3) and not x_grad.any() and not y_grad.any()


@each_method
@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_bad_point_spoils_only_its_pair(device, method, side, bad):
    pair = clouds(device)
    clean = with_gradients(*pair, method=method)
    pair[side][1, 5, 2] = bad
    spoiled = with_gradients(*pair, method=method)
    assert spoiled[0][1].isnan() and not spoiled[1 + side][1].isfinite().all()
    assert_equal([values[::2] for values in spoiled], [values[::2] for values in clean])


@each_method
def test_strided_input_is_read_and_left_alone(device, method):
    x = torch.rand(3, 3, 24, device=device).transpose(1, 2)
    y = torch.rand(3, 24, 4, device=device)[..., :3]
    copies = x.contiguous(), y.contiguous()
    assert_equal(with_gradients(x, y, method=method), with_gradients(*copies, method=method))
    assert_equal((x, y), copies)


@each_method
@pytest.mark.parametrize("dtype", FLOATS, ids=short_name)
@pytest.mark.parametrize("autocast", [None, torch.float16, torch.bfloat16], ids=short_name)
def test_nothing_is_computed_below_float32(device, method, dtype, autocast):
    x, y = (300 * points for points in clouds(device, dtype=dtype))
    wide = torch.promote_types(dtype, torch.float32)
    expected = with_gradients(x.to(wide), y.to(wide), method=method)
    with torch.autocast(device, autocast, enabled=autocast is not None):
        distance, x_grad, _ = with_gradients(x, y.to(wide), method=method)
    assert distance.dtype == wide and x_grad.dtype == dtype
    assert_equal((distance, x_grad), (expected[0], expected[1].to(dtype)))


@each_method
@pytest.mark.parametrize("m", [300, 100, 211])
def test_results_repeat_bit_for_bit(device, method, m):
    x, y = clouds(device, 2, 300, m)
    first = with_gradients(x, y, method=method)
    for _ in range(3):
        assert_equal(with_gradients(x, y, method=method), first)


@each_method
@whole_graphs
def test_it_compiles_as_one_graph(device, method):
    x, y = clouds(device)
    loss = torch.compile(spnn.EMDLoss(method=method), backend="aot_eager", fullgraph=True)
    distance = loss(x.requires_grad_(), y)
    expected, x_grad, _ = with_gradients(x, y, method=method)
    assert distance == expected.mean()
    assert_near(torch.autograd.grad(distance, x)[0], x_grad / 3, 1e-6)


def test_opcheck(device):
    inputs = (*clouds(device, m=18), torch.tensor([24, 3, 9], device=device), None)
    operators = torch.ops.torchsparse3d
    torch.library.opcheck(operators.certified_transport.default, (*inputs, 0.01, 1000))
    torch.library.opcheck(operators.approxmatch.default, (*inputs, True, False))


@pytest.mark.gpu
@each_method
def test_it_replays_from_a_cuda_graph(method):
    x, y = clouds("cuda")
    F.earth_mover_distance(x, y, method=method)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        distance = F.earth_mover_distance(x, y, method=method)
    x.uniform_()
    graph.replay()
    assert distance == F.earth_mover_distance(x, y, method=method)


@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"x": [[0.0] * 3]}, TypeError, "x must be a torch.Tensor"),
        ({"x": torch.zeros(3, 24, 3, dtype=torch.int64)}, TypeError, "x must have a floating"),
        ({"y": torch.zeros(3, 24, 2)}, ValueError, "y must have shape"),
        ({"y": torch.zeros(2, 24, 3)}, ValueError, "y must have shape"),
        ({"y": torch.zeros(3, 24, 3, device="meta")}, ValueError, "y is on device"),
        ({"x_lengths": torch.tensor([24, 25, 1])}, ValueError, "x_lengths"),
        ({"y_lengths": torch.tensor([24, -1, 1])}, ValueError, "y_lengths"),
        ({"method": "sinkhorn"}, ValueError, "method must be one of"),
        ({"reduction": "max"}, ValueError, "reduction must be one of"),
        ({"tol": -0.1}, ValueError, "tol must be from 0 to 1"),
        ({"tol": math.nan}, ValueError, "tol must be from 0 to 1"),
        ({"tol": 5}, ValueError, "tol must be from 0 to 1"),
        ({"tol": "1%"}, TypeError, "tol must be a number"),
        ({"method": "approxmatch", "return_matching": True}, ValueError, "return_matching"),
        ({"y": torch.zeros(3, transport.MAX_CERTIFIED_POINTS + 1, 3)}, ValueError, "at most 65536"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    x, y = clouds("cpu")
    with pytest.raises(error, match=message):
        F.earth_mover_distance(**{"x": x, "y": y} | change)
