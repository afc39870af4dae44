"""Layers between points and voxels."""

from collections.abc import Sequence

from torch import Tensor, nn

from ..._checks import Length3, as_int, check_choice
from ...tensor import SparseTensor
from .. import functional as F
from ..functional._grid import Grid
from ..functional.voxelize import REDUCTIONS, Voxelized


class Voxelize(nn.Module):
    """Merges the points of each voxel.

    Args:
        voxel_size, point_range, reduce, max_points, max_voxels: as for `functional.voxelize`.
    """

    def __init__(
        self,
        voxel_size: Length3,
        *,
        point_range: Sequence[float] | None = None,
        reduce: str = "mean",
        max_points: int | None = None,
        max_voxels: int | None = None,
    ) -> None:
        super().__init__()
        Grid.checked(voxel_size, point_range)
        check_choice("reduce", reduce, REDUCTIONS)
        self.voxel_size = voxel_size
        self.point_range = point_range
        self.reduce = reduce
        self.max_points = None if max_points is None else as_int("max_points", max_points)
        self.max_voxels = None if max_voxels is None else as_int("max_voxels", max_voxels)

    def forward(
        self,
        points: Tensor,
        feats: Tensor,
        batch: Tensor | None = None,
        batch_size: int | None = None,
    ) -> Voxelized:
        """The voxels and each point's row `[P]`, for `points` `[P, 3]` with `feats` `[P, C]`."""
        return F.voxelize(
            points,
            feats,
            self.voxel_size,
            batch=batch,
            batch_size=batch_size,
            point_range=self.point_range,
            reduce=self.reduce,
            max_points=self.max_points,
            max_voxels=self.max_voxels,
        )

    def extra_repr(self) -> str:
        names = ("voxel_size", "point_range", "reduce", "max_points", "max_voxels")
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)


class Devoxelize(nn.Module):
    """Reads a sparse tensor at points.

    Args:
        voxel_size, point_range, mode: as for `functional.devoxelize`.
    """

    def __init__(
        self,
        voxel_size: Length3,
        *,
        point_range: Sequence[float] | None = None,
        mode: str = "trilinear",
    ) -> None:
        super().__init__()
        Grid.checked(voxel_size, point_range)
        check_choice("mode", mode, ("trilinear", "nearest"))
        self.voxel_size = voxel_size
        self.point_range = point_range
        self.mode = mode

    def forward(self, x: SparseTensor, points: Tensor, batch: Tensor | None = None) -> Tensor:
        """x's features `[P, C]` at `points` `[P, 3]`. `batch` `[P]` is each point's sample."""
        return F.devoxelize(
            x, points, self.voxel_size, batch=batch, point_range=self.point_range, mode=self.mode
        )

    def extra_repr(self) -> str:
        return f"voxel_size={self.voxel_size}, point_range={self.point_range}, mode={self.mode!r}"


class SpVoxelize(nn.Module):
    """Averages points' features in their voxels; see `functional.spvoxelize`."""

    def forward(self, feats: Tensor, coords: Tensor, counts: Tensor) -> Tensor:
        """`[M, C]` for `feats` `[P, C]`, their voxel rows `coords` `[P]` and `counts` `[M]`."""
        return F.spvoxelize(feats, coords, counts)


class SpDevoxelize(nn.Module):
    """Each point's weighted sum of voxel rows; see `functional.spdevoxelize`."""

    def forward(self, feats: Tensor, coords: Tensor, weights: Tensor) -> Tensor:
        """`[P, C]` for `feats` `[M, C]`, with voxel rows `coords` and `weights` `[P, 8]`."""
        return F.spdevoxelize(feats, coords, weights)
