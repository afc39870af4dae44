"""The tensors, less what each version does in its own way."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from ..._stored import stored_in
from ...tensor import SparseTensor
from .._coordinates import Coordinates, Form, check_rows
from .._rows import Frame, Rows
from .taps import make_ntuple

_Self = TypeVar("_Self", bound="_Movable")
AnyTensor = TypeVar("AnyTensor", bound="TensorBase")


class _Movable:
    """These methods change the tensor and return it."""

    F: Any
    C: Any

    def to(self: _Self, device: torch.device | str | int, non_blocking: bool = True) -> _Self:
        # The host reads CPU coordinates at once, so a copy to it may not be left in flight.
        non_blocking = non_blocking and torch.device(device).type != "cpu"
        self.C = self.C.to(device, non_blocking=non_blocking)
        self.F = self.F.to(device, non_blocking=non_blocking)
        return self

    def cuda(self: _Self) -> _Self:
        self.C, self.F = self.C.cuda(), self.F.cuda()
        return self

    def cpu(self: _Self) -> _Self:
        return self.to("cpu")

    def half(self: _Self) -> _Self:
        self.F = self.F.half()
        return self

    def detach(self: _Self) -> _Self:
        self.F = self.F.detach()
        if self.C.requires_grad:
            self.C = self.C.detach()
        return self


class TensorBase(_Movable):
    _BATCH_COLUMN: ClassVar[int]

    def __init__(self, feats: Any, coords: Any, stride: Any = 1) -> None:
        self.feats = feats
        self._coordinates = Coordinates.of(coords)
        self._stride = make_ntuple(stride, 3)

    @property
    def F(self) -> Any:
        return self.feats

    @F.setter
    def F(self, feats: Any) -> None:
        self.feats = feats

    @property
    def coords(self) -> Any:
        return self._coordinates.tensor()

    @coords.setter
    def coords(self, coords: Any) -> None:
        self._coordinates = Coordinates.of(coords)

    @property
    def stride(self) -> tuple[int, ...]:
        return self._stride

    @stride.setter
    def stride(self, stride: Any) -> None:
        self._stride = make_ntuple(stride, 3)

    C = coords
    s = stride

    def __add__(self: AnyTensor, other: "TensorBase") -> AnyTensor:
        """Row by row, whatever the other's coordinates."""
        if not isinstance(other, TensorBase):
            return NotImplemented
        return self._with(self.feats + other.feats)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={list(self.feats.shape)}, stride={self._stride})"

    def __getstate__(self) -> dict[str, Any]:
        state = {k: v for k, v in vars(self).items() if k not in ("_coordinates", "_stride")}
        return {**state, "coords": self.coords, "stride": self._stride}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            setattr(self, name, value)

    def _with(self: AnyTensor, feats: Any) -> AnyTensor:
        """Other features, with the same coordinates and caches."""
        out = object.__new__(type(self))
        out.__dict__.update(self.__dict__)
        out.feats = feats
        return out

    def _unrelated(self: AnyTensor, feats: Any, coords: Any) -> AnyTensor:
        """A tensor of the same version and stride, with empty caches."""
        raise NotImplementedError

    def _frame(self) -> Frame:
        raise NotImplementedError

    def _rows(self) -> Rows:
        rows = self._coordinates.rows(self._frame())
        check_rows("feats", self.feats, rows)
        return rows

    def _unwrapped(self) -> tuple[SparseTensor, Form]:
        form = Form(self._on_rows, self._frame(), (self._stride,))
        return form.unwrap(self.feats, self._coordinates)

    @classmethod
    def _on_rows(cls: type[AnyTensor], feats: Tensor, rows: Rows, stride: Any) -> AnyTensor:
        out = cls(feats, None, stride)
        out._coordinates = Coordinates(None, rows)
        return out


@stored_in("torchsparse3d.compat.torchsparse")
class PointTensor(_Movable):
    """Features `F` at real positions `C`, with the dicts in which model code caches its queries."""

    def __init__(self, feats: Any, coords: Any, idx_query: Any = None, weights: Any = None) -> None:
        self.F = feats
        self.C = coords
        self.idx_query = {} if idx_query is None else idx_query
        self.weights = {} if weights is None else weights
        self.additional_features: dict[str, Any] = {"idx_query": {}, "counts": {}}

    def __add__(self, other: "PointTensor") -> "PointTensor":
        out = PointTensor(self.F + other.F, self.C, self.idx_query, self.weights)
        out.additional_features = self.additional_features
        return out


def checked_input(x: Any, kind: type[AnyTensor]) -> AnyTensor:
    if not isinstance(x, kind):
        wanted = "torchsparse SparseTensor" if kind is TensorBase else _full_name(kind)
        raise TypeError(f"the input must be a {wanted}, got {_full_name(type(x))}")
    return x


def _full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"


def fapply(input: AnyTensor, fn: Callable[..., Tensor], *args: Any, **kwargs: Any) -> AnyTensor:
    """Applies `fn` to the features. The result shares the coordinates and caches."""
    checked_input(input, TensorBase)
    return input._with(fn(input.feats, *args, **kwargs))


def cat(inputs: Sequence[AnyTensor]) -> AnyTensor:
    """Joins channels row by row. Coordinates and caches are the first tensor's."""
    return inputs[0]._with(torch.cat([checked_input(x, TensorBase).feats for x in inputs], 1))
