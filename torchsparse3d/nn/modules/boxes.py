"""Layers on boxes and RoIs."""

from torch import Tensor, nn

from .. import functional as F

__all__ = ["BoxIoU3d", "BoxIoUBEV"]


class _BoxIoU(nn.Module):
    def __init__(self, *, paired: bool = False) -> None:
        super().__init__()
        self.paired = paired

    def extra_repr(self) -> str:
        return f"paired={self.paired}"


class BoxIoUBEV(_BoxIoU):
    """See `functional.box_iou_bev`."""

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return F.box_iou_bev(a, b, paired=self.paired)


class BoxIoU3d(_BoxIoU):
    """See `functional.box_iou3d`."""

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return F.box_iou3d(a, b, paired=self.paired)
