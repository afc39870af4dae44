"""The voxel grid that `voxel_size` and `point_range` describe."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._checks import INTEGERS, Length3, Triple, as_lengths, check_same_device, check_tensor
from ..._eager import is_captured
from ...backend.point_cells import BAD_BATCH, TOO_FAR, point_cells
from ...geometry.coordinate_set import geometry_device


class Grid(NamedTuple):
    size: tuple[float, ...]
    low: tuple[float, ...] = (0.0, 0.0, 0.0)
    high: tuple[float, ...] = (0.0, 0.0, 0.0)
    shape: Triple | None = None

    @staticmethod
    def checked(voxel_size: Length3, point_range: Sequence[float] | None) -> "Grid":
        size = as_lengths("voxel_size", voxel_size)
        if point_range is None:
            return Grid(size)
        try:
            corners = tuple(map(float, point_range))
        except (TypeError, ValueError):
            raise TypeError(f"point_range must be six numbers, got {point_range!r}") from None
        low, high = corners[:3], corners[3:]
        if len(corners) != 6 or not all(-math.inf < a < b < math.inf for a, b in zip(low, high)):
            raise ValueError(
                "point_range must be (x0, y0, z0, x1, y1, z1), finite and with each low corner "
                f"below its high one, got {point_range!r}"
            )
        extents = [(b - a) / step for a, b, step in zip(low, high, size)]
        if max(extents) >= 2**31 - 1:
            raise ValueError(f"point_range spans over 2^31 voxels of voxel_size {voxel_size!r}")
        x, y, z = (max(math.ceil(extent - 1e-4), 1) for extent in extents)
        return Grid(size, low, high, (x, y, z))

    def cells(
        self, points: Tensor, batch: Tensor | None, samples: int, *, drop_far: bool = False
    ) -> Tensor:
        """int32 `[P, 4]`, where geometry is kept. A point with no voxel has a negative batch."""
        home = geometry_device(points.device)
        cells = point_cells(
            points.to(home),
            None if batch is None else batch.to(home),
            samples,
            self.low + self.high + self.size,
            self.shape or (0, 0, 0),
        )
        can_fail = batch is not None or not (drop_far or self.shape)
        if not can_fail or cells.shape[0] == 0:
            return cells
        worst = int(cells[:, 0].min())
        if batch is not None and worst == BAD_BATCH:
            point = int((cells[:, 0] == worst).nonzero()[0])
            raise ValueError(f"batch[{point}] is {int(batch[point])}, outside batch size {samples}")
        if worst == TOO_FAR and not drop_far:
            point = int((cells[:, 0] == worst).nonzero()[0])
            raise ValueError(
                f"points[{point}] = {points[point].tolist()} is over 2^31 voxels of size "
                f"{self.size} from the origin; give a point_range"
            )
        return cells


def check_points(points: Tensor, batch: Tensor | None) -> None:
    check_tensor("points", points, ("P", 3))
    if batch is not None:
        check_tensor("batch", batch, (points.shape[0],), INTEGERS)
        check_same_device(points=points, batch=batch)


def constant(values: Sequence[float], like: Tensor) -> Tensor:
    """`like.new_tensor(values)`, which would wait for the GPU and could not be captured."""
    if is_captured(like):
        return torch.stack([like.new_full((), value) for value in values])
    on_host = torch.tensor(values, dtype=like.dtype, device="cpu")
    return on_host.to(like.device, non_blocking=like.is_cuda)


def corner_weights(position: Tensor) -> Tensor:
    """`[P, 8]`: the trilinear weight of corner `4 * dx + 2 * dy + dz` of each position's cell."""
    upper = position - position.floor()
    sides = torch.stack([1 - upper, upper], 2)
    x, y, z = sides[:, 0], sides[:, 1], sides[:, 2]
    return (x[:, :, None, None] * y[:, None, :, None] * z[:, None, None, :]).flatten(1)


def int32_queries(coords: Tensor) -> Tensor:
    """Integer `[Q, 4]` as contiguous int32; rows that do not fit get batch -1 and match nothing."""
    coords = coords.to(geometry_device(coords.device))
    queries = coords.to(torch.int32, memory_format=torch.contiguous_format, copy=True)
    if coords.dtype == torch.int64:
        queries[:, 0].masked_fill_((queries != coords).any(1), -1)
    return queries
