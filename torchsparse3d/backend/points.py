"""Searches and sampling on padded clouds (nearest, point_tree, sampling and chamfer in csrc).

Clouds are `[B, N, D]` float32 or float64, and lengths int64 `[B]` or None.
"""

import torch
from torch import Tensor

from ._native import kernels
from ._registry import operator

# Up to this many points in both clouds, building the trees costs more than it saves.
_BRUTE_FORCE_CPU = 8
_BRUTE_FORCE_CUDA = 64
# The most points that one CUDA block sorts: kSmallCloud in cuda/point_tree.cu.
_SMALL_CLOUD = 16384


def _empty_copy(integers: Tensor, *others: object) -> Tensor:
    return integers.new_empty(integers.shape, dtype=torch.int64)


@operator(fake=_empty_copy)
def cloud_lengths(lengths: Tensor, size: int, name: str) -> Tensor:
    """A checked int64 copy. As an operator, its read-back does not break a compiled graph."""
    for length in lengths.tolist():
        if not 0 <= length <= size:
            raise ValueError(f"{name} must be from 0 to the padded size {size}, got {length}")
    return _empty_copy(lengths).copy_(lengths)


@operator(fake=_empty_copy)
def point_indices(indices: Tensor, size: int) -> Tensor:
    """The same for indices into clouds of `size` points."""
    for index in torch.stack(indices.aminmax()).tolist() if indices.numel() else ():
        if not -1 <= index < size:
            raise ValueError(f"indices must be -1 or below the cloud's size {size}, got {index}")
    return _empty_copy(indices).copy_(indices)


def _curve_order(points: Tensor, lengths: Tensor | None) -> Tensor | None:
    if points.shape[1] <= _SMALL_CLOUD or not points.is_cuda:
        return None
    keys = points.new_empty(points.shape[:2], dtype=torch.int64)
    kernels(points).curve_keys(points, lengths, keys)
    return keys.argsort(dim=1, stable=True)


def _search(
    x: Tensor, y: Tensor, x_lengths: Tensor | None, y_lengths: Tensor | None, *out: Tensor | None
) -> None:
    native = kernels(x)
    (count, n, dims), m = x.shape, y.shape[1]
    x, y = x.contiguous(), y.contiguous()
    if dims > 3 or max(n, m) <= (_BRUTE_FORCE_CUDA if x.is_cuda else _BRUTE_FORCE_CPU):
        native.nearest(x, y, x_lengths, y_lengths, None, None, None, *out)
        return
    if dims < 3:
        x, y = (torch.nn.functional.pad(cloud, (0, 3 - dims)) for cloud in (x, y))
    size = native.nearest_workspace(count, n, m, x.dtype == torch.float64)
    workspace = x.new_empty(size, dtype=torch.uint8)
    x_order, y_order = _curve_order(x, x_lengths), _curve_order(y, y_lengths)
    native.nearest(x, y, x_lengths, y_lengths, x_order, y_order, workspace, *out)


