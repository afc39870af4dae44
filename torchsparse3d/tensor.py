"""SparseTensor: one row of features for each voxel of a coordinate set."""

import copy
import dataclasses
import functools
import itertools
import math
import numbers
import operator
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from ._checks import (
    FLOATS,
    INTEGERS,
    Size3,
    Triple,
    as_int,
    as_triple,
    check_fits_in_memory,
    check_same_device,
    check_tensor,
    per_axis,
)
from ._eager import is_compiling
from ._pending import Pending, channels_of
from ._stored import stored_in
from ._torch import register_container
from .geometry import CoordinateSet, Stride
from .geometry.budget import on_used_rows
from .geometry.combine import check_same_level, matching_rows, union
from .geometry.coordinate_set import UNIT, simplified
from .geometry.stored import restored_set, stored_levels

_FORMAT = 1
_HOST = torch.device("cpu")
_FEATURE_DTYPES = (*FLOATS, *INTEGERS, torch.bool)


@dataclasses.dataclass(init=False, eq=False, repr=False)
class _Fields:
    """What DDP and other code that walks dataclasses sees."""

    feats: Any
    coords: Any
    stride: Any
    spatial_shape: Any
    batch_size: Any


class _Overridable(functools.cached_property[Tensor]):
    """A property that gives way to an attribute of its name. Nothing is cached."""

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else self.func(instance)


