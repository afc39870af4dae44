"""Tells plain eager execution from tracing, so that the eager path can skip torch's wrappers."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from ._torch import (
    CAN_SKIP_FRAMES,
    VERSION,
    disable_compiler,
    has_dispatch_mode,
    is_recording,
    skip_frames,
    without_dispatch_modes,
)

_Function = TypeVar("_Function", bound=Callable[..., Any])

is_compiling = torch.compiler.is_compiling


def is_eager() -> bool:
    """Whether tensors are real, and neither the compiler nor a dispatch mode is watching."""
    return not is_compiling() and not has_dispatch_mode()


def is_traced() -> bool:
    """Whether export or make_fx runs this Python. Their tensors must be left in no cache."""
    return not torch.compiler.is_dynamo_compiling() and bool(has_dispatch_mode()) and is_recording()


def is_captured(tensor: torch.Tensor) -> bool:
    """Whether work on it is being recorded in a CUDA graph."""
    return tensor.is_cuda and not is_compiling() and torch.cuda.is_current_stream_capturing()


def whole_or_eager(function: _Function) -> _Function:
    """The compiler may inline this function; where it cannot, all of the call runs eagerly.

    Otherwise a map that is not built yet would have it compile each frame on the way there, once
    for every layer, until it hit its limit. It also keeps the fused kernels for that call.
    """
    if VERSION < (2, 7):  # that compiler cannot follow the maps' caches
        disabled = disable_compiler(function)
        # The error that it raises in place of a graph break tells only this name.
        disabled.__qualname__ += " (fullgraph=True needs torch 2.8)"
        return cast(_Function, disabled)
    skip_frames(function.__code__)
    return function


def never_compiled(function: _Function) -> _Function:
    """`torch.compiler.disable`, without its cost in eager mode or its two seconds of imports."""
    disabled = disable_compiler(function)
    if not CAN_SKIP_FRAMES:
        return cast(_Function, disabled)

    @functools.wraps(function)
    @whole_or_eager
    def call(*args: Any, **kwargs: Any) -> Any:
        return (disabled if is_compiling() else function)(*args, **kwargs)

    return cast(_Function, call)


def outside_modes(function: _Function) -> _Function:
    """Hides work that fills a cache from dispatch modes, other than tracers.

    Selective checkpointing must see the same ops on its second pass, when the cache is full.
    """

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or not has_dispatch_mode() or is_recording():
            return function(*args, **kwargs)
        with without_dispatch_modes():
            return function(*args, **kwargs)

    return cast(_Function, call)
