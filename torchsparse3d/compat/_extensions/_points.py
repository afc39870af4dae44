"""Rules that the copies of PointNet++'s kernels share."""

import functools

import torch
from torch import Tensor

from ..._checks import INTEGERS, check_tensor
from ...nn import functional as F
from ...nn.functional.points._flat import layout_of


def batch_of(ends: Tensor, rows: int) -> Tensor:
    """Each row's sample, from the row at which each sample ends."""
    check_tensor("the samples' offsets", ends, ("B",), INTEGERS)
    if (last := int(ends[-1]) if len(ends) else 0) != rows:
        raise ValueError(f"the samples hold {last} rows in all, but the tensor has {rows}")
    return torch.bucketize(torch.arange(rows, device=ends.device), ends.long(), right=True)


def sample(xyz: Tensor, k: int, threads: int, eligible: Tensor | None = None) -> Tensor:
    """Farthest point sampling of `[B, N, 3]`, with the ties and repeats of a block of `threads`.

    Point 0 comes first, whether or not it is `eligible`. Once every distinct eligible point is
    chosen, the first of them repeats.
    """
    check_tensor("xyz", xyz, ("B", "N", 3))
    if xyz.shape[1] == 0 or k == 0:
        return xyz.new_zeros(xyz.shape[0], k, dtype=torch.int64)
    order = _order_of_ties(xyz.shape[1], threads, xyz.device)
    points, spare = xyz.detach()[:, order], order.new_zeros(1, 1)
    if eligible is not None:
        eligible = eligible[:, order]
        points = points.where(eligible[..., None], points[:, :1])
        spare = eligible.byte().argmax(1, keepdim=True)
    chosen = F.farthest_point_sample(points, k)
    positions = points.gather(1, chosen.clamp(min=0)[..., None].expand(-1, -1, 3))
    is_new = F.knn(positions, positions, 1).indices[..., 0] == torch.arange(k, device=xyz.device)
    return order[chosen.where(is_new, spare)]


def sample_flat(xyz: Tensor, ends: Tensor, wanted: Tensor) -> Tensor:
    """`sample` for flat clouds: `wanted` `[B]` rows of each."""
    layout = layout_of(batch_of(ends, xyz.shape[0]), ends.shape[0])
    real = torch.arange(layout.size, device=xyz.device) < layout.lengths[:, None]
    k = int(wanted.max())
    rows = layout.rows(sample(layout.padded(xyz.detach()), k, 1024, real))
    return rows[torch.arange(k, device=xyz.device) < wanted[:, None]]


@functools.lru_cache(maxsize=32)
def _order_of_ties(count: int, threads: int, device: torch.device) -> Tensor:
    """Thread t scans points t, t + threads, ..., and the reduction prefers t's low bits clear."""
    firsts = torch.zeros(1, dtype=torch.int64, device="cpu")
    while len(firsts) < threads:
        firsts = torch.cat([2 * firsts, 2 * firsts + 1])
    order = (firsts[:, None] + torch.arange(0, count, threads, device="cpu")).flatten()
    return order[order < count].to(device)
