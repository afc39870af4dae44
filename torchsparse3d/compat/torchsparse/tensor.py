"""`torchsparse.tensor`."""

from typing import Any

from torch import Tensor

from ..._checks import as_int, as_triple
from ..._eager import never_compiled
from ...geometry.sites import within_limits
from .._ops import as_native
from .._rows import Frame, Rows
from .._torchsparse.taps import make_ntuple
from .._torchsparse.tensors import PointTensor, TensorBase
from .utils.tensor_cache import TensorCache

__all__ = [
    "PointTensor",
    "SparseTensor",
    "get_allow_negative_coordinates",
    "set_allow_negative_coordinates",
]

FOR_VERSION_14 = (
    "Code for torchsparse 1.4 or 2.0, whose columns are x, y, z, batch, needs "
    'torchsparse3d.compat.install("torchsparse14")'
)

_allow_negative = False


def get_allow_negative_coordinates() -> bool:
    return _allow_negative


def set_allow_negative_coordinates(allow_negative_coordinates: bool) -> None:
    """Without this, or with a `spatial_range`, a negative coordinate raises `ValueError`."""
    global _allow_negative
    _allow_negative = bool(allow_negative_coordinates)


class SparseTensor(TensorBase):
    """`feats` `[N, C]` at `coords` `[N, 4]`: (batch, x, y, z), below `spatial_range` if given.

    Everything can be assigned or edited in place, and is checked when a layer indexes it.
    """

    _BATCH_COLUMN = 0

    def __init__(self, feats: Any, coords: Any, stride: Any = 1, spatial_range: Any = None) -> None:
        super().__init__(feats, coords, stride)
        self.spatial_range = None if spatial_range is None else make_ntuple(spatial_range, 4)
        self._caches = TensorCache()

    @never_compiled
    def dense(self) -> Tensor:
        """`[B, X, Y, Z, C]`."""
        if self.spatial_range is None:
            raise ValueError("dense() needs a spatial_range")
        rows = self._rows()
        voxels = rows.voxels
        # A layer that finds its voxels by division can write past the range that it computes.
        voxels.require_exact_rows("torchsparse's dense()")
        if not within_limits(voxels.sites.index().read_header(), voxels.spatial_shape, None):
            raise ValueError(f"dense() found coords outside the spatial_range {self.spatial_range}")
        return as_native(self.feats, rows).dense().movedim(1, -1).contiguous()

    def __getattr__(self, name: str) -> Any:
        advice = f". {FOR_VERSION_14}" if name in ("cmaps", "kmaps") else ""
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}{advice}")

    def _unrelated(self, feats: Any, coords: Any) -> "SparseTensor":
        return SparseTensor(feats, coords, self.stride)

    @classmethod
    def _on_rows(cls, feats: Tensor, rows: Rows, stride: Any) -> "SparseTensor":
        out = super()._on_rows(feats, rows, stride)
        out.spatial_range = range_of(rows.frame)
        return out

    def _frame(self) -> Frame:
        if self.spatial_range is None:
            return Frame("coords", negative=_allow_negative, swapped=FOR_VERSION_14)
        samples, *shape = make_ntuple(self.spatial_range, 4)
        return Frame(
            "coords", 3, as_triple("spatial_range", shape), as_int("spatial_range", samples)
        )


def range_of(frame: Frame) -> tuple[Any, ...] | None:
    return None if frame.shape is None else (frame.batch_size, *frame.shape)
