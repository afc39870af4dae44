"""Argument checks. Each error names the argument, what was expected and what came."""

import math
import numbers
import os
import sys
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from ._torch import is_jit_tracing

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INTEGERS = (torch.int32, torch.int64, torch.int16, torch.int8, torch.uint8)
ORDERS = ("z", "z-trans", "hilbert", "hilbert-trans")  # the curves of `serialize`

ALWAYS_FITS = 2**31  # bytes

_LARGEST_REAL = sys.float_info.max

Triple = tuple[int, int, int]
Size3 = int | Sequence[int]
Length3 = float | Sequence[float]


def check_tensor(
    name: str, value: Any, shape: Sequence[int | str], dtypes: Sequence[torch.dtype] = FLOATS
) -> None:
    """`shape` has a number for each size that is fixed and a letter for each that is free."""
    if is_jit_tracing():  # it would record the allocations and miss the kernels that fill them
        raise RuntimeError(
            "torch.jit.trace cannot record torchsparse3d's ops: use torch.compile or "
            "torchsparse3d.capture"
        )
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(value).__name__}")
    sizes = value.shape
    fits = len(sizes) == len(shape)
    for wanted, size in zip(shape, sizes):
        fits = fits and (type(wanted) is str or wanted == size)
    if not fits:
        layout = ", ".join(map(str, shape))
        raise ValueError(f"{name} must have shape [{layout}], got {list(value.shape)}")
    if value.dtype not in dtypes:
        kind = {FLOATS: "a floating-point", INTEGERS: "an integer"}.get(tuple(dtypes))
        wanted = f"{kind} dtype" if kind else "dtype " + " or ".join(map(str, dtypes))
        raise TypeError(f"{name} must have {wanted}, got {value.dtype}")


def require_all(name: str, values: Tensor, good: Tensor, rule: str) -> None:
    for row in (~good).nonzero()[:1, 0].tolist():
        raise ValueError(f"{name}[{row}] must be {rule}, got {values[row].tolist()}")


def too_far_for_float32(distance: float, cell: float) -> bool:
    """Whether rounding this far from the origin can move a place by a hundredth of a cell."""
    return distance * 2.0**-24 > cell / 100


def check_same_device(**tensors: Tensor | None) -> None:
    first = device = None
    for name, tensor in tensors.items():
        if tensor is None:
            continue
        if first is None:
            first, device = name, tensor.device
        elif tensor.device != device:
            raise ValueError(f"{name} is on device {tensor.device}, but {first} is on {device}")


def check_choice(name: str, value: Any, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def as_int(name: str, value: Any, lowest: int = 1, highest: int = 2**31 - 1) -> int:
    if type(value) is int and lowest <= value <= highest:
        return value
    if isinstance(value, Tensor) and value.dim() == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if not lowest <= int(value) <= highest:
        raise ValueError(f"{name} must be from {lowest} to {highest}, got {value}")
    return int(value)


def as_real(
    name: str, value: Any, lowest: float = -_LARGEST_REAL, highest: float = _LARGEST_REAL
) -> float:
    """A number in a closed range; by default, any finite one."""
    if isinstance(value, Tensor) and value.dim() == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, (int, float, numbers.Real)):
        raise TypeError(f"{name} must be a number, got {value!r}")
    number = cast(float, value)  # not converted yet: a huge integer would overflow
    if not lowest <= number <= highest:
        wanted = f"from {lowest:g} to {highest:g}"
        if highest == _LARGEST_REAL:
            wanted = "finite" if lowest == -_LARGEST_REAL else f"finite and at least {lowest:g}"
        raise ValueError(f"{name} must be {wanted}, got {value}")
    return float(value)


def check_not_values_and_indices(name: str, value: Any) -> None:
    if isinstance(value, torch.return_types.max):
        raise TypeError(
            f"{name} got the values and indices that Tensor.max(dim) returns. For the size that "
            "holds coordinates, use coords[:, 1:].amax(0) + 1"
        )


def per_axis(name: str, value: Any) -> tuple[Any, ...]:
    """One value for each of the three axes, from one value or three."""
    if isinstance(value, (Tensor, np.ndarray)):
        value = value.tolist()
    if not isinstance(value, (tuple, list)):
        return (value,) * 3
    if len(value) != 3:
        check_not_values_and_indices(name, value)
        raise ValueError(f"{name} must be one number or three, got {value!r}")
    return tuple(value)


def as_triple(name: str, value: Any, lowest: int = 1, highest: int = 2**31 - 1) -> Triple:
    if type(value) is int and lowest <= value <= highest:
        return value, value, value
    if type(value) is tuple and len(value) == 3:
        x, y, z = value
        if type(x) is type(y) is type(z) is int and lowest <= min(value) <= max(value) <= highest:
            return value
    x, y, z = [as_int(name, v, lowest, highest) for v in per_axis(name, value)]
    return x, y, z


def as_lengths(name: str, value: Any) -> tuple[float, float, float]:
    """Three positive, finite numbers."""
    values = per_axis(name, value)
    if not all(isinstance(v, numbers.Real) for v in values):
        raise TypeError(f"{name} must be one number or three, got {value!r}")
    x, y, z = map(float, values)
    if not all(0 < v < math.inf for v in (x, y, z)):
        raise ValueError(f"{name} must be positive and finite, got {value!r}")
    return x, y, z


def check_fits_in_memory(what: str, size_in_bytes: int, device: torch.device) -> None:
    """Refuses at once what the device could not hold even if it were empty."""
    if size_in_bytes < ALWAYS_FITS:
        return
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
    else:
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if size_in_bytes > memory:
        raise ValueError(
            f"{what} would need {size_in_bytes / 2**30:,.0f} GiB of memory, "
            f"and {device} has {memory / 2**30:,.0f} GiB"
        )
