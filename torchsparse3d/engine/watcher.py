"""The recorder of an optimized model. It sees every torch call of the model's own code.

The row-wise calls below are recorded if they take a pending tensor. Any other call might read what
a recorded step writes, or write what one reads, so the record runs first.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode, handle_torch_function

from .. import _torch
from .._pending import Pending, is_compiling, state
from ..geometry.budget import count_of, on_used_rows
from ..geometry.kernel_map import stream_at
from ..nn.functional.conv import CHANNELS_LAST
from .recorder import Interface, NativeRecorder, Recorder, Report, reports
from .run import Recorded, RowCheck, run
from .second_order import ELU, GELU, LEAKY_RELU, SILU

_Result = TypeVar("_Result")


class Watcher(Recorder, TorchFunctionMode):
    watches_torch = True
    # BatchNorm1d counts a batch before it calls `batch_norm`, whose kernel can do so for free.
    uncounted: Tensor | None = None
    _stream: tuple[int, int] | None = None  # the GPU and the stream of the last program

    def __init__(self, owner: nn.Module) -> None:
        report = reports[owner] = Report([], True)
        super().__init__(report)

    def may_begin(self) -> bool:
        if self._stream is not None:
            self._follow_stream()
        return super().may_begin()

    def call_other(self, call: Callable[[Any, Any], _Result], layer: nn.Module, x: Any) -> _Result:
        return call(layer, x)

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is _declined and args[0] is self:
            return _walk(self, *args)
        if is_compiling() or state.recorder is not self or func in _torch.PASS_THROUGH:
            return func(*args, **kwargs)
        if self.is_open or func is F.batch_norm:  # ours is faster, and can begin a program
            if (rule := _RULES.get(func)) is not None:
                try:
                    if (out := rule(self, *args, **kwargs)) is not None:
                        return out
                except TypeError:  # an unusual argument, which is torch's to take or refuse
                    pass
            self.flush(func)
        if self._stream is not None:
            self._follow_stream()
        state.recorder = None  # torch hides from us the calls that this one makes
        try:
            if func in _ROWWISE and args and args[0].dim() == 2:
                rows, *others = args
                return on_used_rows(
                    lambda used: func(used, *others, **kwargs), rows, count_of(rows)
                )
            return func(*args, **kwargs)
        finally:
            state.recorder = self

    def _run(self, recorded: Recorded, checks: list[RowCheck]) -> None:
        device, _, _, stream = recorded.modes
        self._stream = None if device < 0 else (device, stream)
        counter, self.uncounted = self.uncounted, None
        with _outside_regions():
            run(recorded, checks)
            if counter is not None:
                counter.add_(1)

    def _follow_stream(self) -> None:
        """The model may have made this stream wait for a program's before the program ran."""
        assert self._stream is not None
        index, handle = self._stream
        if _torch.current_stream_handle(index) != handle:
            self._stream, device = None, torch.device("cuda", index)
            torch.cuda.current_stream(device).wait_stream(stream_at(handle, device))


def _outside_regions() -> contextlib.AbstractContextManager[Any]:
    """A program never begins under saved-tensor hooks or `torch.func`, but it may end there."""
    if not _torch.is_in_func() and not _torch.has_saved_tensor_hooks():
        return contextlib.nullcontext()
    stack = contextlib.ExitStack()
    stack.enter_context(_torch.outside_func())
    if _torch.has_saved_tensor_hooks():  # only the innermost ones apply
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(_saved, _unless_edited))
    return stack


def _saved(tensor: Tensor) -> tuple[Tensor, int]:
    return tensor.detach(), _torch.edit_count(tensor)


def _unless_edited(saved: tuple[Tensor, int]) -> Tensor:
    """Autograd leaves this check to the hooks."""
    tensor, edits = saved
    if _torch.edit_count(tensor) != edits:
        raise RuntimeError(
            f"a tensor of shape {list(tensor.shape)} that is needed for gradient computation has "
            "been modified by an inplace operation"
        )
    return tensor


