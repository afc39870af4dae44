"""An operator's schema from its annotations. torch's own reader differs between versions."""

import typing
from collections.abc import Callable, Sequence
from typing import Any

import torch

_NAMES = {
    torch.Tensor: "Tensor",
    int: "SymInt",
    float: "float",
    bool: "bool",
    str: "str",
    torch.dtype: "ScalarType",
}


def schema_of(function: Callable[..., Any]) -> str:
    annotations = typing.get_type_hints(function)
    result = _type_name(annotations.pop("return"))
    parameters = ", ".join(f"{_type_name(kind)} {name}" for name, kind in annotations.items())
    return f"({parameters}) -> {result}"


def _type_name(annotation: Any) -> str:
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is tuple:
        return f"({', '.join(map(_type_name, parts))})"
    if origin in (list, Sequence):
        return f"{_type_name(parts[0])}[]"
    if parts[1:] == (type(None),):
        return f"{_type_name(parts[0])}?"
    return _NAMES[annotation]
