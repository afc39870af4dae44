"""Fixed geometry, which is made once."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

import torch
from torch import Tensor, nn

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class Constant(nn.Module):
    """A `value` that follows its module's device but, unlike a buffer, stays float32.

    In bfloat16 a cell of 0.4 m would be 7 cm out at the far end of a KITTI map.
    """

    def __init__(self, value: Any) -> None:
        super().__init__()
        self._on_host = torch.as_tensor(value, dtype=torch.float32, device="cpu").contiguous()
        self.value = self._on_host.to(torch.empty(0).device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Constant":
        source = self._on_host if self.value.is_meta else self.value  # as after `to_empty`
        self.value = source.to(fn(self.value).device)
        return self


def kept(make: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Keeps the latest results of a function that makes tensors from hashable arguments."""

    @functools.lru_cache(maxsize=16)
    def cached(*args: Any) -> _Result:
        with torch.inference_mode(False):  # training may use them later
            return cast(Any, make)(*args)

    read_by_graphs: dict[int, _Result] = {}  # a CUDA graph keeps addresses, so these must stay

    @functools.wraps(make)
    def call(*args: Any) -> _Result:
        if torch.compiler.is_compiling():  # it would look through the cache
            return torch.compiler.disable(cached)(*args)
        result = cached(*args)
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            read_by_graphs[id(result)] = result
        return result

    return cast(Callable[_Arguments, _Result], call)
