"""`optimize`: runs a model's sparse layers as programs, however its `forward` is written."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch import nn

from .. import _torch
from .._eager import is_compiling, is_eager
from .._pending import state
from .shortcuts import shortcuts_in
from .watcher import Watcher

_Model = TypeVar("_Model", bound=nn.Module | Callable[..., Any])


def optimize(model: _Model) -> _Model:
    """Makes a model run its sparse layers together, in a few native calls, and returns it.

    The model's own `forward` still runs on every call. Sparse layers, and batch norm, ReLU,
    `Linear`, `+` and `cat` on their features, are only recorded. They run when anything else needs
    a result or could change an operand, and at the latest when `forward` returns. Results and
    gradients stay the same up to rounding. `explain` tells what ran together.

    Args:
        model: a module, which is changed in place. Or a `forward` method, for use as a decorator.

    Returns:
        The module, or the decorated method.
    """
    if isinstance(model, nn.Module):
        if getattr(model.forward, "func", None) is not run_watched:
            _wrap_forward(model, model.forward)
        return cast(_Model, model)
    if isinstance(model, type) or not callable(model):
        raise TypeError(f"model must be a torch.nn.Module or its forward method, got {model!r}")

    @functools.wraps(model)
    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return model(self, *args, **kwargs)
        return run_watched(self, model, self, *args, **kwargs)

    return cast(_Model, forward)


def _wrap_forward(model: nn.Module, forward: Any) -> None:
    """Partials, because copies and pickles then refer to the new module."""
    model.forward = functools.partial(run_watched, model, forward)
    vars(model.forward)["__wrapped__"] = forward  # for `inspect.signature`
    vars(model)[_torch.REPLICATE_METHOD] = functools.partial(_replicate, model)


def _replicate(model: nn.Module) -> nn.Module:
    """DataParallel copies a module shallowly, which would leave `forward` with the original."""
    replica = getattr(type(model), _torch.REPLICATE_METHOD)(model)
    _wrap_forward(replica, type(model).forward.__get__(replica))
    return replica


def run_watched(owner: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not is_eager() or state.recorder is not None:
        return forward(*args, **kwargs)
    watcher = state.recorder = Watcher(owner)
    try:
        with watcher, shortcuts_in(owner):
            return forward(*args, **kwargs)
    finally:
        state.recorder = None
        watcher.flush("the end of the call")