def _empty_matches(
    x: Tensor, y: Tensor, x_lengths: Tensor | None, y_lengths: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    count, n, m = x.shape[0], x.shape[1], y.shape[1]
    return (
        x.new_empty(count, n),
        x.new_empty(count, n, dtype=torch.int64),
        x.new_empty(count, m),
        x.new_empty(count, m, dtype=torch.int64),
    )


@operator(fake=_empty_matches)
def nn_distance(
    x: Tensor, y: Tensor, x_lengths: Tensor | None, y_lengths: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    out = _empty_matches(x, y, x_lengths, y_lengths)
    _search(x, y, x_lengths, y_lengths, *out)
    return out


def _empty_values(x: Tensor, *others: object) -> Tensor:
    return x.new_empty(x.shape[0])


@operator(fake=_empty_values)
def chamfer_distance(
    x: Tensor,
    y: Tensor,
    x_lengths: Tensor | None,
    y_lengths: Tensor | None,
    dist1: Tensor,
    dist2: Tensor,
    euclidean: bool,
) -> Tensor:
    out = _empty_values(x)
    kernels(x).chamfer_distance(
        x.contiguous(), y.contiguous(), x_lengths, y_lengths, dist1, dist2, euclidean, out
    )
    return out


def _empty_grads(x: Tensor, y: Tensor, *others: object) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), y.new_empty(y.shape)


@operator(fake=_empty_grads)
def nn_distance_backward(
    x: Tensor,
    y: Tensor,
    x_lengths: Tensor | None,
    y_lengths: Tensor | None,
    dist1: Tensor,
    idx1: Tensor,
    dist2: Tensor,
    idx2: Tensor,
    grad1: Tensor,
    grad2: Tensor,
    euclidean: bool,
) -> tuple[Tensor, Tensor]:
    """The incoming gradients are those of the distances, or both `[B]`, of `chamfer_distance`."""
    x_grad, y_grad = _empty_grads(x, y)
    atomics_barred = x.is_cuda and torch.are_deterministic_algorithms_enabled()
    kernels(x).nn_distance_backward(
        *(x.contiguous(), y.contiguous(), x_lengths, y_lengths, dist1, idx1, dist2, idx2),
        *(grad1.contiguous(), grad2.contiguous(), euclidean, not atomics_barred, x_grad, y_grad),
    )
    if atomics_barred and x.numel() and y.numel():
        return _add_reactions(x_grad, y_grad, idx2), _add_reactions(y_grad, x_grad, idx1)
    return x_grad, y_grad


def _add_reactions(grad: Tensor, pulls: Tensor, targets: Tensor) -> Tensor:
    clouds = torch.arange(grad.shape[0], device=grad.device)[:, None].expand_as(targets)
    reactions = torch.where(targets[..., None] >= 0, -pulls, 0)
    return grad.index_put((clouds, targets.clamp(min=0)), reactions, accumulate=True)


def _empty_neighbors(
    query: Tensor, x: Tensor, query_lengths: Tensor | None, x_lengths: Tensor | None, k: int
) -> tuple[Tensor, Tensor]:
    shape = (query.shape[0], query.shape[1], k)
    return query.new_empty(shape), query.new_empty(shape, dtype=torch.int64)


@operator(fake=_empty_neighbors)
def knn(
    query: Tensor, x: Tensor, query_lengths: Tensor | None, x_lengths: Tensor | None, k: int
) -> tuple[Tensor, Tensor]:
    out = _empty_neighbors(query, x, query_lengths, x_lengths, k)
    _search(query, x, query_lengths, x_lengths, *out, None, None)
    return out


def _empty_balls(
    query: Tensor,
    x: Tensor,
    query_lengths: Tensor | None,
    x_lengths: Tensor | None,
    radius: float,
    k: int,
) -> tuple[Tensor, Tensor]:
    indices = query.new_empty(query.shape[0], query.shape[1], k, dtype=torch.int64)
    return indices, indices.new_empty(query.shape[:2])


@operator(fake=_empty_balls)
def ball_query(
    query: Tensor,
    x: Tensor,
    query_lengths: Tensor | None,
    x_lengths: Tensor | None,
    radius: float,
    k: int,
) -> tuple[Tensor, Tensor]:
    out = _empty_balls(query, x, query_lengths, x_lengths, radius, k)
    kernels(x).ball_query(
        query.contiguous(), x.contiguous(), query_lengths, x_lengths, radius, *out
    )
    return out


def _empty_sample(x: Tensor, lengths: Tensor | None, k: int) -> Tensor:
    return x.new_empty(x.shape[0], k, dtype=torch.int64)


@operator(fake=_empty_sample)
def farthest_point_sample(x: Tensor, lengths: Tensor | None, k: int) -> Tensor:
    out = _empty_sample(x, lengths, k)
    gaps = x.new_empty(x.shape[:2]) if x.is_cuda else None
    kernels(x).farthest_point_sample(x.contiguous(), lengths, gaps, out)
    return out


def _empty_losses(similarity: Tensor, similar: Tensor, margin: float) -> tuple[Tensor, Tensor]:
    return similarity.new_empty(similarity.shape), similarity.new_empty(similarity.shape)


@operator(fake=_empty_losses)
def cosine_embedding_criterion(
    similarity: Tensor, similar: Tensor, margin: float
) -> tuple[Tensor, Tensor]:
    """The losses and their slopes."""
    losses, slopes = _empty_losses(similarity, similar, margin)
    inputs = (tensor.contiguous().view(-1) for tensor in (similarity, similar))
    kernels(similarity).cosine_embedding_criterion(
        *inputs, margin, losses.view(-1), slopes.view(-1)
    )
    return losses, slopes
