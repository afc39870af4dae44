"""Flat clouds with batch vectors, against brute force on each sample alone."""

import pytest
import torch
from reference import point
from torch.testing import assert_close

import torchsparse3d.nn.functional as F

QUERIES, POINTS = [5, 0, 40, 3, 7], [60, 9, 2, 0, 45, 6]


def flat(sizes, device, dtype=torch.int64):
    batch = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    return point.lattice(sum(sizes), 3, side=5).to(device), batch.to(device, dtype)


def distances_within_samples(query, x, query_batch, x_batch):
    apart = (query_batch[:, None] != x_batch).cpu()
    return point.pairwise(query, x).masked_fill(apart, torch.inf)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.uint8])
def test_knn_and_its_gradients(device, dtype):
    (query, query_batch), (x, x_batch) = flat(QUERIES, device, dtype), flat(POINTS, device, dtype)
    leaves = query.requires_grad_(), x.requires_grad_()
    found = F.knn(query, x, 4, query_batch=query_batch, x_batch=x_batch)
    ordered = distances_within_samples(query, x, query_batch, x_batch).sort(dim=1, stable=True)
    distances, rows = ordered.values[:, :4], ordered.indices[:, :4]
    assert torch.equal(found.indices.cpu(), rows.masked_fill(distances.isinf(), -1))
    assert torch.equal(found.distances.cpu().double(), distances)
    ours, theirs = (
        torch.autograd.grad(d[d.isfinite()].sin().sum(), leaves)
        for d in (found.distances, distances)
    )
    assert_close(ours, theirs)


def test_ball_query(device):
    (query, query_batch), (x, x_batch) = flat(QUERIES, device), flat(POINTS, device)
    found = F.ball_query(query, x, 0.75, 5, query_batch=query_batch, x_batch=x_batch)
    inside = distances_within_samples(query, x, query_batch, x_batch) < 0.75**2
    for row, rows, count in zip(inside, found.indices.tolist(), found.counts.tolist(), strict=True):
        hits = row.nonzero()[:5, 0].tolist()
        assert count == len(hits) and rows == (hits + (hits[:1] or [-1]) * 5)[:5]


def test_three_interpolate(device):
    (query, query_batch), (x, x_batch) = flat(QUERIES, device), flat(POINTS, device)
    feats = torch.randn(len(x), 4, device=device, requires_grad=True)
    out = F.three_interpolate(query, x, feats, query_batch=query_batch, x_batch=x_batch)
    ordered = distances_within_samples(query, x, query_batch, x_batch).sort(dim=1, stable=True)
    weights = 1 / (ordered.values[:, :3].sqrt() + 1e-8)
    weights = (weights / weights.sum(1, keepdim=True)).nan_to_num()
    expected = (feats.cpu()[ordered.indices[:, :3]] * weights[..., None]).sum(1).float()
    assert_close(out.cpu(), expected)
    assert_close(*(torch.autograd.grad(y.sin().sum(), feats) for y in (out, expected)))


@pytest.mark.parametrize("k", [4, [7, 0, 5, 2, 45, 1], torch.tensor([1, 2, 3, 0, 4, 5, 2])])
def test_sampling(device, k):
    x, batch = flat(POINTS, device)
    expected = []
    for sample, size in enumerate([k] * len(POINTS) if isinstance(k, int) else list(k)):
        free, chosen = (batch == sample).nonzero()[:, 0].tolist(), []
        while free and len(chosen) < size:
            gaps = point.pairwise(x[free], x[chosen]).amin(1) if chosen else torch.zeros(1)
            chosen.append(free.pop(int(gaps.argmax())))
        expected += chosen + [-1] * (int(size) - len(chosen))
    assert F.farthest_point_sample(x, k, batch=batch).tolist() == expected


def test_empty_clouds(device):
    (x, batch), (none, no_batch) = flat([3], device), flat([0], device)
    assert F.knn(x, none, 2, query_batch=batch, x_batch=no_batch).indices.tolist() == [[-1, -1]] * 3
    assert F.knn(none, x, 2, query_batch=no_batch, x_batch=batch).indices.shape == (0, 2)
    assert F.ball_query(none, none, 1, 2, query_batch=no_batch, x_batch=no_batch)[0].shape == (0, 2)
    assert F.farthest_point_sample(none, 3, batch=no_batch).shape == (0,)


def test_bad_batches():
    x, batch = flat([2, 2], "cpu")
    for options, message in [
        ({"batch": batch.flip(0)}, r"batch must be sorted, but batch\[2\] is 0 after 1"),
        ({"batch": batch - 1}, "must not be negative, got -1"),
        ({"batch": batch[1:]}, r"batch must have shape \[4\]"),
        ({"batch": batch, "lengths": torch.tensor([4])}, "lengths or batch, not both"),
        ({"batch": batch, "k": [1]}, "each of 2 samples"),
        ({"batch": batch, "k": [1, -1]}, "k must"),
        ({"batch": batch, "x": x[None]}, r"with batch, x must have shape \[P, D\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            F.farthest_point_sample(**{"x": x, "k": 1, **options})
    with pytest.raises(ValueError, match="got only x_batch"):
        F.knn(x, x, 1, x_batch=batch)


@pytest.mark.parametrize("learned", [False, True])
def test_interpolation_from_given_indices(device, learned):
    feats = torch.randn(2, 9, 5, device=device, requires_grad=True)
    indices = torch.randint(-1, 9, (2, 30, 4), device=device)
    weights = torch.randn(2, 30, 4, device=device).masked_fill(indices < 0, torch.nan)
    leaves = (feats, weights.requires_grad_()) if learned else (feats,)
    rows = torch.stack([feats[b, indices[b]] for b in range(2)])
    expected = (rows * weights.where(indices >= 0, 0)[..., None]).sum(2)
    out = F.interpolate_points(feats, indices, weights)
    assert_close(out, expected)
    assert_close(F.interpolate_points(feats[1], indices[1], weights[1]), expected[1])
    assert_close(*(torch.autograd.grad(y.sin().sum(), leaves) for y in (out, expected)))
    with pytest.raises(ValueError, match="below the cloud's size 9"):
        F.interpolate_points(feats, indices + 1, weights)
