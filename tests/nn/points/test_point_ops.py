import math

import pytest
import torch
from helpers import FLOATS, TOLERANCE, assert_near, short_name
from reference import point as reference
from reference.point import lattice

import torchsparse3d.nn as spnn
import torchsparse3d.nn.functional as F
from torchsparse3d.backend import points as backend

REALS = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=short_name)


@REALS
@pytest.mark.parametrize(
    ("n", "m", "dims", "k"),
    [(5, 3, 3, 4), (99, 1100, 3, 1), (99, 1100, 3, 16), (70, 200, 2, 40), (40, 90, 7, 33)],
)
def test_knn(kernel_device, dtype, n, m, dims, k):
    query, x = lattice(3, n, dims).to(dtype), lattice(3, m, dims).to(dtype)
    query_lengths, x_lengths = torch.tensor([[n, n - 2, n], [m, 2, 0]])
    inputs = (tensor.to(kernel_device) for tensor in (query, x, query_lengths, x_lengths))
    distances, indices = (part.cpu() for part in spnn.KNN(k)(*inputs))
    for pair, (n, m) in enumerate(zip(query_lengths, x_lengths)):
        expected = reference.knn(query[pair, :n], x[pair, :m], k)
        assert torch.equal(distances[pair, :n].double(), expected[0])
        assert torch.equal(indices[pair, :n], expected[1])
        assert (distances[pair, n:] == 0).all() and (indices[pair, n:] == -1).all()


def test_knn_in_a_large_cloud(device):
    query, x = lattice(40, 3, side=40), lattice(40_000, 3, side=40)
    indices = F.knn(query.to(device), x.to(device), 9).indices
    assert torch.equal(indices.cpu(), reference.knn(query, x, 9)[1])


def test_knn_gradients(device):
    query, x = (torch.rand(2, n, 3, device=device).double().requires_grad_() for n in (4, 6))
    lengths = torch.tensor([4, 2], device=device)

    def distances(query, x):
        return F.knn(query, x, 3, query_lengths=lengths).distances

    assert torch.equal(distances(query, x), distances(query.detach(), x.detach()))
    assert torch.autograd.gradcheck(distances, (query, x))
    assert torch.autograd.gradgradcheck(distances, (query, x))


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("size", [6, 100])
def test_non_finite_points_are_never_found(device, bad, size):
    x = lattice(size, 3).to(device)
    x[0, 2] = bad
    rest = list(range(1, size))
    assert F.farthest_point_sample(x, size).tolist() == [
        *(i + 1 for i in reference.farthest_points(x[1:], size - 1)),
        -1,
    ]
    distances, indices = F.knn(x, x, size)
    assert distances[0].isnan().all() and (indices[0] == -1).all()
    assert sorted(indices[1].tolist()) == [-1, *rest]
    indices, counts = F.ball_query(x, x, 1e30, size)
    assert indices[1].tolist() == [*rest, 1] and counts[0] == 0
    out = F.three_interpolate(x, x, torch.ones_like(x))
    assert out[0].isnan().all() and out[1:].allclose(torch.ones_like(out[1:]))


@pytest.mark.gpu
def test_devices_pick_the_same_points():
    def picks(x):
        return F.farthest_point_sample(x, 500), *F.knn(x, x, 8), *F.ball_query(x, x, 0.3, 8)

    x = torch.randn(3, 5000, 3)
    assert all(torch.equal(a, b.cpu()) for a, b in zip(picks(x), picks(x.cuda())))


@pytest.mark.parametrize("dtype", FLOATS, ids=short_name)
def test_gather_points(device, dtype):
    x = torch.randn(2, 9, 5).to(dtype).double().requires_grad_()
    indices, grad = torch.randint(-1, 9, (2, 7, 4)), torch.randn(2, 7, 4, 5).to(dtype)
    expected = x[torch.arange(2)[:, None, None], indices] * (indices >= 0)[..., None]
    ours = x.detach().to(device, dtype).requires_grad_()
    actual = spnn.GatherPoints()(ours, indices.int().to(device))
    assert actual.dtype == dtype and torch.equal(actual.cpu().double(), expected)
    assert torch.equal(F.gather_points(ours[1], indices[1].to(device)), actual[1])
    actual.backward(grad.to(device))
    expected.backward(grad.double())
    assert_near(ours.grad, x.grad, TOLERANCE[dtype])


def test_three_interpolate(any_device):
    query, x = torch.rand(3, 20, 3), torch.rand(3, 90, 3)
    feats, lengths = torch.randn(3, 90, 4, requires_grad=True), torch.tensor([90, 2, 0])
    expected = torch.zeros(3, 20, 4).double()
    for pair in range(2):
        distances, indices = reference.knn(query[pair], x[pair, : lengths[pair]], 3)
        weights = 1 / (distances.sqrt() + 1e-8)
        expected[pair] = (feats[pair, indices] * (weights / weights.sum(1, True))[..., None]).sum(1)
    ours = feats.detach().to(any_device).requires_grad_()
    actual = spnn.ThreeInterpolate()(
        query.to(any_device), x.to(any_device), ours, x_lengths=lengths.to(any_device)
    )
    assert_near(actual, expected, 1e-6)
    actual.square().sum().backward()
    expected.square().sum().backward()
    assert_near(ours.grad, feats.grad, 1e-5)


