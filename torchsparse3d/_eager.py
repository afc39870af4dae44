"""Tells plain eager execution from tracing, so that the eager path can skip torch's wrappers."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])

is_compiling = torch.compiler.is_compiling
_dispatch_modes = torch._C._len_torch_dispatch_stack


def is_eager() -> bool:
    """Whether tensors are real, and neither the compiler nor a dispatch mode is watching."""
    return not is_compiling() and not _dispatch_modes()


def never_compiled(function: _Function) -> _Function:
    """`torch.compiler.disable`, without its cost in eager mode or its two seconds of imports."""
    disabled = torch._disable_dynamo(function)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (disabled if is_compiling() else function)(*args, **kwargs)

    return cast(_Function, call)
