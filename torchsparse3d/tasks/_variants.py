"""Completes stretched and mirrored copies of a scan, and merges the answers.

A network errs differently on each, most of all on an object of a kind that it has not seen.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ..nn import functional as F

_MOST_STRETCH = 0.15
# An aligned scan faces the camera along x and z, so swapping them is the mirror that keeps it so.
_MIRRORED_EVERY = 2
# A point counts for less the farther it is from the other answers, and for more where points are
# sparse. Agreement is measured down to this share of the scan's size.
_DOUBT_POWER, _SPARSENESS_POWER, _LEAST_DOUBT = 0.75, 0.25, 0.005
_NEIGHBOURS, _CURVE_DEPTH = 8, 10


def merged_completion(complete: Callable[[Tensor], Tensor], scans: Tensor, count: int) -> Tensor:
    """`complete` takes `[B, N, 3]` to `[B, M, 3]`, as this does."""
    if count == 1:
        return complete(scans)
    return _merged([_of_variant(complete, scans, number) for number in range(count)])


def _of_variant(complete: Callable[[Tensor], Tensor], scans: Tensor, number: int) -> Tensor:
    # The R3 sequence spreads any number of stretches evenly, and starts with none.
    shares = scans.new_tensor([(0.5 + number * 1.2207440846**-n) % 1 for n in (1, 2, 3)])
    stretch = (_MOST_STRETCH * (2 * shares - 1)).exp()
    axes = [2, 1, 0] if (number + 1) % _MIRRORED_EVERY == 0 else [0, 1, 2]
    return complete((scans * stretch)[..., axes])[..., axes] / stretch


def _merged(answers: list[Tensor]) -> Tensor:
    """As many of all the points as one answer has, taken at even steps along a z-order curve."""
    pool = torch.cat(answers, 1)
    low, high = pool.aminmax(dim=1, keepdim=True)
    unit = ((pool - low) / (high - low).norm(dim=2, keepdim=True).clamp(min=1e-30)).float()
    gaps = [F.knn(unit, one, 1)[0][..., 0].sqrt() for one in unit.chunk(len(answers), 1)]
    doubt = torch.stack(gaps).sum(0) / (len(answers) - 1)
    sparseness = F.knn(unit, unit[:, :: len(answers)], min(_NEIGHBOURS, answers[0].shape[1]))[0][
        ..., -1
    ].sqrt()
    weights = (sparseness + 1e-6) ** _SPARSENESS_POWER / (doubt + _LEAST_DOUBT) ** _DOUBT_POWER

    cells = (unit.nan_to_num(0) * (2**_CURVE_DEPTH - 1)).long()
    bits = torch.arange(_CURVE_DEPTH, device=pool.device)
    places = torch.arange(2**_CURVE_DEPTH, device=pool.device)[:, None]
    spread = ((places >> bits & 1) << 3 * bits).sum(1)
    order = (spread[cells] << bits[:3]).sum(2).argsort(dim=1, stable=True)
    edges = weights.gather(1, order).double().cumsum(1)
    count = answers[0].shape[1]
    marks = (torch.arange(count, device=pool.device) + 0.5) * (edges[:, -1:] / count)
    picks = torch.searchsorted(edges, marks).clamp(max=pool.shape[1] - 1)
    return pool.take_along_dim(order.gather(1, picks)[..., None], 1)
