"""Records a model's own `BatchNorm1d` and `ReLU` modules without running their Python.

Left alone they reach the watcher through a dozen frames, which take longer than all the rest of
recording. The layers are changed only while an optimized model runs.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from .._pending import Pending, current_recorder
from .._torch import CALL_OVERRIDE, call_without_override
from .watcher import Watcher, record_batch_norm

_Record = Callable[[Watcher, dict[str, Any], Tensor], Tensor | None]
_Shortcuts = list[tuple[dict[str, Any], Callable[..., Any]]]  # with each layer's attributes

# Layers that are added later take the long way.
_KNOWN: "weakref.WeakKeyDictionary[nn.Module, _Shortcuts]" = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def shortcuts_in(model: nn.Module) -> Iterator[None]:
    if (shortcuts := _KNOWN.get(model)) is None:
        shortcuts = [(vars(layer), functools.partial(_call, layer)) for layer in _layers_of(model)]
        _KNOWN[model] = shortcuts
    for attributes, call in shortcuts:
        attributes.setdefault(CALL_OVERRIDE, call)  # a compiled layer has its own
    try:
        yield
    finally:
        for attributes, call in shortcuts:
            if attributes.get(CALL_OVERRIDE) is call:
                attributes.pop(CALL_OVERRIDE, None)


def _layers_of(module: nn.Module) -> Iterator[nn.Module]:
    """Our own modules record their layers themselves. DataParallel would copy a shortcut."""
    is_ours = type(module).__module__.startswith("torchsparse3d.")
    for child in () if isinstance(module, nn.DataParallel) else module.children():
        if type(child) in _RECORDS and not is_ours:
            yield child
        yield from _layers_of(child)


def _call(layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    watcher = current_recorder()
    if type(watcher) is Watcher and len(args) == 1 and type(args[0]) is Pending and not kwargs:
        record = _RECORDS.get(type(layer))
        if record and watcher.may_skip(layer):
            out = record(watcher, layer.__dict__, args[0])
            if out is not None:
                return out
    return call_without_override(layer, *args, **kwargs)


def _norm(watcher: Watcher, own: dict[str, Any], feats: Tensor) -> Tensor | None:
    parameters, buffers, training = own["_parameters"], own["_buffers"], own["training"]
    try:
        affine = parameters["weight"], parameters["bias"]
        mean, variance = buffers["running_mean"], buffers["running_var"]
        counter = buffers["num_batches_tracked"] if training else None
    except KeyError:  # one has been replaced by a plain attribute
        return None
    if mean is None or own["momentum"] is None or not own["track_running_stats"]:
        return None
    settings = (own["momentum"], own["eps"], training)
    return record_batch_norm(watcher, feats, *affine, mean, variance, counter, *settings)


_RECORDS: dict[type, _Record] = {
    nn.BatchNorm1d: _norm,
    nn.ReLU: lambda watcher, own, feats: watcher.relu(feats, own["inplace"]),
}
