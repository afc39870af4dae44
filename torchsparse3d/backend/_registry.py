"""Registers backend functions as torch operators, for every device and for the compiler."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from .._eager import is_eager
from .._torch import IS_ROCM, is_nvidia, map_leaves
from .._warn import warn
from ._native import cuda
from ._schema import schema_of

_Function = TypeVar("_Function", bound=Callable[..., Any])

_LIBRARY = torch.library.Library("torchsparse3d", "FRAGMENT")
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], tree: Any) -> Any:
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, torch.Tensor) else leaf, tree)


@functools.cache
def _warn_of_rocm() -> None:
    warn("torchsparse3d has no kernels for AMD GPUs: its ops run on a copy on the CPU")


def _through_cpu(function: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(*args: Any) -> Any:
        device = args[0].device
        if device.type == "cuda":
            _warn_of_rocm()
        results = function(*map_tensors(torch.Tensor.cpu, args))
        return map_tensors(lambda result: result.to(device), results)

    return kernel


def _keeping_nothing(function: Callable[..., Any]) -> Callable[..., Any]:
    """The compiler's CUDA graphs warm up in their own pool, where no scratch memory may stay."""

    def kernel(*args: Any) -> Any:
        before = cuda.keep_scratch(False)
        try:
            return function(*args)
        finally:
            cuda.keep_scratch(before)

    return kernel


def operator(fake: Callable[..., Any]) -> Callable[[_Function], _Function]:
    """Makes a function of CPU or CUDA tensors the operator `torch.ops.torchsparse3d.<its name>`.

    The function takes positional arguments, a tensor first, changes none of them and returns new
    tensors. Its annotations give the schema. `fake` takes the same arguments and returns empty
    results of the right shapes. Tensors of any other device go through a copy on the CPU.
    """

    def register(function: _Function) -> _Function:
        name = function.__name__
        _LIBRARY.define(name + schema_of(function))
        _LIBRARY.impl(name, function, "CPU")
        if not IS_ROCM:
            _LIBRARY.impl(name, _keeping_nothing(function), "CUDA")
        _LIBRARY.impl(name, _through_cpu(function), "CompositeExplicitAutograd")
        torch.library.register_fake(f"torchsparse3d::{name}", fake, lib=_LIBRARY)
        overload = getattr(torch.ops.torchsparse3d, name).default

        @functools.wraps(function)
        def call(*args: Any) -> Any:
            # The dispatcher costs more host time than most of these kernels take.
            first = args[0]
            if is_eager() and type(first) in _PLAIN_TENSORS and (is_nvidia(first) or first.is_cpu):
                return function(*args)
            return overload(*args)

        return cast(_Function, call)

    return register
