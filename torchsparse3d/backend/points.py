"""Searches and sampling on padded clouds (csrc/points).

Clouds are `[B, N, D]` float32 or float64, and lengths int64 `[B]` or None.
"""

import functools

import torch
from torch import Tensor

from ._native import cpu, cuda, kernels
from ._registry import operator

# Up to this many points in both clouds, building the trees costs more than it saves.
_BRUTE_FORCE_CPU = 8
_BRUTE_FORCE_CUDA = 32
# The most points that one CUDA block sorts: kSmallCloud in points/point_tree.cu.
_SMALL_CLOUD = 16384
# From this size on, a tree of the cloud speeds up its ball queries and its sampling.
_TREE_POINTS = 4096
# Except that up to here, CUDA samples a float32 cloud faster in registers.
_REGISTER_POINTS = 8192
# Building one takes the CPU as long as this many passes over the cloud.
_PASSES_A_TREE = 100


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


def _in_3d(points: Tensor) -> Tensor:
    """Contiguous, with zeros for the axes that a tree needs and the cloud lacks."""
    missing = 3 - points.shape[2]
    return (torch.nn.functional.pad(points, (0, missing)) if missing > 0 else points).contiguous()


def _wants_tree(x: Tensor, passes: int) -> bool:
    _, size, dims = x.shape
    return dims == 3 and size >= _TREE_POINTS and (x.is_cuda or passes >= _PASSES_A_TREE)


def _curve_order(points: Tensor, lengths: Tensor | None) -> Tensor | None:
    """None where the kernel sorts the cloud itself."""
    if not points.is_cuda or points.shape[1] <= _SMALL_CLOUD:
        return None
    keys = points.new_empty(points.shape[:2], dtype=torch.int64)
    kernels(points).curve_keys(points, lengths, keys)
    return keys.argsort(dim=1, stable=True)


@functools.lru_cache(maxsize=256)
def _tree_bytes(on_gpu: bool, count: int, n: int, m: int, dims: int, is_double: bool) -> int:
    """0 where brute force is used."""
    if dims > 3 or max(n, m) <= (_BRUTE_FORCE_CUDA if on_gpu else _BRUTE_FORCE_CPU):
        return 0
    return (cuda if on_gpu else cpu).nearest_workspace(count, n, m, is_double)


def _search_inputs(
    x: Tensor, y: Tensor, x_lengths: Tensor | None, y_lengths: Tensor | None
) -> tuple[tuple[Tensor | None, ...], int]:
    """The clouds with their lengths and orders, and the bytes that their trees need."""
    (count, n, dims), m, on_gpu = x.shape, y.shape[1], x.is_cuda
    tree_bytes = _tree_bytes(on_gpu, count, n, m, dims, x.dtype is torch.float64)
    if not tree_bytes:
        return (x.contiguous(), y.contiguous(), x_lengths, y_lengths, None, None), 0
    x, y = _in_3d(x), _in_3d(y)
    orders = _curve_order(x, x_lengths), _curve_order(y, y_lengths)
    return (x, y, x_lengths, y_lengths, *orders), tree_bytes


def _search(
    x: Tensor, y: Tensor, x_lengths: Tensor | None, y_lengths: Tensor | None, *out: Tensor | None
) -> None:
    inputs, tree_bytes = _search_inputs(x, y, x_lengths, y_lengths)
    trees = x.new_empty(tree_bytes, dtype=torch.uint8) if tree_bytes else None
    kernels(x).nearest(*inputs, trees, *out)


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


def _empty_grads(x: Tensor, y: Tensor, *others: object) -> tuple[Tensor, Tensor]:
    contiguous = torch.contiguous_format
    return torch.empty_like(x, memory_format=contiguous), torch.empty_like(
        y, memory_format=contiguous
    )


def _may_scatter(x: Tensor) -> bool:
    """The GPU adds the pulls on a neighbour in any order."""
    return not (x.is_cuda and torch.are_deterministic_algorithms_enabled())


def _with_reactions(
    x_pulls: Tensor, y_pulls: Tensor, idx1: Tensor, idx2: Tensor
) -> tuple[Tensor, Tensor]:
    def add(grad: Tensor, pulls: Tensor, targets: Tensor) -> Tensor:
        clouds = torch.arange(grad.shape[0], device=grad.device)[:, None].expand_as(targets)
        reactions = torch.where(targets[..., None] >= 0, -pulls, 0)
        return grad.index_put((clouds, targets.clamp(min=0)), reactions, accumulate=True)

    if not x_pulls.numel() or not y_pulls.numel():
        return x_pulls, y_pulls
    return add(x_pulls, y_pulls, idx2), add(y_pulls, x_pulls, idx1)


