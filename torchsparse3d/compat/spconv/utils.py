"""`spconv.pytorch.utils`: the voxeliser."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..._checks import INTEGERS, as_int, check_tensor
from ..._eager import never_compiled
from ...backend.point_to_voxel import point_to_voxel
from ...geometry.coordinate_set import geometry_device
from ...geometry.sites import distinct_sites
from ...nn.functional._links import Links
from .._unsupported import refuse

__all__ = ["PointToVoxel", "gather_features_by_pc_voxel_id"]


class PointToVoxel:
    """Gathers points into voxels, in spconv's float32 arithmetic.

    On every device, voxels come in the order of their first points and keep their earliest points.
    `vsize`, `grid_size` and `coors_range` are in z, y, x order, like the indices.
    """

    def __init__(
        self,
        vsize_xyz: Sequence[float],
        coors_range_xyz: Sequence[float],
        num_point_features: int,
        max_num_voxels: int,
        max_num_points_per_voxel: int,
        device: torch.device | str = "cpu",
    ) -> None:
        size = np.array([float(v) for v in vsize_xyz], np.float32)[::-1]
        corners = np.array([float(v) for v in coors_range_xyz], np.float32)
        self.ndim = len(size)
        if not 1 <= self.ndim <= 3:
            refuse(f"PointToVoxel in {self.ndim} dimensions", "use one, two or three")
        if len(corners) != 2 * self.ndim or not np.isfinite(corners).all():
            raise ValueError(
                f"coors_range_xyz must be {2 * self.ndim} finite numbers, got {coors_range_xyz!r}"
            )
        if not (size > 0).all():
            raise ValueError(f"vsize_xyz must be positive, got {vsize_xyz!r}")
        low, high = corners.reshape(2, -1)[:, ::-1]
        self.grid_size = [math.floor(min(n, 2**31) + 0.5) for n in ((high - low) / size).tolist()]
        if not all(0 < n < 2**31 for n in self.grid_size):
            raise ValueError(
                f"coors_range_xyz {coors_range_xyz!r} must span from 1 to 2^31 voxels of vsize_xyz "
                f"{vsize_xyz!r} on each axis"
            )
        self.vsize = size.tolist()
        self.coors_range = [*low.tolist(), *high.tolist()]
        self.num_point_features = as_int("num_point_features", num_point_features, self.ndim)
        self.max_num_voxels = as_int("max_num_voxels", max_num_voxels)
        self.max_num_points_per_voxel = as_int("max_num_points_per_voxel", max_num_points_per_voxel)
        self.device = torch.device(device)

    def __call__(
        self, pc: Tensor, clear_voxels: bool = True, empty_mean: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        """float32 voxels `[M, P, C]`, int32 indices `[M, ndim]` and int32 counts `[M]`.

        A voxel's unused places hold 0, or with `empty_mean` the mean of its points.
        """
        return self.generate_voxel_with_id(pc, clear_voxels, empty_mean)[:3]

    @never_compiled
    @torch.no_grad()
    def generate_voxel_with_id(
        self, pc: Tensor, clear_voxels: bool = True, empty_mean: bool = False
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Also int64 `[N]`: each point's voxel, even if that was full, or -1."""
        check_tensor("pc", pc, ("N", self.num_point_features))
        if pc.device.type != self.device.type:
            raise ValueError(f"pc is on device {pc.device}, but the voxeliser is for {self.device}")
        points = pc.to(geometry_device(pc.device))
        points = points if points.dtype == torch.float64 else points.float()
        # A tensor, because torch would multiply by the reciprocal of a number.
        grid = points.new_tensor([self.coors_range[: self.ndim], self.vsize, self.grid_size])
        group = _point_to_voxel_by_index if points.is_cuda else point_to_voxel
        voxels, indices, counts, ids = group(
            points, grid, self.max_num_voxels, self.max_num_points_per_voxel
        )
        if empty_mean:
            unused = torch.arange(voxels.shape[1], device=points.device) >= counts[:, None]
            means = voxels.sum(1, keepdim=True) / counts[:, None, None]
            voxels = torch.where(unused[..., None], means, voxels)
        device = pc.device
        return voxels.to(device), indices.to(device), counts.to(device), ids.to(device)


def _point_to_voxel_by_index(
    points: Tensor, grid: Tensor, max_voxels: int, max_points: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`point_to_voxel` for CUDA, through the voxel index."""
    (low, size, shape), axes = grid, grid.shape[1]
    scaled = ((points[:, :axes].flip(1) - low) / size).floor()
    inside = ((scaled >= 0) & (scaled < shape)).all(1)
    cells = points.new_zeros(points.shape[0], 4, dtype=torch.int32)
    cells[:, 0] = inside.int() - 1
    cells[:, 1 : 1 + axes] = scaled.where(inside[:, None], 0)
    sites = distinct_sites(cells)
    sorted_voxel = sites.find(cells)[0].long()
    members, starts = Links(sorted_voxel[:, None], sites.coords.shape[0]).by_column()
    order = members[starts[:-1]].argsort()[:max_voxels]

    counts = starts.diff()[order].clamp(max=max_points)
    places = torch.arange(max_points, device=points.device)
    unused = places >= counts[:, None]
    chosen = members[(starts[order, None] + places).masked_fill(unused, 0)]
    voxels = points[chosen].float().masked_fill(unused[..., None], 0)
    numbers = order.new_full((starts.shape[0],), -1)  # the spare last one serves voxel -1
    numbers[order] = torch.arange(order.shape[0], device=order.device)
    indices = sites.coords[order, 1 : 1 + axes].contiguous()
    return voxels, indices, counts.int(), numbers[sorted_voxel]


def gather_features_by_pc_voxel_id(
    seg_res_features: Tensor, pc_voxel_id: Tensor, invalid_value: float = 0
) -> Tensor:
    """Each point's row of `seg_res_features`, or `invalid_value` where its voxel is -1."""
    check_tensor("pc_voxel_id", pc_voxel_id, ("N",), INTEGERS)
    filler = seg_res_features.new_full((1, *seg_res_features.shape[1:]), invalid_value)
    rows = pc_voxel_id.to(seg_res_features.device, torch.int64) + 1
    return torch.cat([filler, seg_res_features]).index_select(0, rows)
