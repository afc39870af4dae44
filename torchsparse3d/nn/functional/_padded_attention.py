"""Attention on torch's own kernels: groups of like lengths are padded into dense batches."""

import collections
import functools
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..._torch import has_dispatch_mode
from ...backend.attention import Groups
from ._links import Links

_MOST_GROUPS = 2**15  # a batch is one dimension of a CUDA grid
_UNPADDED = 1024  # longer groups are batched by exact length, as the fastest kernels take no mask
_MOST_SCORES = 2**24
_LONG = 2**13  # rows in a group


class Batch(NamedTuple):
    groups: int
    length: int
    is_key: Tensor | None  # bool [groups, 1, 1, length]; None if nothing is padding


class Padding(NamedTuple):
    """The batches, end to end, have a slot for each key of each group."""

    batches: list[Batch]
    keys: Links  # each slot's row
    queries: Links  # the same, less the rows that a group has borrowed

    @staticmethod
    def of(groups: Groups, on_host: bool) -> "Padding":
        """Unless the lengths can be read `on_host`, all groups are padded to the longest."""
        order, query_starts, key_starts, longest = groups
        bounds = torch.stack([key_starts, query_starts[:-1], query_starts[1:]])[:, :, None]
        if on_host:
            classes = _by_length((query_starts[1:] - key_starts).tolist())
            parts = [(bounds[:, members], most, is_full) for members, most, is_full in classes]
        else:
            parts = [(part, longest, False) for part in bounds.split(_MOST_GROUPS, 1)]
        batches, keys, queries = [], [], []
        for (first_key, first_query, end), length, is_full in parts:
            places = first_key + torch.arange(length, device=order.device)
            is_key = places < end
            batches.append(Batch(len(places), length, None if is_full else is_key[:, None, None]))
            keys.append(order[places.clamp(max=len(order) - 1)].where(is_key, -1).flatten())
            queries.append(keys[-1].where((places >= first_query).flatten(), -1))
        links = [Links(torch.cat(rows)[:, None], len(order)) for rows in (keys, queries)]
        for each in links:
            each.by_column()  # now, so that every pass runs the same ops
        return Padding(batches, *links)

    def attend(self, feats: Tensor, heads: int, scale: float, dropout: float) -> Tensor:
        sizes = [batch.groups * batch.length for batch in self.batches]
        results = []
        for batch, slots in zip(self.batches, self.keys.gather(feats).split(sizes)):
            qkv = slots.view(batch.groups, batch.length, 3, heads, -1).transpose(1, 3)
            q, k, v = qkv.unbind(2)
            out = _attend(q, k, v, batch.is_key, scale, dropout)
            results.append(out.transpose(1, 2).flatten(2).flatten(0, 1))
        return self.queries.scatter(results[0] if len(results) == 1 else torch.cat(results))


def _by_length(lengths: list[int]) -> list[tuple[list[int], int, bool]]:
    """Each batch's groups, their greatest length, and whether all have it."""
    classes = collections.defaultdict(list)
    for group, length in enumerate(lengths):
        if length:
            classes[length if length >= _UNPADDED else (length - 1).bit_length()].append(group)
    batches = []
    for members in classes.values():
        for first in range(0, len(members), _MOST_GROUPS):
            part = members[first : first + _MOST_GROUPS]
            own = {lengths[group] for group in part}
            batches.append((part, max(own), len(own) == 1))
    return batches


def _attend(
    q: Tensor, k: Tensor, v: Tensor, is_key: Tensor | None, scale: float, dropout: float
) -> Tensor:
    """On `[groups, heads, length, D]`."""

    # FlopCounterMode knows nothing of torch's fused CPU kernel, which takes four dimensions only.
    is_counted = q.is_cpu and has_dispatch_mode()

    def attend(queries: Tensor) -> Tensor:
        operands = (queries[None], k[None], v[None]) if is_counted else (queries, k, v)
        out = torch.nn.functional.scaled_dot_product_attention(
            *operands, is_key, dropout, scale=scale
        )
        return out[0] if is_counted else out

    # Where torch has no fused kernel it keeps every score, so it gets a few queries at a time.
    is_fused = (
        not (dropout or is_counted) if q.is_cpu else q.element_size() < 8 and q.shape[3] % 8 == 0
    )
    step = max(_MOST_SCORES // q[..., 0].numel(), 1)
    if is_fused and q.is_cpu and not torch.compiler.is_compiling() and q.shape[2] > _LONG:
        rows = max(step, 256) * torch.get_num_threads()  # Ctrl-C is noticed between the calls
        pieces = [attend(part) for part in q.split(rows, 2)]
        for piece in pieces if pieces[0].requires_grad else ():
            piece.register_hook(lambda _: None)  # and in the backward pass only where Python runs
        return torch.cat(pieces, 2)
    if is_fused or step >= q.shape[2]:
        return attend(q)
    again = functools.partial(checkpoint, use_reentrant=False, preserve_rng_state=dropout > 0)
    return torch.cat([again(attend, part) for part in q.split(step, 2)], 2)
