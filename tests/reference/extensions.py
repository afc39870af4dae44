"""The rules of other repositories' CUDA extensions, as plain loops."""

import torch
from reference.point import pairwise


def block_sample(cloud, k, most_threads, eligible=None):
    """Farthest point sampling by a block of threads, each with a best point, reduced in halves."""
    threads = min(2 ** (len(cloud).bit_length() - 1), most_threads)
    gaps, chosen = torch.full((len(cloud),), 1e10, dtype=torch.float64), [0]
    if eligible is not None:
        gaps[~eligible.cpu()] = -1
    while len(chosen) < k:
        gaps = gaps.minimum(pairwise(cloud, cloud[chosen[-1:]])[:, 0])
        gap = gaps.tolist().__getitem__
        best = [max(range(thread, len(cloud), threads), key=gap) for thread in range(threads)]
        while half := len(best) // 2:
            best = [max(pair, key=gap) for pair in zip(best[:half], best[half:])]
        chosen += best
    return chosen[:k]


def ball(query, cloud, radius, k, empty):
    hits = (pairwise(query[None], cloud)[0] < radius**2).nonzero()[:k, 0].tolist()
    return (hits + hits[:1] * k)[:k] if hits else empty


def attention(q, k, v, causal, scale):
    """One sequence, `[L, heads, D]`."""
    k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    rows = []
    for i, query in enumerate(q):
        seen = max(i + 1 + len(k) - len(q), 0) if causal else len(k)
        weights = ((k[:seen] * query).sum(2) * scale).softmax(0)
        rows.append((weights[..., None] * v[:seen]).sum(0))
    return torch.stack(rows) if rows else q * 0
