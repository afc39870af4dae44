"""From voxels back to points and positions."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._checks import (
    FLOATS,
    INTEGERS,
    Length3,
    check_choice,
    check_same_device,
    check_tensor,
    too_far_for_float32,
)
from ..._eager import is_captured, is_compiling, never_compiled
from ...geometry import POINTWISE, CoordinateSet
from ...tensor import SparseTensor, voxels_of
from ._grid import Grid, check_points, constant, corner_weights, int32_queries
from ._links import Links

_CORNERS = POINTWISE._replace(kernel=(2, 2, 2))


@never_compiled
def devoxelize(
    x: SparseTensor,
    points: Tensor,
    voxel_size: Length3,
    *,
    batch: Tensor | None = None,
    point_range: Sequence[float] | None = None,
    mode: str = "trilinear",
) -> Tensor:
    """Reads x at points. Values sit at `voxel_centers`, and only the features get gradients.

    Args:
        points: `[P, 3]`.
        voxel_size, point_range: those of stride 1.
        batch: `[P]`, each point's sample.
        mode: "trilinear" renormalises its weights over the voxels that exist, and "nearest" reads
            the voxel that holds the point.

    Returns:
        `[P, C]`. A point with nothing to read gets 0.
    """
    voxels = voxels_of(x)
    voxels.require_exact_rows("devoxelize")
    check_tensor("x.feats", x.feats, ("N", "C"))
    check_points(points, batch)
    check_same_device(x=x.feats, points=points)
    check_choice("mode", mode, ("trilinear", "nearest"))
    if batch is None and voxels.batch_size > 1:
        raise ValueError(f"x has {voxels.batch_size} samples, so batch must give each point's")
    grid = Grid.checked(voxel_size, point_range)
    if mode == "nearest":
        return _nearest_links(voxels, points, batch, grid).gather(x.feats)
    return interpolation_links(voxels, points, batch, grid).gather(x.feats)


def voxel_centers(
    x: SparseTensor,
    voxel_size: Length3,
    *,
    point_range: Sequence[float] | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Each voxel's centre: `low corner + (coords + 0.5) * stride * voxel_size`, in float64.

    Args:
        voxel_size, point_range: those of stride 1.
        dtype: required where float32 would move centres by a hundredth of a voxel, as in survey
            coordinates. Compiled or captured code cannot read the coordinates, and checks this only
            from `point_range`.

    Returns:
        `[N, 3]`, float32 unless the features are float64 or `dtype` says otherwise.
    """
    voxels = voxels_of(x)
    grid = Grid.checked(voxel_size, point_range)
    cells = voxels.sites.coords[:, 1:].double()
    size, low = constant(_level_size(grid, voxels) + grid.low, cells).view(2, 3)
    centers = (cells + 0.5) * size + low
    if dtype is None and x.dtype != torch.float64:
        _check_float32_resolves(centers, grid, voxels)
    dtype = dtype or (x.dtype if x.dtype == torch.float64 else torch.float32)
    if dtype not in FLOATS:
        raise TypeError(f"dtype must be a floating-point dtype, got {dtype}")
    return centers.to(dtype).to(x.device)


def _check_float32_resolves(centers: Tensor, grid: Grid, voxels: CoordinateSet) -> None:
    if grid.shape is not None:
        reach = [max(-low, high) for low, high in zip(grid.low, grid.high)]
    elif is_compiling() or voxels.sites.count is not None or is_captured(centers):
        return  # the host cannot read them
    else:
        reach = centers.abs().amax(0).tolist() if voxels.rows else []
    for far, size in zip(reach, _level_size(grid, voxels)):
        if too_far_for_float32(far, size):
            raise ValueError(
                f"float32 cannot place voxels of size {size:g} at {far:,.0f} from the origin: pass "
                "dtype=torch.float64, or subtract an origin from the points"
            )


def lookup(x: SparseTensor, coords: Tensor) -> Tensor:
    """Finds voxels by their coordinates.

    Args:
        coords: `[Q, 4]` integers: batch, x, y, z.

    Returns:
        int64 `[Q]`: the row of x that holds each, or -1.

    Example:
        >>> x = ts3.SparseTensor(torch.ones(2, 1), torch.tensor([[0, 0, 0, 0], [0, 1, 0, 0]]))
        >>> F.lookup(x, torch.tensor([[0, 1, 0, 0], [0, 5, 5, 5]])).tolist()
        [1, -1]
    """
    voxels = voxels_of(x)
    check_tensor("coords", coords, ("Q", 4), INTEGERS)
    check_same_device(x=x.feats, coords=coords)
    return voxels.rows_of(int32_queries(coords))


def _nearest_links(
    voxels: CoordinateSet, points: Tensor, batch: Tensor | None, grid: Grid
) -> Links:
    # Dividing the cells of stride 1 puts a point on a face in the voxel that voxelize chose.
    parts = [s.denominator for s in voxels.stride]
    fine = grid._replace(size=tuple(size / part for size, part in zip(grid.size, parts)))
    if grid.shape is not None:
        x, y, z = (min(extent * part, 2**31 - 1) for extent, part in zip(grid.shape, parts))
        fine = fine._replace(shape=(x, y, z))
    cells = fine.cells(points, batch, max(voxels.batch_size, 1), drop_far=True)
    wide = cells.long()  # a stride may be past int32
    cells = (wide // constant([1, *(s.numerator for s in voxels.stride)], wide)).int()
    return Links(voxels.rows_of(cells)[:, None], voxels.rows)


def interpolation_links(
    voxels: CoordinateSet, points: Tensor, batch: Tensor | None, grid: Grid
) -> Links:
    wide = points.detach().to(voxels.sites.coords.device).double()
    size, low = constant(_level_size(grid, voxels) + grid.low, wide).view(2, 3)
    position = (wide - low) / size - 0.5
    corner = Grid((1.0, 1.0, 1.0)).cells(position, batch, max(voxels.batch_size, 1), drop_far=True)
    return trilinear_links(voxels, position, corner)


def trilinear_links(voxels: CoordinateSet, position: Tensor, corner: Tensor) -> Links:
    """`position` is float64 `[P, 3]`, with voxel centres at whole numbers; `corner` is its floor,
    as int32 (batch, x, y, z). Both are where the geometry is kept."""
    rows = voxels.sites.find(corner, _CORNERS).t().long().contiguous()
    weights = corner_weights(position)
    used = (rows >= 0) & (weights > 0)
    weights = torch.where(used, weights, 0)
    weights = torch.where(used, weights / weights.sum(1, keepdim=True), 0)
    return Links(
        rows.masked_fill(~used, -1).to(voxels.device), voxels.rows, weights.to(voxels.device)
    )


def _level_size(grid: Grid, voxels: CoordinateSet) -> tuple[float, ...]:
    return tuple(size * float(stride) for size, stride in zip(grid.size, voxels.stride))
