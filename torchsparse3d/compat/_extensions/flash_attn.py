"""The attention functions of `flash_attn` 2, on torch's own fused attention."""

from typing import Any

import torch
from torch import Tensor

from ..._checks import check_tensor
from ...nn.functional.points._flat import layout_of
from .._unsupported import refuse
from ._points import batch_of

__version__ = "2.6.3"
__all__ = [
    "__version__",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
]

# Options that we take only with these values, their defaults.
_FIXED = {"window_size": (-1, -1), "softcap": 0, "alibi_slopes": None, "return_attn_probs": False}


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    **options: object,
) -> Tensor:
    """On `[B, L, heads, D]`."""
    _check_options(options)
    allowed = None
    if causal:
        allowed = q.new_ones(1, q.shape[1], k.shape[1], dtype=torch.bool)
        allowed = allowed.tril(k.shape[1] - q.shape[1])
    return _attend(q, k, v, allowed, dropout_p, softmax_scale)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    **options: object,
) -> Tensor:
    """On `[rows, heads, D]`, within the runs that start at `cu_seqlens`."""
    _check_options(options)
    check_tensor("q", q, ("rows", "heads", "D"))
    count = len(cu_seqlens_q) - 1
    if count and (len(q), len(k)) == (count * max_seqlen_q, count * max_seqlen_k):  # equal runs
        q, k, v = (rows.unflatten(0, (count, -1)) for rows in (q, k, v))
        return flash_attn_func(q, k, v, dropout_p, softmax_scale, causal).flatten(0, 1)
    queries = keys = layout_of(batch_of(cu_seqlens_q[1:], len(q)), count)
    if cu_seqlens_k is not cu_seqlens_q:
        keys = layout_of(batch_of(cu_seqlens_k[1:], len(k)), count)
    q, k, v = (
        layout.padded(rows.flatten(1)).unflatten(2, rows.shape[1:])
        for layout, rows in ((queries, q), (keys, k), (keys, v))
    )
    slots, ends = torch.arange(keys.size, device=q.device), keys.lengths[:, None, None]
    allowed = slots < ends
    if causal:  # the last query lines up with the last key
        behind = torch.arange(queries.size, device=q.device) - queries.lengths[:, None]
        allowed = allowed & (slots <= ends + behind[..., None])
    return queries.flat(_attend(q, k, v, allowed, dropout_p, softmax_scale))


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    q, k, v = qkv.unbind(2)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    k, v = kv.unbind(2)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **kwargs: Any
) -> Tensor:
    q, k, v = qkv.unbind(1)
    runs = (cu_seqlens, cu_seqlens, max_seqlen, max_seqlen)
    return flash_attn_varlen_func(q, k, v, *runs, *args, **kwargs)


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    k, v = kv.unbind(1)
    return flash_attn_varlen_func(q, k, v, *args, **kwargs)


def _check_options(options: dict[str, object]) -> None:
    for name, value in options.items():
        if name != "deterministic" and (isinstance(value, Tensor) or value != _FIXED.get(name)):
            refuse(f"flash_attn's option {name}", "install flash-attn itself")


def _attend(
    q: Tensor, k: Tensor, v: Tensor, allowed: Tensor | None, dropout: float, scale: float | None
) -> Tensor:
    """`allowed` is `[B, queries, keys]`, or broadcasts to it. A query with no key gets 0."""
    if k.shape[2] != q.shape[2]:
        k, v = (heads.repeat_interleave(q.shape[2] // k.shape[2], 2) for heads in (k, v))
    lonely = mask = None
    if allowed is not None:
        lonely = ~allowed.any(2, keepdim=True)
        mask = (allowed | lonely)[:, None]
    with torch.autocast(q.device.type, enabled=False):  # the result has the inputs' dtype
        out = torch.nn.functional.scaled_dot_product_attention(
            q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask, dropout, scale=scale
        ).transpose(1, 2)
    return (out if lonely is None else out.masked_fill(lonely[..., None], 0)).contiguous()
