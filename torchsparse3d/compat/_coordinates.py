"""Coordinates that model code may edit or replace, over native sets that never change."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from .._eager import is_traced, outside_modes
from .._pending import Pending, unwatched
from .._torch import edit_mark, is_unedited
from ..tensor import SparseTensor, on_voxels
from ._rows import Frame, Rows, index_rows, unchecked_voxels

_is_unedited = unwatched(outside_modes(is_unedited))


class Coordinates:
    """A peer's coordinate tensor and its indexed form. Each is made from the other when needed.

    Sparse tensors that were given the same tensor share one of these, and with it their maps.
    """

    __slots__ = ("__weakref__", "_rows", "_seen", "_tensor")

    def __init__(self, tensor: Any, rows: Rows | None) -> None:
        self._tensor = tensor
        self._rows = rows
        self._seen: Any = -1  # the tensor's version when it was indexed, or a copy of it

    @staticmethod
    def of(tensor: Any) -> "Coordinates":
        known = _BY_TENSOR.get(id(tensor))
        if known is None:
            known = _BY_TENSOR[id(tensor)] = Coordinates(tensor, None)
        return known

    def tensor(self) -> Any:
        if self._tensor is None and self._rows is not None:
            if is_traced():
                return self._rows.shown()
            self._tensor = self._rows.shown()
            self._remember()
            _BY_TENSOR[id(self._tensor)] = self
        return self._tensor

    def current(self) -> Rows | None:
        """The indexed form, unless there is none yet or the tensor has been edited since."""
        tensor = self._tensor
        if tensor is not None and self._rows is not None and not _is_unedited(tensor, self._seen):
            self._rows = None
        return self._rows

    def rows(self, frame: Frame) -> Rows:
        rows = self.current()
        if rows is None or rows.frame != frame:
            rows = self._rows = index_rows(self.tensor(), frame)
            self._remember()
        return rows

    @outside_modes
    def _remember(self) -> None:
        # NumPy edits a CPU tensor without torch's knowledge.
        tensor = self._tensor
        self._seen = tensor.clone() if tensor.is_cpu else edit_mark(tensor)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (self.tensor(),)


# An entry keeps its tensor alive, so the id cannot be reused while it is listed.
_BY_TENSOR: "weakref.WeakValueDictionary[int, Coordinates]" = weakref.WeakValueDictionary()


def _restored(tensor: Any) -> Coordinates:
    return Coordinates.of(tensor)


def showing(rows: Rows, candidate: Coordinates | None = None) -> Coordinates:
    """Coordinates for a layer's output: `candidate`, if it still stands for these rows."""
    if candidate is not None and candidate.current() is rows:
        return candidate
    return Coordinates(None, rows)


def check_rows(name: str, feats: Any, rows: Rows) -> None:
    """Checks that features fit their coordinates, which model code sets one after the other."""
    if type(feats) is Pending and feats._value.sites is rows.voxels.sites and rows.spread is None:
        return
    if not isinstance(feats, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(feats).__name__}")
    if feats.dim() != 2 or feats.shape[0] != rows.count:
        raise ValueError(
            f"{name} must have shape [{rows.count}, C], a row for each row of {rows.frame.name}, "
            f"got {list(feats.shape)}"
        )
    if feats.device != rows.voxels.device:
        raise ValueError(
            f"{name} is on device {feats.device}, but {rows.frame.name} is on {rows.voxels.device}"
        )


class Form(NamedTuple):
    """How `capture` makes a stand-in's tensor from a native one: `make(feats, rows, *options)`."""

    make: Callable[..., Any]
    frame: Frame
    options: tuple[Any, ...] = ()

    @property
    def allows_negative(self) -> bool:
        return self.frame.negative

    def wrap(self, x: SparseTensor) -> object:
        return self.make(x._feats, Rows(x._voxels, self.frame), *self.options)

    def unwrap(self, feats: Any, coordinates: Coordinates) -> "tuple[SparseTensor, Form]":
        """It builds no index, which would wait for the GPU. A replay checks the coordinates."""
        rows = coordinates.current()
        if rows is None or rows.frame != self.frame or rows.spread is not None:
            rows = Rows(unchecked_voxels(coordinates.tensor(), self.frame), self.frame)
        check_rows("the features", feats, rows)
        return on_voxels(feats, rows.voxels), self
