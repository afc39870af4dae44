"""The searches of `torch_cluster`, with the results of its CUDA kernels."""

import torch
from torch import Tensor

from ..._checks import check_choice
from ...nn import functional as F
from .._unsupported import unsupported
from ._points import batch_of

__version__ = "1.6.3"
__all__ = [
    "__version__",
    "fps",
    "graclus_cluster",
    "grid_cluster",
    "knn",
    "knn_graph",
    "nearest",
    "radius",
    "radius_graph",
    "random_walk",
]


def knn(
    x: Tensor,
    y: Tensor,
    k: int,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """`[2, E]`: each row of y with its k nearest rows of x. `batch_size` is not needed."""
    x, y = _as_cloud(x), _as_cloud(y)
    if cosine:
        x, y = (torch.nn.functional.normalize(points) for points in (x, y))
    rows = F.knn(y, x, k, query_batch=_batch(batch_y, y), x_batch=_batch(batch_x, x)).indices
    return _edges(rows, rows >= 0)


def radius(
    x: Tensor,
    y: Tensor,
    r: float,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    max_num_neighbors: int = 32,
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """`[2, E]`: each row of y with the first rows of x that are closer than r."""
    x, y, k = _as_cloud(x), _as_cloud(y), max_num_neighbors
    balls = F.ball_query(y, x, r, k, query_batch=_batch(batch_y, y), x_batch=_batch(batch_x, x))
    return _edges(balls.indices, torch.arange(k, device=x.device) < balls.counts[:, None])


def knn_graph(
    x: Tensor,
    k: int,
    batch: Tensor | None = None,
    loop: bool = False,
    flow: str = "source_to_target",
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    return _graph(knn(x, x, k + (not loop), batch, batch, cosine), loop, flow)


def radius_graph(
    x: Tensor,
    r: float,
    batch: Tensor | None = None,
    loop: bool = False,
    max_num_neighbors: int = 32,
    flow: str = "source_to_target",
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    return _graph(radius(x, x, r, batch, batch, max_num_neighbors + (not loop)), loop, flow)


def fps(
    src: Tensor,
    batch: Tensor | None = None,
    ratio: Tensor | float | None = None,
    random_start: bool = True,
    batch_size: int | None = None,
    ptr: Tensor | list[int] | None = None,
) -> Tensor:
    """The rows that farthest point sampling takes: `ratio` of each sample, rounded up."""
    src = _as_cloud(src)
    if ptr is not None:
        batch = batch_of(torch.as_tensor(ptr, device=src.device)[1:], len(src))
    batch = _batch(batch, src)
    lengths = batch.bincount(minlength=batch_size or 0)
    wanted = (lengths.to(src.dtype if src.element_size() > 2 else torch.float32)) * (
        0.5 if ratio is None else ratio
    )
    order = torch.arange(len(src), device=src.device)
    if random_start:  # turns each sample round, so that a random point comes first
        starts = (lengths.cumsum(0) - lengths)[batch]
        order = starts + (order + torch.randint_like(lengths, 2**31)[batch]) % lengths[batch]
    return order[F.farthest_point_sample(src[order], wanted.ceil().long(), batch=batch)]


def grid_cluster(
    pos: Tensor, size: Tensor, start: Tensor | None = None, end: Tensor | None = None
) -> Tensor:
    """The number of each point's cell. The first axis changes fastest."""
    pos = _as_cloud(pos)
    start = pos.amin(0) if start is None else start
    end = pos.amax(0) if end is None else end
    cells = ((end - start) / size).long() + 1
    strides = torch.cat([cells.new_ones(1), cells[:-1].cumprod(0)])
    return (((pos - start) / size).long() * strides).sum(1)


# They must import: torch_geometric asks for them as soon as it finds this package.
graclus_cluster = unsupported("torch_cluster.graclus_cluster", "install torch-cluster itself")
nearest = unsupported("torch_cluster.nearest", "use knn with k=1")
random_walk = unsupported("torch_cluster.random_walk", "install torch-cluster itself")


def _as_cloud(points: Tensor) -> Tensor:
    return points.detach()[:, None] if points.dim() == 1 else points.detach().flatten(1)


def _batch(batch: Tensor | None, points: Tensor) -> Tensor:
    return points.new_zeros(len(points), dtype=torch.int64) if batch is None else batch


def _edges(rows: Tensor, found: Tensor) -> Tensor:
    queries, slots = found.nonzero(as_tuple=True)
    return torch.stack([queries, rows[queries, slots]])


def _graph(edges: Tensor, loop: bool, flow: str) -> Tensor:
    check_choice("flow", flow, ("source_to_target", "target_to_source"))
    edges = edges if loop else edges[:, edges[0] != edges[1]]
    return edges.flip(0) if flow == "source_to_target" else edges
