"""Layers on boxes and RoIs."""

from typing import Any

from torch import Tensor, nn

from ..._checks import Length3, Size3
from ...tensor import SparseTensor
from .. import functional as F
from .roi_grid_pool import RoIGridPool

__all__ = [
    "BoxCorners",
    "BoxIoU3d",
    "BoxIoUBEV",
    "DecodeBoxes",
    "EncodeBoxes",
    "RoIAlign3d",
    "RoIAwarePool3d",
    "RoIGridPoints",
    "RoIGridPool",
    "RoIPointPool3d",
    "RoIPool3d",
]


class BoxCorners(nn.Module):
    """The corners of rotated boxes; see `functional.box_corners`."""

    def forward(self, boxes: Tensor) -> Tensor:
        """`[..., 8, 3]` for `boxes` `[..., 7]`."""
        return F.box_corners(boxes)


class RoIGridPoints(nn.Module):
    """The centres of a grid of equal cells in each box.

    Args:
        grid_size: as for `functional.roi_grid_points`.
    """

    def __init__(self, grid_size: Size3 = 6) -> None:
        super().__init__()
        self.grid_size = grid_size

    def forward(self, boxes: Tensor) -> Tensor:
        """`[R, gx, gy, gz, 3]` for `boxes` `[R, 7]`."""
        return F.roi_grid_points(boxes, self.grid_size)

    def extra_repr(self) -> str:
        return f"grid_size={self.grid_size}"


class EncodeBoxes(nn.Module):
    """The residuals of boxes against anchors; see `functional.encode_boxes`."""

    def forward(self, boxes: Tensor, anchors: Tensor) -> Tensor:
        """Residuals `[..., 7]` for `boxes` and `anchors` `[..., 7]`."""
        return F.encode_boxes(boxes, anchors)


class DecodeBoxes(nn.Module):
    """The inverse of `EncodeBoxes`; see `functional.decode_boxes`."""

    def forward(self, residuals: Tensor, anchors: Tensor) -> Tensor:
        """Boxes `[..., 7]` for `residuals` and `anchors` `[..., 7]`."""
        return F.decode_boxes(residuals, anchors)


class _BoxIoU(nn.Module):
    def __init__(self, *, paired: bool = False) -> None:
        super().__init__()
        self.paired = paired

    def extra_repr(self) -> str:
        return f"paired={self.paired}"


class BoxIoUBEV(_BoxIoU):
    """The IoU of boxes' footprints.

    Args:
        paired: as for `functional.box_iou_bev`.
    """

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        """`[A, B]`, or if paired `[A]`, for boxes `a` `[A, 7]` and `b` `[B, 7]`."""
        return F.box_iou_bev(a, b, paired=self.paired)


class BoxIoU3d(_BoxIoU):
    """The IoU of boxes' volumes.

    Args:
        paired: as for `functional.box_iou3d`.
    """

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        """`[A, B]`, or if paired `[A]`, for boxes `a` `[A, 7]` and `b` `[B, 7]`."""
        return F.box_iou3d(a, b, paired=self.paired)


class RoIPool3d(nn.Module):
    """The maximum in each bin of axis-aligned RoIs.

    Args:
        output_size, spatial_scale: as for `functional.roi_pool3d`.
    """

    def __init__(self, output_size: Size3, spatial_scale: Length3 = 1.0) -> None:
        super().__init__()
        self.output_size = output_size
        self.spatial_scale = spatial_scale

    def forward(self, input: Tensor | SparseTensor, rois: Tensor) -> Tensor:
        """`[K, C, P0, P1, P2]` for a dense or sparse `input` and `rois` `[K, 7]`."""
        return F.roi_pool3d(input, rois, self.output_size, self.spatial_scale)

    def extra_repr(self) -> str:
        return f"output_size={self.output_size}, spatial_scale={self.spatial_scale}"


class RoIAlign3d(nn.Module):
    """The mean of trilinear samples in each bin of axis-aligned RoIs.

    Args:
        output_size, spatial_scale, sampling_ratio, aligned: as for `functional.roi_align3d`.
    """

    def __init__(
        self,
        output_size: Size3,
        spatial_scale: Length3 = 1.0,
        sampling_ratio: int = -1,
        aligned: bool = True,
    ) -> None:
        super().__init__()
        self.output_size = output_size
        self.spatial_scale = spatial_scale
        self.sampling_ratio = sampling_ratio
        self.aligned = aligned

    def forward(self, input: Tensor | SparseTensor, rois: Tensor) -> Tensor:
        """`[K, C, P0, P1, P2]` for a dense or sparse `input` and `rois` `[K, 7]`."""
        return F.roi_align3d(
            input, rois, self.output_size, self.spatial_scale, self.sampling_ratio, self.aligned
        )

    def extra_repr(self) -> str:
        return (
            f"output_size={self.output_size}, spatial_scale={self.spatial_scale}, "
            f"sampling_ratio={self.sampling_ratio}, aligned={self.aligned}"
        )


class RoIAwarePool3d(nn.Module):
    """Pools point features into a grid of bins in each box's own axes.

    Args:
        output_size, mode, sparse: as for `functional.roiaware_pool3d`.
    """

    def __init__(self, output_size: Size3, *, mode: str = "max", sparse: bool = False) -> None:
        super().__init__()
        self.output_size = output_size
        self.mode = mode
        self.sparse = sparse

    def forward(
        self,
        points: Tensor,
        feats: Tensor,
        boxes: Tensor,
        *,
        point_batch: Tensor | None = None,
        box_batch: Tensor | None = None,
    ) -> Any:
        """`[R, C, ox, oy, oz]`, or a `SparseTensor`, from `[P, 3]`, `[P, C]` and `[R, 7]`."""
        return F.roiaware_pool3d(
            points,
            feats,
            boxes,
            self.output_size,
            mode=self.mode,
            point_batch=point_batch,
            box_batch=box_batch,
            sparse=self.sparse,
        )

    def extra_repr(self) -> str:
        return f"output_size={self.output_size}, mode={self.mode!r}, sparse={self.sparse}"


class RoIPointPool3d(nn.Module):
    """Gathers the first `num_points` points in each box.

    Args:
        num_points, extra_width: as for `functional.roipoint_pool3d`.
    """

    def __init__(self, num_points: int = 512, *, extra_width: Length3 = 0.0) -> None:
        super().__init__()
        self.num_points = num_points
        self.extra_width = extra_width

    def forward(
        self,
        points: Tensor,
        feats: Tensor,
        boxes: Tensor,
        *,
        point_batch: Tensor | None = None,
        box_batch: Tensor | None = None,
    ) -> F.RoIPoints:
        """`functional.RoIPoints`, from `[P, 3]`, `[P, C]` and `[R, 7]`."""
        return F.roipoint_pool3d(
            points,
            feats,
            boxes,
            self.num_points,
            extra_width=self.extra_width,
            point_batch=point_batch,
            box_batch=box_batch,
        )

    def extra_repr(self) -> str:
        return f"num_points={self.num_points}, extra_width={self.extra_width}"
