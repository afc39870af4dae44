"""`spconv.pytorch.core`: the tensor."""

import enum
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._checks import INTEGERS, as_int, check_not_values_and_indices, check_tensor
from ..._eager import never_compiled
from ..._pending import Pending
from ...geometry import KernelMap, Window
from ...tensor import SparseTensor
from .._coordinates import Coordinates, Form, check_rows
from .._ops import as_native
from .._rows import Frame, Rows
from .._unsupported import refuse

__all__ = ["ConvAlgo", "IndiceData", "SparseConvTensor", "expand_nd"]


class ConvAlgo(enum.Enum):
    """Accepted and ignored."""

    Native = 0
    MaskImplicitGemm = 1
    MaskSplitImplicitGemm = 2


def expand_nd(ndim: int, val: int | Sequence[int]) -> list[int]:
    """One integer for each axis, from one or `ndim`."""
    return per_axis("the value", val, ndim, -(2**31))


def per_axis(name: str, value: Any, ndim: int, lowest: int) -> list[int]:
    if isinstance(value, Tensor | np.ndarray):
        value = value.tolist()
    values = value if isinstance(value, Sequence) else [value] * ndim
    if len(values) != ndim:
        raise ValueError(f"{name} must be one number or {ndim}, got {value!r}")
    return [as_int(name, v, lowest) for v in values]


class IndiceData:
    """What a layer with an `indice_key` leaves for later layers, and `find_indice_pair` returns."""

    def __init__(
        self,
        window: Window,
        is_subm: bool,
        transposed: bool,
        source: tuple[Coordinates, Rows],
        target: tuple[Coordinates, Rows],
    ) -> None:
        self.is_subm = is_subm
        self._window = window
        self._transposed = transposed
        self._source = source
        self._target = target

    indices = property(lambda self: self._source[0].tensor())
    out_indices = property(lambda self: self._target[0].tensor())
    spatial_shape = property(lambda self: list(self._source[1].frame.shape))
    out_spatial_shape = property(lambda self: list(self._target[1].frame.shape))
    ksize = property(lambda self: self._own_axes(self._window.kernel))
    stride = property(lambda self: self._own_axes(self._window.stride))
    padding = property(lambda self: self._own_axes(self._window.padding))
    dilation = property(lambda self: self._own_axes(self._window.dilation))

    @property
    def pair_fwd(self) -> Tensor:
        """int32 `[taps, output rows]`: the input row of each tap, or -1. A copy, like the rest."""
        return _pair_table(self._source[1], self._target[1], self._window, self._transposed)

    @property
    def pair_bwd(self) -> Tensor:
        """int32 `[taps, input rows]`: the output row of each tap, or -1."""
        return _pair_table(self._target[1], self._source[1], self._window, not self._transposed)

    @property
    def indice_pairs(self) -> Tensor:
        """int32 `[2, taps, input rows]`: each tap's input rows and output rows, and then -1."""
        outputs = self.pair_bwd
        inputs = (outputs < 0).byte().argsort(dim=1, stable=True)
        outputs = outputs.gather(1, inputs)
        return torch.stack([inputs.int().where(outputs >= 0, -1), outputs])

    @property
    def indice_pair_num(self) -> Tensor:
        return (self.pair_bwd >= 0).sum(1, dtype=torch.int32)

    def __getitem__(self, place: int) -> Any:
        """spconv 1 kept these five as a tuple."""
        names = ("out_indices", "indices", "indice_pairs", "indice_pair_num", "spatial_shape")
        return getattr(self, names[place])

    def _own_axes(self, values: Sequence[int]) -> list[int]:
        return list(values[: self._source[1].frame.axes])

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("pair_mask", "mask")):
            refuse(f"IndiceData.{name}", "read pair_fwd, pair_bwd or indice_pairs")
        raise AttributeError(f"'IndiceData' object has no attribute {name!r}")


def _pair_table(source: Rows, target: Rows, window: Window, transposed: bool) -> Tensor:
    links = KernelMap(source.voxels.sites, target.voxels.sites, window, transposed)
    rows = links.neighbors().to(target.voxels.device)
    if source.lowest is not None:
        rows = source.lowest.members[:, 0][rows].where(rows >= 0, -1)
    if target.spread is not None:
        rows = rows[target.spread.members[:, 0]]
    return rows.T.to(torch.int32, memory_format=torch.contiguous_format)


