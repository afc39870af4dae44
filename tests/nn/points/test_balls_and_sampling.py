"""Ball queries and farthest points, at sizes on both sides of those from which a tree is used."""

import math

import pytest
import torch
from helpers import short_name
from reference import point as reference
from reference.point import CLOUDS, lattice, pairwise, pairwise_float32

import torchsparse3d.nn.functional as F

REALS = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=short_name)


def with_holes(size):
    x = torch.randn(size, 3)
    x[::3, 1], x[5::7, 0], x[100:900] = math.nan, math.inf, -math.inf
    return x


AWKWARD = {
    **CLOUDS,
    "holes": with_holes,
    "nothing finite": lambda size: torch.full((size, 3), math.nan),
    "overflowing": lambda size: torch.randn(size, 3) * 1e19,
    "sorted": lambda size: torch.rand(size, 3).sort(0, descending=True).values,
}


@REALS
@pytest.mark.parametrize(
    ("size", "dims", "radius", "k"),
    [
        *[(333, 3, 1, 4), (333, 3, 2.5, 70), (333, 2, 0, 3), (333, 5, 3, 8)],
        *[(5000, 3, 0.5, 32), (5000, 3, 1, 33), (5000, 2, 0.25, 5), (5000, 3, 99, 5001)],
        *[(40_000, 3, 0.25, 1), (40_000, 3, 0.5, 100), (40_000, 3, 2, 700), (40_000, 1, 0, 2)],
    ],
)
def test_ball_query(kernel_device, dtype, size, dims, radius, k):
    query, x = lattice(3, 100, dims).to(dtype), lattice(3, size, dims).to(dtype)
    query_lengths, x_lengths = torch.tensor([[100, 11, 100], [size, size // 5, 0]])
    indices, counts = F.ball_query(
        *(query.to(kernel_device), x.to(kernel_device), radius, k),
        query_lengths=query_lengths.to(kernel_device),
        x_lengths=x_lengths.to(kernel_device),
    )
    for pair in range(3):
        distances = pairwise(query[pair], x[pair, : x_lengths[pair]])
        distances[query_lengths[pair] :] = math.inf
        expected = reference.balls(distances, radius**2, k)
        assert (indices[pair].tolist(), counts[pair].tolist()) == expected


@pytest.mark.parametrize("size", [6000, 20_000])
@pytest.mark.parametrize("kind", AWKWARD)
def test_balls_in_awkward_clouds(device, kind, size):
    x = AWKWARD[kind](size)
    query = x[:: size // 100]
    distances = pairwise_float32(query, x)
    for radius in (2.0**-10, 2.0**-3, 2.0**63):
        indices, counts = F.ball_query(query.to(device), x.to(device), radius, 40)
        assert (indices.tolist(), counts.tolist()) == reference.balls(distances, radius**2, 40)


@REALS
@pytest.mark.parametrize(
    ("size", "dims"),
    [(1, 3), (50, 1), (700, 3), (3000, 3), (9000, 3), (9000, 2), (40_001, 3), (600, 6)],
)
def test_farthest_point_sample(kernel_device, dtype, size, dims):
    x, lengths = lattice(4, size, dims).to(dtype), torch.tensor([size, size // 2, min(size, 37), 0])
    chosen = F.farthest_point_sample(x.to(kernel_device), 100, lengths=lengths.to(kernel_device))
    assert chosen.tolist() == [reference.farthest_points(c[:n], 100) for c, n in zip(x, lengths)]


@pytest.mark.parametrize("size", [9000, 20_000, 35_000])
@pytest.mark.parametrize("kind", AWKWARD)
def test_farthest_points_of_awkward_clouds(device, kind, size):
    x = AWKWARD[kind](size)
    expected = reference.farthest_points(x, 150, pairwise_float32)
    assert F.farthest_point_sample(x.to(device), 150).tolist() == expected


def test_sampling_a_whole_cloud_with_duplicates(device):
    x = lattice(4200, 3, side=6).double()
    assert F.farthest_point_sample(x.to(device), 4202).tolist() == reference.farthest_points(
        x, 4202
    )


def test_a_crowded_ball_far_down_the_cloud(device):
    x = lattice(9000, 3)
    x[:6000] += 100
    query = x[-100:]
    indices, counts = F.ball_query(query.to(device), x.to(device), 5, 2000)
    assert (indices.tolist(), counts.tolist()) == reference.balls(pairwise(query, x), 25, 2000)


@pytest.mark.no_sanitizer
def test_a_cloud_of_over_a_million_points(device):
    x = lattice(1_100_000, 3, side=200)
    chosen = F.farthest_point_sample(x.to(device), 100)
    assert chosen[:12].tolist() == reference.farthest_points(x, 12)
    indices, counts = (part[:5] for part in F.ball_query(x[:100].to(device), x.to(device), 3, 50))
    assert (indices.tolist(), counts.tolist()) == reference.balls(pairwise(x[:5], x), 9, 50)
