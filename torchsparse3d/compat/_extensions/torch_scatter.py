"""The reductions of `torch_scatter`, on torch's own scatter ops."""

from functools import partial

import torch
from torch import Tensor

from ..._checks import check_choice, check_tensor

__version__ = "2.1.2"
__all__ = [
    "__version__",
    "gather_coo",
    "gather_csr",
    "scatter",
    "scatter_add",
    "scatter_log_softmax",
    "scatter_max",
    "scatter_mean",
    "scatter_min",
    "scatter_softmax",
    "scatter_sum",
    "segment_coo",
    "segment_csr",
]

_REDUCTIONS = ("sum", "add", "mean", "min", "max")


def scatter(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    """A place that no index names gets 0. What `out` holds takes part in the reduction."""
    check_choice("reduce", reduce, _REDUCTIONS)
    if reduce in ("min", "max"):
        return _extreme(reduce, src, index, dim, out, dim_size)[0]
    index, shape = _spread(index, src, dim), _shape(src, index, dim, out, dim_size)
    wide = _widened(src)
    start = wide.new_zeros(shape) if out is None else out.to(wide.dtype)
    total = start.scatter_add(dim, index.expand_as(src), wide)
    if reduce == "mean":
        sizes = list(index.shape)
        sizes[dim] = shape[dim]
        counts = index.new_zeros(sizes).scatter_add_(dim, index, torch.ones_like(index))
        rounding = None if src.is_floating_point() else "floor"
        total = total.div(counts.clamp(min=1), rounding_mode=rounding)
    return total.to(src.dtype) if out is None else out.copy_(total)


def _extreme(
    kind: str,
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Also the first place that holds each, which gets the gradient, or else `src.size(dim)`."""
    shape, length = _shape(src, index, dim, out, dim_size), src.shape[dim]
    index, values = _spread(index, src, dim).expand_as(src), src.detach()
    best = values.new_zeros(shape) if out is None else out.detach().clone()
    best.scatter_reduce_(dim, index, values, "a" + kind, include_self=out is not None)
    wins = (values == best.gather(dim, index)) | values.isnan()
    if out is not None:  # which keeps a tie
        wins &= values != out.gather(dim, index)
    places = _spread(torch.arange(length, device=src.device), src, dim).where(wins, length)
    first = index.new_full(shape, length).scatter_reduce_(dim, index, places, "amin")
    if length and src.requires_grad:
        best = src.gather(dim, first.clamp(max=length - 1)).where(first < length, best)
    return best if out is None else out.copy_(best), first


scatter_sum = scatter_add = partial(scatter, reduce="sum")
scatter_mean = partial(scatter, reduce="mean")
scatter_min, scatter_max = partial(_extreme, "min"), partial(_extreme, "max")


def scatter_log_softmax(
    src: Tensor, index: Tensor, dim: int = -1, eps: float = 1e-12, dim_size: int | None = None
) -> Tensor:
    wide, spread = _widened(src), _spread(index, src, dim).expand_as(src)
    shifted = wide - scatter(wide.detach(), index, dim, None, dim_size, "max").gather(dim, spread)
    totals = scatter(shifted.exp(), index, dim, None, dim_size).gather(dim, spread)
    return (shifted - (totals + eps).log()).to(src.dtype)


def scatter_softmax(
    src: Tensor, index: Tensor, dim: int = -1, dim_size: int | None = None
) -> Tensor:
    return scatter_log_softmax(_widened(src), index, dim, 0, dim_size).exp().to(src.dtype)


def segment_coo(
    src: Tensor,
    index: Tensor,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    return scatter(src, index, index.dim() - 1, out, dim_size, reduce)


def segment_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None, reduce: str = "sum"
) -> Tensor:
    # The first and last places take the rows that lie before and after all segments.
    result = scatter(src, _segments(indptr, len(src)), 0, None, len(indptr) + 1, reduce)[1:-1]
    return result if out is None else out.copy_(result)


def gather_coo(src: Tensor, index: Tensor) -> Tensor:
    check_tensor("index", index, ("N",), (torch.int64,))
    return src.index_select(0, index)


def gather_csr(src: Tensor, indptr: Tensor) -> Tensor:
    return src.index_select(0, _segments(indptr, int(indptr[-1])) - 1)


def _segments(indptr: Tensor, rows: int) -> Tensor:
    """Each row's segment, counted from 1."""
    check_tensor("indptr", indptr, ("S",), (torch.int64, torch.int32))
    return torch.bucketize(torch.arange(rows, device=indptr.device), indptr.long(), right=True)


def _widened(src: Tensor) -> Tensor:
    return src.float() if src.is_floating_point() and src.element_size() < 4 else src


def _spread(index: Tensor, src: Tensor, dim: int) -> Tensor:
    """With as many dimensions as `src`: a vector lies along `dim`, and any other leads."""
    before = dim % src.dim() if index.dim() == 1 else 0
    after = src.dim() - index.dim() - before
    return index.long().view(*[1] * before, *index.shape, *[1] * after)


def _shape(
    src: Tensor, index: Tensor, dim: int, out: Tensor | None, dim_size: int | None
) -> list[int]:
    if out is not None:
        return list(out.shape)
    shape = list(src.shape)
    if dim_size is None:
        dim_size = int(index.max()) + 1 if index.numel() else 0
    shape[dim] = int(dim_size)
    return shape
