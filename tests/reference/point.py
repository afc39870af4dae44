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


def balls(distances, limit, k):
    """The indices and counts of the balls, given `[N, M]` squared distances."""
    hits = [row.nonzero()[:k, 0].tolist() for row in distances < limit]
    return [row + (row or [-1])[:1] * (k - len(row)) for row in hits], list(map(len, hits))


def pairwise_float32(x, y):
    """`pairwise`, rounded to float32 after each axis as a fused multiply-add is."""
    total = torch.zeros(len(x), len(y))
    for difference in (x.cpu()[:, None] - y.cpu()[None]).unbind(2):
        total = (difference.double().square() + total).float()
    return total


def farthest_points(x, k, measure=pairwise):
    gaps, chosen = torch.where(x.cpu().isfinite().all(1), math.inf, -1), []
    while len(chosen) < k and (gaps >= 0).any():
        chosen.append(int(gaps.argmax()))
        gaps = gaps.fmin(measure(x, x[chosen[-1:]])[:, 0])
        gaps[chosen[-1]] = -1
    return chosen + [-1] * (k - len(chosen))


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