def _unwatched(op: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: _torch.call_without_function_modes(op, *args)


def _add_container_unwatched(watcher: Watcher, *args: Any) -> Any:
    """Watches only the layers that the container calls. A mode's handler runs with it taken off."""
    out = (
        handle_torch_function(_declined, (), watcher, *args)
        if _torch.has_function_mode()
        else _declined
    )
    return _walk(contextlib.nullcontext(), watcher, *args) if out is _declined else out


def _declined(*_: Any) -> Any:
    """What a mode above the watcher calls. Both must then stay on."""
    return _declined


def _walk(
    watching: contextlib.AbstractContextManager[Any],
    watcher: Watcher,
    container: nn.Module,
    kind: int,
    x: Any,
    interface: Interface,
) -> Any:
    def watched(function: Callable[..., Any], *args: Any) -> Any:
        state.recorder = watcher
        with watching:
            out = function(*args)
        state.recorder = None
        return out

    state.recorder = None
    try:
        apply, add = (functools.partial(watched, f) for f in (interface.apply, interface.add))
        own = interface._replace(apply=apply, add=add)
        return NativeRecorder.add_container(watcher, container, kind, x, own)
    finally:
        state.recorder = watcher


if _torch.dlpack_exchange is None:  # the ops then read tensors through calls that we would see
    _READERS = ("convolve", "multiply", "normalize", "normalize_as_torch", "add", "concatenate")
    for _name in (*_READERS, "max_pool", "add_layer", "add_derived"):
        setattr(Watcher, _name, _unwatched(getattr(NativeRecorder, _name)))
    Watcher.add_container = _add_container_unwatched


def _relu(watcher: Watcher, input: Tensor, inplace: bool = False) -> Tensor | None:
    return watcher.relu(input, inplace)


def _relu_in_place(watcher: Watcher, input: Tensor) -> Tensor | None:
    return watcher.relu(input, True)


def _leaky_relu(
    watcher: Watcher, input: Tensor, negative_slope: float = 0.01, inplace: bool = False
) -> Tensor | None:
    return watcher.activate(input, LEAKY_RELU, negative_slope, inplace)


def _elu(
    watcher: Watcher, input: Tensor, alpha: float = 1.0, inplace: bool = False
) -> Tensor | None:
    return watcher.activate(input, ELU, alpha, inplace)


def _silu(watcher: Watcher, input: Tensor, inplace: bool = False) -> Tensor | None:
    return watcher.activate(input, SILU, 1, inplace)


def _gelu(watcher: Watcher, input: Tensor, *, approximate: str = "none") -> Tensor | None:
    return watcher.activate(input, GELU, 1, False) if approximate == "none" else None


def _add(watcher: Watcher, input: Tensor, other: Any) -> Tensor | None:
    return watcher.add(input, other, False)


def _add_in_place(watcher: Watcher, input: Tensor, other: Any) -> Tensor | None:
    if type(other) is not int:
        return watcher.add(input, other, True)
    is_counter = type(input) is Tensor and input.dtype is torch.int64 and input.dim() == 0
    if not is_counter or other != 1 or watcher.uncounted is not None:
        return None
    watcher.uncounted = input
    return input


def _cat(watcher: Watcher, tensors: Any, dim: int = 0) -> Tensor | None:
    is_by_channel = type(dim) is int and dim in (1, -1) and type(tensors) in (list, tuple)
    return watcher.concatenate(tuple(tensors)) if is_by_channel else None


def _dropout(
    _: Watcher, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor | None:
    is_identity = p == 0 or (not training and 0 <= p <= 1)
    return input if is_identity and type(input) is Pending else None


def _linear(
    watcher: Watcher, input: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor | None:
    if type(input) is not Pending or weight.dim() != 2:
        return None
    return watcher.multiply(input, weight, bias, None, CHANNELS_LAST)


def _batch_norm(
    watcher: Watcher,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor | None:
    if input.dim() != 2:
        return None
    counter = None
    if training:  # taken first, or else a program that this op ends would count the batch too
        counter, watcher.uncounted = watcher.uncounted, None
    statistics = (running_mean, running_var, counter, momentum, eps, training)
    out = watcher.normalize_as_torch(input, weight, bias, *statistics)
    if out is None and counter is not None:
        watcher.flush(F.batch_norm)
        counter.add_(1)
    return out


# Their parameters' gradients sum over the rows, so they must not see a captured graph's padding.
_ROWWISE = frozenset((F.linear, F.layer_norm, F.rms_norm, F.group_norm, F.prelu, torch.prelu))

_RULES: dict[Any, Callable[..., Tensor | None]] = {
    **dict.fromkeys((F.relu, torch.relu, Tensor.relu), _relu),
    **dict.fromkeys((torch.relu_, Tensor.relu_), _relu_in_place),
    **dict.fromkeys((torch.add, Tensor.add, Tensor.__add__, Tensor.__radd__), _add),
    **dict.fromkeys((Tensor.add_, Tensor.__iadd__), _add_in_place),
    **dict.fromkeys((torch.cat, torch.concat, torch.concatenate), _cat),
    F.leaky_relu: _leaky_relu,
    F.elu: _elu,
    F.silu: _silu,
    F.gelu: _gelu,
    F.dropout: _dropout,
    F.linear: _linear,
    F.batch_norm: _batch_norm,
}
