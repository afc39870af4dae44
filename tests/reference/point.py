"""Brute-force twins of the point ops, and awkward clouds to try them on."""

import math

import torch


def pairwise(x, y):
    """float64 [N, M] squared distances."""
    return (x.cpu().double()[:, None] - y.cpu().double()[None]).square().sum(2)


def chamfer(x, y, kind):
    distances = pairwise(x, y)
    there, back = distances.min(1).values, distances.min(0).values
    if kind == "l2":
        return there.mean() + back.mean()
    return (there.sqrt().mean() + back.sqrt().mean()) / 2


def knn(query, x, k):
    distances = torch.cat([pairwise(query, x), torch.full((len(query), k), math.inf)], 1)
    distances, indices = (part[:, :k] for part in distances.sort(dim=1, stable=True))
    return distances, indices.masked_fill(indices >= len(x), -1)


def lattice(*shape, side=12):
    """Points whose distances are exact in float32, with many ties and duplicates."""
    return torch.randint(-side, side, shape).float() / 4


def sphere(*shape):
    return torch.nn.functional.normalize(torch.randn(*shape, 3), dim=-1) / 2


CLOUDS = {
    "sphere": sphere,
    "blob": lambda size: torch.randn(size, 3) * 1e-3,
    "line": lambda size: torch.rand(size, 1) * torch.tensor([0.0, 1, 0]),
    "one place": lambda size: torch.full((size, 3), 0.25),
    "outlier": lambda size: torch.cat([torch.full((1, 3), 1e9), sphere(size - 1)]),
    "clusters": lambda size: torch.randn(size, 3) * 10.0 ** torch.randint(-4, 3, (size, 1)),
}
