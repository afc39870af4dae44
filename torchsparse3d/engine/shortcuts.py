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
from .recorder import RELU, TORCH_NORM

_KINDS = {nn.BatchNorm1d: TORCH_NORM, nn.ReLU: RELU}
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
        if type(child) in _KINDS and not is_ours:
            yield child
        yield from _layers_of(child)


def recorded(layer: nn.Module, feats: Tensor, kinds: dict[type, int] = _KINDS) -> Tensor | None:
    """`layer(feats)` as pending features, or None if the layer must be called."""
    recorder = current_recorder()
    return recorder and recorder.add_layer(layer, feats, None, kinds, False)


def _call(layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    is_usual = len(args) == 1 and type(args[0]) is Pending and not kwargs
    out = recorded(layer, args[0]) if is_usual else None
    return call_without_override(layer, *args, **kwargs) if out is None else out
