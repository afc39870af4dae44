"""`knn_cuda`: Euclidean distances and int64 indices, nearest first, with no gradient."""

from torch import Tensor, nn

from ...nn import functional as F

__version__ = "0.2"
__all__ = ["KNN", "__version__", "knn"]


def knn(ref: Tensor, query: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """`[D, N]` and `[D, Q]` give `[k, Q]`, with or without a leading batch dimension."""
    distances, indices = _nearest(ref.mT, query.mT, k)
    return distances.mT.contiguous(), indices.mT.contiguous()


def _nearest(ref: Tensor, query: Tensor, k: int) -> tuple[Tensor, Tensor]:
    if k > ref.shape[-2]:
        raise ValueError(f"k is {k}, but ref has {ref.shape[-2]} points; check transpose_mode")
    squares, indices = F.knn(query.detach().float(), ref.detach().float(), k)
    return squares.sqrt(), indices.clamp(min=0)


class KNN(nn.Module):
    """`[B, D, N]` and `[B, D, Q]` give `[B, k, Q]`. With `transpose_mode`, points come first."""

    def __init__(self, k: int, transpose_mode: bool = False) -> None:
        super().__init__()
        self.k, self.transpose_mode = k, transpose_mode

    def forward(self, ref: Tensor, query: Tensor) -> tuple[Tensor, Tensor]:
        return (_nearest if self.transpose_mode else knn)(ref, query, self.k)