@operator(fake=_empty_grads)
def nn_distance_backward(
    x: Tensor,
    y: Tensor,
    x_lengths: Tensor | None,
    y_lengths: Tensor | None,
    idx1: Tensor,
    idx2: Tensor,
    grad1: Tensor,
    grad2: Tensor,
) -> tuple[Tensor, Tensor]:
    out, scatter = _empty_grads(x, y), _may_scatter(x)
    kernels(x).nn_distance_backward(
        *(x.contiguous(), y.contiguous(), x_lengths, y_lengths, idx1, idx2),
        *(grad1.contiguous(), grad2.contiguous(), scatter, *out),
    )
    return out if scatter else _with_reactions(*out, idx1, idx2)


def _empty_chamfer(
    x: Tensor,
    y: Tensor,
    x_lengths: Tensor | None,
    y_lengths: Tensor | None,
    euclidean: bool,
    reduction: str,
) -> tuple[Tensor, Tensor]:
    count, n, _ = x.shape
    indices = x.new_empty(count * (n + y.shape[1]), dtype=torch.int64)
    return x.new_empty((count,) if reduction == "none" else ()), indices


def _pair_weight(count: int, reduction: str) -> float:
    return 1 / max(count, 1) if reduction == "mean" else 1.0


@operator(fake=_empty_chamfer)
def chamfer_distance(
    x: Tensor,
    y: Tensor,
    x_lengths: Tensor | None,
    y_lengths: Tensor | None,
    euclidean: bool,
    reduction: str,
) -> tuple[Tensor, Tensor]:
    """The value, and the indices of all x's neighbours followed by those of y's."""
    value, indices = _empty_chamfer(x, y, x_lengths, y_lengths, euclidean, reduction)
    inputs, tree_bytes = _search_inputs(x, y, x_lengths, y_lengths)
    count = x.shape[0]
    size = tree_bytes + (indices.shape[0] + count) * x.dtype.itemsize
    workspace, weight = x.new_empty(size, dtype=torch.uint8), _pair_weight(count, reduction)
    kernels(x).chamfer_distance(*inputs, workspace, tree_bytes, euclidean, weight, indices, value)
    return value, indices


@operator(fake=_empty_grads)
def chamfer_distance_backward(
    x: Tensor,
    y: Tensor,
    x_lengths: Tensor | None,
    y_lengths: Tensor | None,
    indices: Tensor,
    grad: Tensor,
    euclidean: bool,
    reduction: str,
) -> tuple[Tensor, Tensor]:
    out, scatter = _empty_grads(x, y), _may_scatter(x)
    kernels(x).chamfer_distance_backward(
        *(x.contiguous(), y.contiguous(), x_lengths, y_lengths, indices, grad.contiguous()),
        *(euclidean, _pair_weight(x.shape[0], reduction), scatter, *out),
    )
    if scatter:
        return out
    (count, n, _), m = x.shape, y.shape[1]
    idx1, idx2 = indices.split([count * n, count * m])
    return _with_reactions(*out, idx1.view(count, n), idx2.view(count, m))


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
    query, x = _in_3d(query), _in_3d(x)
    use_trees = _wants_tree(x, query.shape[1])
    order = _curve_order(x, x_lengths) if use_trees else None
    kernels(x).ball_query(query, x, query_lengths, x_lengths, use_trees, order, radius, *out)
    return out


def _empty_sample(x: Tensor, lengths: Tensor | None, k: int) -> Tensor:
    return x.new_empty(x.shape[0], k, dtype=torch.int64)


@operator(fake=_empty_sample)
def farthest_point_sample(x: Tensor, lengths: Tensor | None, k: int) -> Tensor:
    out = _empty_sample(x, lengths, k)
    x = _in_3d(x)
    in_registers = x.is_cuda and x.dtype is torch.float32 and x.shape[1] <= _REGISTER_POINTS
    use_trees = _wants_tree(x, k) and not in_registers
    order = _curve_order(x, lengths) if use_trees else None
    kernels(x).farthest_point_sample(x, lengths, use_trees, order, out)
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
