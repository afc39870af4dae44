"""Features that are recorded but not computed yet, and how an op finds the recorder.

The recorder is in `engine`. This much of it lies below the ops, which hand their work to it.
"""

import functools
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, cast

import torch
from torch import Tensor

from ._torch import call_without_function_modes, map_leaves

if TYPE_CHECKING:
    from .engine.recorder import Recorder

_Function = TypeVar("_Function", bound=Callable[..., Any])


class _ThreadState(threading.local):
    recorder: "Recorder | None" = None


state = _ThreadState()
is_compiling = torch.compiler.is_dynamo_compiling  # no other tracer comes near a recorder


def current_recorder() -> "Recorder | None":
    return None if is_compiling() else state.recorder


def unwatched(function: _Function) -> _Function:
    """For a function that changes no tensor. Its torch calls then leave the record pending."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or (recorder := state.recorder) is None or not recorder.watches_torch:
            return function(*args, **kwargs)
        bound = functools.partial(function, **kwargs) if kwargs else function
        return call_without_function_modes(bound, *args)

    return cast(_Function, call)


class Value(Protocol):
    """What the recorder knows of pending features."""

    recorder: "Recorder"
    generation: int  # which of its programs makes them
    rows: int | None  # None while their sites are pending too
    channels: int
    dtype: torch.dtype
    sites: Any  # a geometry.Sites, or None if they are unknown
    device: int  # the GPU, or -1


class _HidesItsBases(type(Tensor)):  # type: ignore[misc]
    def mro(cls) -> list[type]:
        return [cls, object] if "_is_hidden" in vars(cls) else super().mro()


class _AnyTensor(Tensor):
    """`isinstance` ignores a `__class__` that is the object's own type, so it gets this one."""


class Pending(Tensor, metaclass=_HidesItsBases):
    """An empty tensor that turns into the real one, in place, as soon as anything looks at it.

    It has a tensor's memory layout but inherits nothing. So every attribute that is not defined
    here goes through `__getattr__`, and `isinstance` through `__class__`. That is how compiled code
    and `autograd.Function.apply` ask for a tensor, and no `__torch_function__` would see them.
    """

    _value: Value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        computed(self, "isinstance(..., Tensor)")
        return _AnyTensor

    def __getattr__(self, name: str) -> Any:
        return getattr(computed(self, f"Tensor.{name}"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(computed(self, f"Tensor.{name}"), name, value)

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        map_leaves(lambda leaf: computed(leaf, func), (args, kwargs))
        return func(*args, **(kwargs or {}))

    ndim: Any = 2
    dtype: Any = property(lambda self: self._value.dtype)
    is_cuda: Any = property(lambda self: self._value.device >= 0)
    is_cpu: Any = property(lambda self: self._value.device < 0)
    device: Any = property(lambda self: _device_numbered(self._value.device))

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        value = self._value
        if value.rows is None:
            return computed(self, "the number of rows").shape
        return torch.Size((value.rows, value.channels))

    def size(self, dim: int | None = None) -> Any:
        if dim in (1, -1):
            return self._value.channels
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return 2

    def contiguous(self, *_: Any, **__: Any) -> Tensor:
        return self

    def __add__(self, other: Any) -> Any:
        out = self._value.recorder.add(self, other, False) if _is_recording(self) else None
        return computed(self, "a sum") + other if out is None else out

    def __iadd__(self, other: Any) -> Any:
        out = self._value.recorder.add(self, other, True) if _is_recording(self) else None
        return computed(self, "a sum").__iadd__(other) if out is None else out

    def relu(self) -> Tensor:
        return torch.relu(self)

    def relu_(self) -> Tensor:
        return torch.relu_(self)


def _device_numbered(index: int) -> torch.device:
    return torch.device("cpu") if index < 0 else torch.device("cuda", index)


def _is_recording(pending: Pending) -> bool:
    return pending._value.recorder is state.recorder


def _forwarding(name: str) -> Callable[..., Any]:
    def method(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        return function(computed(self, function), *args, **kwargs)

    function = getattr(Tensor, name)
    return method


# Python looks for an operator on the type alone.
_BINARY = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
_OTHERS = (
    "eq ne lt le gt ge neg pos abs invert bool int float complex index len iter reversed contains "
    "getitem setitem delitem repr format dir reduce_ex deepcopy array dlpack dlpack_device"
)
for _name in (
    *(f"__{side}{name}__" for name in _BINARY.split() for side in ("", "r", "i")),
    *(f"__{name}__" for name in _OTHERS.split()),
):
    if hasattr(Tensor, _name) and _name not in vars(Pending):
        setattr(Pending, _name, _forwarding(_name))
Pending.__hash__ = lambda self: id(self)  # type: ignore[method-assign]
Pending._is_hidden = True
Pending.__bases__ = Pending.__bases__  # asks for the `mro` again
_set_class = vars(object)["__class__"].__set__


def fulfil(pending: Any, result: Tensor) -> Tensor:
    _set_class(pending, Tensor)
    del pending._value
    pending.data = result
    return pending


def computed(tensor: Any, reason: object) -> Any:
    """Its argument, after running the program that it waits for, if any."""
    if type(tensor) is Pending:
        try:
            value = object.__getattribute__(tensor, "_value")
        except AttributeError:  # another thread has just run it
            return tensor
        value.recorder.finish(value.generation, reason)
    return tensor


def channels_of(feats: Tensor) -> int:
    """`feats.shape[1]`, which does not need the number of rows."""
    return feats._value.channels if type(feats) is Pending else feats.shape[1]