def test_pad_points(device):
    points = torch.arange(1.0, 6, device=device)[:, None].requires_grad_()
    padded, lengths = spnn.PadPoints()(points, torch.tensor([2, 0, 2, 2, 0], device=device), 4)
    assert padded[..., 0].tolist() == [[2, 5, 0], [0, 0, 0], [1, 3, 4], [0, 0, 0]]
    assert lengths.tolist() == [2, 0, 3, 0]
    padded.square().sum().backward()
    assert torch.equal(points.grad, 2 * points)
    assert F.pad_points(points[:0], lengths[:0]).padded.shape == (0, 0, 1)


@pytest.mark.parametrize(("count", "n", "m"), [(0, 99, 99), (2, 0, 99), (2, 99, 0), (2, 0, 0)])
def test_empty_input(device, count, n, m):
    query, x = torch.rand(count, n, 3, device=device), torch.rand(count, m, 3, device=device)
    for indices in (F.knn(query, x, 2).indices, F.ball_query(query, x, 9, 2).indices):
        assert indices.shape == (count, n, 2) and (indices == -1).all()
        assert torch.equal(F.gather_points(x, indices), x.new_zeros(count, n, 2, 3))
    assert torch.equal(F.three_interpolate(query, x, x), torch.zeros_like(query))
    assert F.farthest_point_sample(x, 2).shape == (count, 2)
    assert F.farthest_point_sample(x, 0).shape == (count, 0)


@pytest.mark.parametrize("dtype", FLOATS, ids=short_name)
def test_cosine_embedding_criterion(any_device, dtype):
    similarity = torch.tensor([[0.75, 0.75, 0.25], [-0.5, math.nan, math.nan]], dtype=dtype)
    similarity = similarity.to(any_device).requires_grad_()
    label = torch.tensor([[1, -1, 0], [2, 1, -1]]).to(any_device)
    losses = spnn.CosineEmbeddingCriterion(0.25)(similarity.T, label.T).T
    (3 * losses).sum().backward()
    assert losses.dtype == torch.promote_types(dtype, torch.float32)
    for actual, finite in ((losses, [0.25, 0.5, 0, 0]), (similarity.grad, [-3, 3, 3, 0])):
        values = actual.detach().cpu().flatten()
        assert values[:4].tolist() == finite and values[4:].isnan().all()


def test_cosine_embedding_criterion_agrees_with_torch(device):
    a, b = torch.randn(2, 500, 8, device=device)
    label = torch.randint(2, (500,), device=device) * 2.0 - 1
    expected = torch.nn.functional.cosine_embedding_loss(a, b, label, 0.1, reduction="none")
    actual = F.cosine_embedding_criterion(torch.cosine_similarity(a, b), label, 0.1)
    assert_near(actual, expected, 1e-6)


def test_operators_are_registered_correctly(device):
    x, y = torch.rand(2, 70, 3, device=device), torch.rand(2, 9, 3, device=device)
    pair = (x, y, torch.tensor([70, 3], device=device), None)
    dist1, idx1, dist2, idx2 = backend.nn_distance(*pair)
    value, indices = backend.chamfer_distance(*pair, True, "mean")
    for name, arguments in {
        "cloud_lengths": (pair[2], 70, "lengths"),
        "point_indices": (idx1, 9),
        "nn_distance": pair,
        "nn_distance_backward": (*pair, idx1, idx2, dist1, dist2),
        "chamfer_distance": (*pair, True, "none"),
        "chamfer_distance_backward": (*pair, indices, value, True, "mean"),
        "knn": (*pair, 3),
        "ball_query": (*pair, 0.5, 3),
        "farthest_point_sample": (x, pair[2], 5),
        "cosine_embedding_criterion": (x, x > 0.5, 0.1),
    }.items():
        operator = getattr(torch.ops.torchsparse3d, name).default
        torch.library.opcheck(operator, arguments, test_utils=("test_schema", "test_faketensor"))


X = torch.zeros(2, 5, 3)
ROWS = torch.zeros(2, 3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: F.knn(X, X, 0), ValueError, "k must be from 1"),
        (lambda: F.knn(X, X, 2.0), TypeError, "k must be an integer"),
        (lambda: F.knn(X, X[0], 2), ValueError, r"x must have shape \[2, M, 3\]"),
        (lambda: F.knn(torch.zeros(9999, 3), X[0], 2**30), ValueError, "GiB of memory"),
        (lambda: F.ball_query(X, X, -1, 2), ValueError, "radius must be finite and at least 0"),
        (lambda: F.ball_query(X, X, math.nan, 2), ValueError, "radius must be finite"),
        (lambda: F.ball_query(X, X, "1", 2), TypeError, "radius must be a number"),
        (lambda: F.farthest_point_sample(X, -1), ValueError, "k must be from 0"),
        (lambda: F.gather_points(X, torch.tensor([[5], [0]])), ValueError, "size 5, got 5"),
        (lambda: F.gather_points(X, torch.tensor([[-2], [0]])), ValueError, "got -2"),
        (lambda: F.gather_points(X, torch.tensor([[0]])), ValueError, r"shape \[2, K\]"),
        (lambda: F.three_interpolate(X, X, X[:, :4]), ValueError, r"feats .* \[2, 5, C\]"),
        (lambda: F.pad_points(ROWS, torch.tensor([0, -1])), ValueError, "not be negative"),
        (lambda: F.pad_points(ROWS, torch.tensor([0, 2]), batch_size=2), ValueError, "below"),
        (lambda: F.pad_points(ROWS, torch.tensor([0, 2**50])), ValueError, "GiB of memory"),
        (lambda: F.cosine_embedding_criterion(X, X[0]), ValueError, "label must have shape"),
        (lambda: F.cosine_embedding_criterion(X, X, math.nan), ValueError, "margin must be"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