class SparseConvTensor:
    """`features` `[N, C]` at `indices` `[N, 1 + ndim]`: the batch, then `spatial_shape`'s axes.

    `indices`, `spatial_shape` and `batch_size` can be assigned or edited in place. They are checked
    when a layer indexes them. The arguments after `indice_dict` are ignored.
    """

    # Nothing reads these, but wrappers copy them from tensor to tensor.
    benchmark = is_quantized = False
    benchmark_record = force_algo = int8_scale = thrust_allocator = _timer = None

    def __init__(
        self,
        features: Tensor,
        indices: Tensor,
        spatial_shape: Sequence[int] | np.ndarray | Tensor,
        batch_size: int,
        grid: Tensor | None = None,
        voxel_num: Tensor | None = None,
        indice_dict: dict[Any, IndiceData] | None = None,
        benchmark: bool = False,
        permanent_thrust_allocator: bool = False,
        enable_timer: bool = False,
        force_algo: ConvAlgo | None = None,
    ) -> None:
        self.spatial_shape = _checked_shape(spatial_shape)
        check_tensor("indices", indices, ("N", 1 + len(self.spatial_shape)), INTEGERS)
        self._features = _checked_features(features)
        self._coordinates = Coordinates.of(indices)
        self.batch_size = batch_size
        self.indice_dict = {} if indice_dict is None else indice_dict
        self.grid = grid
        self.voxel_num = voxel_num

    @property
    def features(self) -> Tensor:
        return self._features

    @features.setter
    def features(self, features: Tensor) -> None:
        raise ValueError("features cannot be assigned: use x = x.replace_feature(features)")

    @property
    def indices(self) -> Tensor:
        return self._coordinates.tensor()

    @indices.setter
    def indices(self, indices: Tensor) -> None:
        self._coordinates = Coordinates.of(indices)

    @property
    def spatial_size(self) -> int:
        return math.prod(map(int, self.spatial_shape))

    def replace_feature(self, feature: Tensor) -> "SparseConvTensor":
        """A tensor with other features that shares the rest."""
        return self._with(feature if type(feature) is Pending else _checked_features(feature))

    def shadow_copy(self) -> "SparseConvTensor":
        return self._with(self._features)

    def select_by_index(self, valid_indices: Tensor) -> "SparseConvTensor":
        """The chosen rows, with an empty `indice_dict`."""
        chosen = (self._features[valid_indices], self.indices[valid_indices])
        return SparseConvTensor(*chosen, self.spatial_shape, self.batch_size)

    def find_indice_pair(self, key: Any) -> IndiceData | None:
        return self.indice_dict.get(key)

    @never_compiled
    def dense(self, channels_first: bool = True) -> Tensor:
        """`[B, C, *spatial_shape]`, or with the channels last."""
        rows = self._rows()
        volume = as_native(self._features, rows).dense().flatten(1 + rows.frame.axes)
        return volume if channels_first else volume.movedim(1, -1).contiguous()

    @classmethod
    def from_dense(cls, x: Tensor) -> "SparseConvTensor":
        """The sites of `[B, *spatial_shape, C]` that have a non-zero channel."""
        present = (x != 0).any(-1)
        return cls(x[present], present.nonzero().int(), x.shape[1:-1], x.shape[0])

    def minus(self) -> "SparseConvTensor":
        return self._with(-self._features)

    def __add__(self, other: "SparseConvTensor | Tensor") -> "SparseConvTensor":
        """Row by row, whatever the other's indices; `functional.sparse_add` goes by voxel."""
        if type(other) is not Pending and not isinstance(other, SparseConvTensor | Tensor):
            return NotImplemented
        added: Any = other
        added = added._features if issubclass(type(other), SparseConvTensor) else added
        return self.replace_feature(self._features + added)

    __radd__ = __add__

    def __repr__(self) -> str:
        return f"SparseConvTensor[shape={self._features.shape}]"

    def __dir__(self) -> Iterable[str]:
        """OpenPCDet calls this after every layer, and `object`'s takes longer than a layer."""
        if type(self) is not SparseConvTensor:
            return super().__dir__()
        return [*_CLASS_NAMES, *self.__dict__]

    def __getstate__(self) -> dict[str, Any]:
        state = {k: v for k, v in vars(self).items() if k not in ("_coordinates", "_features")}
        return {**state, "features": self._features, "indices": self.indices}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            setattr(self, "_features" if name == "features" else name, value)

    def _with(self, features: Tensor) -> "SparseConvTensor":
        out = object.__new__(SparseConvTensor)
        out.__dict__ = own = self.__dict__.copy()
        own["_features"], own["spatial_shape"] = features, [*self.spatial_shape]
        return out

    def _rows(self) -> Rows:
        rows = self._coordinates.current()
        shape, samples = tuple(self.spatial_shape), self.batch_size
        if rows is None or rows.frame.shape != shape or rows.frame.batch_size != samples:
            rows = self._coordinates.rows(self._frame())
        check_rows("features", self._features, rows)
        return rows

    def _frame(self) -> Frame:
        shape = [as_int("spatial_shape", size) for size in _checked_shape(self.spatial_shape)]
        samples = as_int("batch_size", int(self.batch_size))
        return Frame("indices", len(shape), tuple(shape), samples)

    def _unwrapped(self) -> tuple[SparseTensor, Form]:
        return Form(self._on_rows, self._frame()).unwrap(self._features, self._coordinates)

    @classmethod
    def _on_rows(cls, features: Tensor, rows: Rows) -> "SparseConvTensor":
        out = object.__new__(cls)
        out._features, out._coordinates = features, Coordinates(None, rows)
        out.spatial_shape, out.batch_size = list(rows.frame.shape or ()), rows.frame.batch_size or 0
        out.indice_dict, out.grid, out.voxel_num = {}, None, None
        return out


# The name that OpenPCDet looks for comes first.
_CLASS_NAMES = sorted(dir(SparseConvTensor), key=lambda name: name != "replace_feature")


def _checked_shape(shape: Any) -> list[int]:
    check_not_values_and_indices("spatial_shape", shape)
    if not 1 <= len(shape) <= 3:
        advice = "use one, two or three, with no entry for the batch column"
        refuse(f"a spatial_shape of {len(shape)} axes", advice)
    return [int(size) for size in shape]


def _checked_features(features: Tensor) -> Tensor:
    if type(features) is Pending:
        return features
    if not isinstance(features, Tensor):
        raise TypeError(f"features must be a torch.Tensor, got {type(features).__name__}")
    if features.dim() != 2:
        raise ValueError(f"features must have shape [N, C], got {list(features.shape)}")
    if features.is_quantized:
        refuse("a quantized SparseConvTensor", "use float16, bfloat16, float32 or float64")
    return features


def checked_input(x: Any, name: str = "the input") -> SparseConvTensor:
    if not isinstance(x, SparseConvTensor):
        kind = f"{type(x).__module__}.{type(x).__name__}"
        raise TypeError(f"{name} must be a compat.spconv.SparseConvTensor, got {kind}")
    return x
