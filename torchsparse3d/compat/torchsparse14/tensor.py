"""`torchsparse.tensor`."""

from typing import Any

from ..._checks import as_triple
from .._rows import Frame
from .._torchsparse.tensors import PointTensor, TensorBase

__all__ = ["PointTensor", "SparseTensor"]

FOR_VERSION_21 = (
    "Code for torchsparse 2.1, whose columns are batch, x, y, z, needs "
    'torchsparse3d.compat.install("torchsparse")'
)


class SparseTensor(TensorBase):
    """`feats` `[N, C]` at `coords` `[N, 4]`: (x, y, z, batch), in multiples of `stride`.

    Everything can be assigned or edited in place, and is checked when a layer indexes it.
    """

    _BATCH_COLUMN = 3

    def __init__(self, feats: Any, coords: Any, stride: Any = 1) -> None:
        super().__init__(feats, coords, stride)
        self.cmaps: dict[Any, Any] = {}
        self.kmaps: dict[Any, Any] = {}

    def _unrelated(self, feats: Any, coords: Any) -> "SparseTensor":
        return SparseTensor(feats, coords, self.stride)

    def _frame(self) -> Frame:
        unit = as_triple("stride", self.stride)
        return Frame("coords", batch_last=True, unit=unit, negative=True, swapped=FOR_VERSION_21)