@stored_in("torchsparse3d")
class SparseTensor(_Fields):
    """Features on a set of voxels.

    Args:
        feats: `[N, C]`.
        coords: `[N, 4]` integers (batch, x, y, z), in units of this tensor's own level. They are
            copied, and the rows stay in the order given.
        stride: the size of a voxel, in voxels of the finest level.
        spatial_shape: bounds the coordinates to `[0, shape)`. Without it they may be negative.
        batch_size: the number of samples, empty ones included. By default, the highest batch
            index plus one.

    Duplicate and out-of-bounds coordinates raise `ValueError` in the first op that indexes them.
    """

    _feats: Tensor
    _voxels: CoordinateSet
    _is_being_rebuilt = False  # a copy whose fields are about to be assigned; see `__deepcopy__`

    def __init__(
        self,
        feats: Tensor,
        coords: Tensor,
        stride: int | Fraction | Sequence[int | Fraction] = 1,
        *,
        spatial_shape: Size3 | None = None,
        batch_size: int | None = None,
    ) -> None:
        if isinstance(coords, Tensor) and (coords.dim() != 2 or coords.shape[1] != 4):
            raise ValueError(
                f"coords must have shape [N, 4], (batch, x, y, z), got {list(coords.shape)}"
            )
        check_tensor("coords", coords, ("N", 4), INTEGERS)
        check_tensor("feats", feats, (coords.shape[0], "C"), _FEATURE_DTYPES)
        check_same_device(feats=feats, coords=coords)
        self._feats = feats
        self._voxels = CoordinateSet.from_coords(
            coords,
            _as_stride(stride),
            None if spatial_shape is None else as_triple("spatial_shape", spatial_shape),
            None if batch_size is None else as_int("batch_size", batch_size, 0),
        )

    @property
    def feats(self) -> Tensor:
        """`[N, C]`. It can be assigned, at the same row count and on the same device."""
        return self._feats

    @feats.setter
    def feats(self, feats: Tensor) -> None:
        if self._is_being_rebuilt:
            self._voxels, self._is_being_rebuilt = self._voxels.to(feats.device), False
            self._feats = self._feats.new_empty(self._voxels.rows, 0, device=feats.device)
        self._feats = self.replace_feats(feats)._feats

    @property
    def coords(self) -> Tensor:
        """int32 `[N, 4]`: (batch, x, y, z). Read-only."""
        return self._voxels.shown_coords()

    @coords.setter
    def coords(self, coords: Tensor) -> None:
        own = self.coords
        if coords is not own:
            self._keep("coords", isinstance(coords, Tensor) and own.to(coords).equal(coords))

    F = feats
    C = coords

    @property
    def stride(self) -> Stride:
        return self._voxels.stride

    @stride.setter
    def stride(self, value: Stride) -> None:
        self._keep("stride", value == self.stride)

    @property
    def spatial_shape(self) -> Triple | None:
        return self._voxels.spatial_shape

    @spatial_shape.setter
    def spatial_shape(self, value: Triple | None) -> None:
        self._keep("spatial_shape", value == self.spatial_shape)

    @property
    def batch_size(self) -> int:
        return self._voxels.batch_size

    @batch_size.setter
    def batch_size(self, value: int) -> None:
        self._keep("batch_size", value == self.batch_size)

    @staticmethod
    def _keep(name: str, is_unchanged: bool) -> None:
        """Code that maps over a dataclass assigns every field, also those that it left alone."""
        if not is_unchanged:
            raise AttributeError(f"{name} cannot be assigned: make a new SparseTensor")

    @_Overridable
    def batch(self) -> Tensor:
        """int64 `[N]`: each row's sample."""
        voxels_of(self).sites.index()
        return self.coords[:, 0].long()

    @_Overridable
    def lengths(self) -> Tensor:
        """int64 `[B]`: each sample's number of rows."""
        voxels = voxels_of(self)
        return voxels.sample_starts(voxels.sample_of_row().sort().values).diff().to(self.device)

    @property
    def device(self) -> torch.device:
        return self._feats.device

    @property
    def dtype(self) -> torch.dtype:
        return self._feats.dtype

    def replace_feats(self, feats: Tensor) -> "SparseTensor":
        """A tensor with other features `[N, C']` on the same voxels, sharing their maps."""
        voxels = voxels_of(self)
        if type(feats) is Pending and feats._value.sites is voxels.sites:
            return on_voxels(feats, voxels)
        check_tensor("feats", feats, (self._feats.shape[0], "C"), _FEATURE_DTYPES)
        check_same_device(coords=self._feats, feats=feats)
        return on_voxels(feats, voxels)

    def to(self, *args: Any, **kwargs: Any) -> "SparseTensor":
        """As `Tensor.to`. A dtype applies to the features; a device moves the voxels too."""
        feats = self._feats.to(*args, **kwargs)
        return on_voxels(feats, voxels_of(self).to(feats.device, kwargs.get("non_blocking", False)))

    def cuda(
        self, device: torch.device | str | int | None = None, non_blocking: bool = False
    ) -> "SparseTensor":
        feats = self._feats.cuda(device, non_blocking)
        return on_voxels(feats, voxels_of(self).to(feats.device, non_blocking))

    def cpu(self) -> "SparseTensor":
        return self.to("cpu")

    def half(self) -> "SparseTensor":
        return self.to(torch.float16)

    def bfloat16(self) -> "SparseTensor":
        return self.to(torch.bfloat16)

    def float(self) -> "SparseTensor":
        return self.to(torch.float32)

    def double(self) -> "SparseTensor":
        return self.to(torch.float64)

    def detach(self) -> "SparseTensor":
        return on_voxels(self._feats.detach(), voxels_of(self))

    def clone(self) -> "SparseTensor":
        """A copy of the features, on the same voxels."""
        return on_voxels(self._feats.clone(), voxels_of(self))

    def unbounded(self) -> "SparseTensor":
        """The same tensor without a `spatial_shape`, so that no layer clips at its border."""
        voxels = voxels_of(self)
        if voxels.spatial_shape is None:
            return self
        level = (voxels.stride, None, voxels.known_batch_size, voxels.parent)
        return on_voxels(self._feats, CoordinateSet(voxels.sites, voxels.device, *level))

    def pin_memory(self) -> "SparseTensor":
        voxels = voxels_of(self)
        pinned = voxels.with_storage(voxels.sites.coords.pin_memory(), voxels.device, voxels.parent)
        return on_voxels(self._feats.pin_memory(), pinned)

    def record_stream(self, stream: torch.cuda.Stream) -> None:
        """As `Tensor.record_stream`, for a tensor made on one stream and used on another."""
        self._feats.record_stream(stream)
        voxels: CoordinateSet | None = voxels_of(self)
        while voxels is not None:
            for tensor in voxels.storage():
                tensor.record_stream(stream)
            voxels = voxels.parent

    def dense(self) -> Tensor:
        """`[B, C, X, Y, Z]`, zero where there is no voxel.

        Without a `spatial_shape` the volume runs from 0 to the highest coordinate.
        """
        voxels = voxels_of(self)
        used = voxels.used_rows() if voxels.spatial_shape else None
        coords = voxels.checked_coords() if used is None else voxels.sites.coords.long()
        shape = voxels.spatial_shape or _enclosing_shape(coords)
        size = (voxels.batch_size, self._feats.shape[1], *shape)
        size_in_bytes = math.prod(size) * self._feats.element_size()
        check_fits_in_memory("dense()", size_in_bytes, self.device)
        batch, x, y, z = coords.unbind(1)
        if used is not None:  # one spare cell takes the padding rows of a captured graph
            channels = batch[:, None] * size[1] + torch.arange(size[1], device=self.device)
            cells = channels * math.prod(shape) + ((x * shape[1] + y) * shape[2] + z)[:, None]
            volume = self._feats.new_zeros(math.prod(size) + 1)
            volume[cells.where(used[:, None], math.prod(size))] = self._feats
            return volume[:-1].view(size)
        volume = self._feats.new_zeros(size)
        volume[batch, :, x, y, z] = self._feats
        return volume

    @staticmethod
    def from_dense(volume: Tensor) -> "SparseTensor":
        """The voxels of `[B, C, X, Y, Z]` that have a non-zero channel, sorted."""
        check_tensor("volume", volume, tuple("BCXYZ"), _FEATURE_DTYPES)
        coords = (volume != 0).any(1).nonzero()
        batch, x, y, z = coords.unbind(1)
        return SparseTensor(
            volume[batch, :, x, y, z],
            coords.int(),
            spatial_shape=volume.shape[2:],
            batch_size=volume.shape[0],
        )

    def unbind(self) -> "tuple[SparseTensor, ...]":
        """One tensor for each sample, with batch index 0 and its rows in their present order."""
        coords = voxels_of(self).checked_coords()
        check_fits_in_memory(f"{self.batch_size:,} tensors", 2048 * self.batch_size, _HOST)
        order = coords[:, 0].argsort(stable=True)
        sizes = torch.bincount(coords[:, 0].cpu(), minlength=self.batch_size).tolist()
        coords = coords[order].int()
        coords[:, 0] = 0
        feats, level = self._feats[order], (self.stride, self.spatial_shape, 1)
        return tuple(
            on_voxels(feats[begin:end], CoordinateSet.from_coords(coords[begin:end], *level))
            for begin, end in itertools.pairwise([0, *itertools.accumulate(sizes)])
        )

    __array_ufunc__ = None  # so that a NumPy number on the left leaves the operation to us

    def __add__(self, other: "Operand") -> "SparseTensor":
        """Adds by coordinate: in this tensor's row order for equal sets, else on their union."""
        if isinstance(other, SparseTensor):
            return _sum(self, other)
        return _elementwise(operator.add, self, other)

    def __sub__(self, other: "Operand") -> "SparseTensor":
        if isinstance(other, SparseTensor):
            return _sum(self, -other)
        return _elementwise(operator.sub, self, other)

    def __mul__(self, other: "Operand") -> "SparseTensor":
        return _elementwise(operator.mul, self, other)

    def __truediv__(self, other: "Operand") -> "SparseTensor":
        return _elementwise(operator.truediv, self, other)

    def __radd__(self, other: "Operand") -> "SparseTensor":
        return self if type(other) is int and other == 0 else self.__add__(other)  # for `sum`

    def __rsub__(self, other: "Operand") -> "SparseTensor":
        return _elementwise(lambda own, left: left - own, self, other)

    __rmul__ = __mul__

    def __rtruediv__(self, other: "Operand") -> "SparseTensor":
        return _elementwise(lambda own, left: left / own, self, other)

    def __neg__(self) -> "SparseTensor":
        return on_voxels(-self._feats, voxels_of(self))

    def __repr__(self) -> str:
        rows, channels = self._feats.shape
        return (
            f"SparseTensor(voxels={rows}, channels={channels}, stride={self.stride}, "
            f"spatial_shape={self.spatial_shape}, batch_size={self._voxels.known_batch_size}, "
            f"dtype={self.dtype}, device={self.device})"
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> "SparseTensor":
        voxels = voxels_of(self)
        if memo.get(id(self.coords)) is self.coords:
            # Lightning maps over a dataclass by copying all but its fields, and assigning those.
            twin = on_voxels(copy.deepcopy(self._feats, memo), voxels)
            twin._is_being_rebuilt = True
        else:
            twin = object.__new__(type(self))
            twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        return {"format": _FORMAT, "feats": self._feats, "levels": stored_levels(voxels_of(self))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] > _FORMAT:
            raise ValueError("this SparseTensor was saved by a newer torchsparse3d: upgrade it")
        voxels = restored_set(state["levels"])
        check_tensor("feats", state["feats"], (voxels.rows, "C"), _FEATURE_DTYPES)
        self._feats = state["feats"]
        self._voxels = voxels.to(self._feats.device)


Operand = SparseTensor | Tensor | float


def _sum(x: SparseTensor, other: SparseTensor) -> SparseTensor:
    a, b = voxels_of(x), voxels_of(other)
    check_same_level(a, b)
    if channels_of(x._feats) != channels_of(other._feats):
        raise ValueError(
            f"cannot add or subtract tensors of {x._feats.shape[1]} and {other._feats.shape[1]} "
            "channels"
        )
    aligned = feats_in_order_of(a, other)
    if aligned is not None:
        return on_voxels(x._feats + aligned, a)
    both = union(a, b)
    dtype = torch.result_type(x._feats, other._feats)
    feats = x._feats.new_zeros(both.rows, x._feats.shape[1], dtype=dtype)
    for part in (x, other):
        feats = feats.index_add(0, both.rows_of(part._voxels.sites.coords), part._feats.to(dtype))
    return on_voxels(feats, both)


def _elementwise(
    operation: Callable[[Tensor, Any], Tensor], x: SparseTensor, other: Operand
) -> SparseTensor:
    voxels, feats = voxels_of(x), x._feats
    if isinstance(other, SparseTensor):
        return on_voxels(operation(feats, _factor_for(x, other)), voxels)
    if not isinstance(other, Tensor):
        is_number = isinstance(other, (int, float, numbers.Real))
        return on_voxels(operation(feats, other), voxels) if is_number else NotImplemented
    sizes = zip(other.shape[::-1], feats.shape[::-1])
    if other.dim() > 2 or any(size not in (1, own) for size, own in sizes):
        raise ValueError(
            f"a tensor of shape {list(other.shape)} does not broadcast to the features' "
            f"{list(feats.shape)}. A value for each voxel is [N, 1], and F.broadcast spreads one "
            "for each sample"
        )
    if other.dim():
        check_same_device(x=feats, other=other)
    if other.requires_grad:
        return on_rows(lambda rows: operation(rows, other), x)
    return x.replace_feats(operation(feats, other))


def _factor_for(x: SparseTensor, other: SparseTensor) -> Tensor:
    check_same_level(x._voxels, voxels_of(other))
    channels = (x._feats.shape[1], other._feats.shape[1])
    if channels[0] != channels[1] and 1 not in channels:
        raise ValueError(f"`*` and `/` need equal channel counts, or one of 1, got {channels}")
    aligned = feats_in_order_of(x._voxels, other)
    if aligned is None:
        raise ValueError("`*` and `/` need tensors that have the same voxels")
    return aligned


def on_rows(layer: Callable[[Tensor], Tensor], x: SparseTensor) -> SparseTensor:
    count = voxels_of(x).sites.count
    if count is None:  # the compiler of torch 2.4 could not pass `super().forward` on
        return x.replace_feats(layer(x.feats))
    return x.replace_feats(on_used_rows(layer, x.feats, count))


def on_voxels(feats: Tensor, voxels: CoordinateSet) -> SparseTensor:
    """The constructor for features that are known to fit."""
    tensor = object.__new__(SparseTensor)
    tensor._feats = feats
    tensor._voxels = voxels
    return tensor


def voxels_of(x: SparseTensor, name: str = "x") -> CoordinateSet:
    """How every op opens a tensor."""
    if not isinstance(x, SparseTensor):
        raise TypeError(f"{name} must be a SparseTensor, got {type(x).__name__}")
    voxels = x._voxels
    if not is_compiling():
        voxels.check_unedited()
        feats = x._feats
        if type(feats) is not Pending and feats.shape[0] != voxels.sites.rows:  # kernels trust it
            raise ValueError(
                f"{name} has {voxels.rows} voxels, but its features were resized in place to "
                f"{list(x._feats.shape)}"
            )
    return voxels


def feats_in_order_of(voxels: CoordinateSet, x: SparseTensor) -> Tensor | None:
    """x's features in the row order of `voxels`, or None if x has other voxels."""
    if x._voxels.sites is voxels.sites:
        return x._feats
    rows = matching_rows(voxels, x._voxels)
    return None if rows is None else x._feats.index_select(0, rows)


def cat(tensors: Sequence[SparseTensor]) -> SparseTensor:
    """Joins the channels of tensors that have the same voxels, in the first one's row order.

    Args:
        tensors: with `[N, C_i]` features, in any row orders.

    Returns:
        A tensor with `[N, sum of C_i]` features.
    """
    if isinstance(tensors, SparseTensor) or len(tensors) == 0:
        raise ValueError("tensors must be a sequence of at least one SparseTensor")
    voxels = voxels_of(tensors[0], "tensors[0]")
    parts = []
    for position, tensor in enumerate(tensors):
        check_same_level(voxels, voxels_of(tensor, f"tensors[{position}]"))
        part = feats_in_order_of(voxels, tensor)
        if part is None:
            raise ValueError(f"tensors[{position}] does not have the same voxels as tensors[0]")
        parts.append(part)
    return on_voxels(torch.cat(parts, 1), voxels)


def _as_stride(stride: Any) -> Stride:
    if type(stride) is int and stride == 1:
        return UNIT
    return simplified(
        [
            s if isinstance(s, Fraction) and s > 0 else as_int("stride", s)
            for s in per_axis("stride", stride)
        ]
    )


def _enclosing_shape(coords: Tensor) -> tuple[int, ...]:
    if coords.shape[0] == 0:
        return (0, 0, 0)
    if coords.min() < 0:
        raise ValueError("dense() needs coordinates that are not negative; shift them first")
    return tuple((coords[:, 1:].amax(0) + 1).tolist())


def _from_leaves(leaves: Iterable[Any], voxels: CoordinateSet) -> SparseTensor:
    (feats,) = leaves
    if isinstance(feats, Tensor) and not is_compiling():  # a tree may hold anything for a while
        check_tensor("feats", feats, (voxels.rows, "C"), _FEATURE_DTYPES)
        voxels = voxels.to(feats.device)
    return on_voxels(feats, voxels)


register_container(SparseTensor, "feats", lambda x: ([x._feats], x._voxels), _from_leaves)
torch.serialization.add_safe_globals([SparseTensor])
