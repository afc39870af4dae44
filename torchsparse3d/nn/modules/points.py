"""Distances, losses and feature transfer on padded point clouds."""

from torch import Tensor, nn

from ..._checks import as_int, as_real, check_choice
from .. import functional as F
from ..functional.points._clouds import REDUCTIONS
from ..functional.points.chamfer import KINDS
from ..functional.points.grouping import Padded
from ..functional.points.search import Neighbors

__all__ = [
    "KNN",
    "ChamferDistance",
    "ChamferLoss",
    "CosineEmbeddingCriterion",
    "DensityAwareChamferLoss",
    "GatherPoints",
    "PadPoints",
    "ThreeInterpolate",
]


class ChamferDistance(nn.Module):
    """The squared distances `(dist1, dist2)` of `functional.nn_distance`."""

    def forward(
        self, x: Tensor, y: Tensor, x_lengths: Tensor | None = None, y_lengths: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """`[B, N]` and `[B, M]`, for clouds `[B, N, D]` and `[B, M, D]`."""
        nearest = F.nn_distance(x, y, x_lengths=x_lengths, y_lengths=y_lengths)
        return nearest.dist1, nearest.dist2


class ChamferLoss(nn.Module):
    """The chamfer distance of each pair of clouds, reduced over the batch.

    Args:
        kind, reduction: as for `functional.chamfer_distance`.
    """

    def __init__(self, kind: str = "l2", reduction: str = "mean") -> None:
        super().__init__()
        check_choice("kind", kind, KINDS)
        check_choice("reduction", reduction, REDUCTIONS)
        self.kind = kind
        self.reduction = reduction

    def forward(
        self, x: Tensor, y: Tensor, x_lengths: Tensor | None = None, y_lengths: Tensor | None = None
    ) -> Tensor:
        """A scalar, or `[B]` without reduction, for clouds `[B, N, D]` and `[B, M, D]`."""
        return F.chamfer_distance(
            x, y, kind=self.kind, reduction=self.reduction, x_lengths=x_lengths, y_lengths=y_lengths
        )

    def extra_repr(self) -> str:
        return f"kind={self.kind!r}, reduction={self.reduction!r}"


class DensityAwareChamferLoss(nn.Module):
    """The density-aware chamfer distance, which also penalises uneven clouds.

    Args:
        alpha, count_power, reduction: as for `functional.density_aware_chamfer`.
    """

    def __init__(
        self, *, alpha: float = 1000.0, count_power: float = 1.0, reduction: str = "mean"
    ) -> None:
        super().__init__()
        check_choice("reduction", reduction, REDUCTIONS)
        self.alpha = as_real("alpha", alpha, 0)
        self.count_power = as_real("count_power", count_power, 0, 100)
        self.reduction = reduction

    def forward(
        self, x: Tensor, y: Tensor, x_lengths: Tensor | None = None, y_lengths: Tensor | None = None
    ) -> Tensor:
        """A scalar, or `[B]` without reduction, for clouds `[B, N, D]` and `[B, M, D]`."""
        return F.density_aware_chamfer(
            x,
            y,
            alpha=self.alpha,
            count_power=self.count_power,
            reduction=self.reduction,
            x_lengths=x_lengths,
            y_lengths=y_lengths,
        )

    def extra_repr(self) -> str:
        return f"alpha={self.alpha}, count_power={self.count_power}, reduction={self.reduction!r}"


class CosineEmbeddingCriterion(nn.Module):
    """`1 - similarity` where the label is 1, else `max(0, similarity - margin)`.

    Args:
        margin: as for `functional.cosine_embedding_criterion`.
    """

    def __init__(self, margin: float = 0.0) -> None:
        super().__init__()
        self.margin = as_real("margin", margin)

    def forward(self, similarity: Tensor, label: Tensor) -> Tensor:
        """The losses, not reduced, in the shape that `similarity` and `label` share."""
        return F.cosine_embedding_criterion(similarity, label, self.margin)

    def extra_repr(self) -> str:
        return f"margin={self.margin}"


class KNN(nn.Module):
    """The exact nearest points of x for each query; see `functional.knn`.

    Args:
        k: how many.
    """

    def __init__(self, k: int) -> None:
        super().__init__()
        self.k = as_int("k", k)

    def forward(
        self,
        query: Tensor,
        x: Tensor,
        query_lengths: Tensor | None = None,
        x_lengths: Tensor | None = None,
    ) -> Neighbors:
        """Squared distances and indices `[B, Q, k]`, for `query` `[B, Q, D]` and x `[B, N, D]`."""
        return F.knn(query, x, self.k, query_lengths=query_lengths, x_lengths=x_lengths)

    def extra_repr(self) -> str:
        return f"k={self.k}"


class GatherPoints(nn.Module):
    """Picks rows of each cloud; see `functional.gather_points`."""

    def forward(self, x: Tensor, indices: Tensor) -> Tensor:
        """`[B, ..., C]` for x `[B, N, C]` and `indices` `[B, ...]`."""
        return F.gather_points(x, indices)


class PadPoints(nn.Module):
    """Turns a flat list of rows into a zero-padded batch; see `functional.pad_points`."""

    def forward(self, points: Tensor, batch: Tensor, batch_size: int | None = None) -> Padded:
        """`[B, longest, C]` and `[B]`, for `points` `[P, C]` and their samples `batch` `[P]`."""
        return F.pad_points(points, batch, batch_size=batch_size)


class ThreeInterpolate(nn.Module):
    """Interpolates from each query's three nearest points; see `functional.three_interpolate`."""

    def forward(
        self,
        query: Tensor,
        x: Tensor,
        feats: Tensor,
        query_lengths: Tensor | None = None,
        x_lengths: Tensor | None = None,
    ) -> Tensor:
        """`[B, Q, C]` for `query` `[B, Q, D]`, and x `[B, N, D]` with `feats` `[B, N, C]`."""
        return F.three_interpolate(
            query, x, feats, query_lengths=query_lengths, x_lengths=x_lengths
        )
