"""The order of a kernel's taps: x changes fastest if their number is odd, and z if it is even."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._checks import Size3, as_triple


def make_ntuple(x: Any, ndim: int) -> tuple[Any, ...]:
    """One value for each axis, from one or `ndim`."""
    if isinstance(x, Tensor | np.ndarray):
        x = x.reshape(-1).tolist() if x.ndim else x.item()
    values = tuple(x) if isinstance(x, tuple | list) else (x,) * ndim
    if len(values) != ndim:
        raise ValueError(f"expected one number or {ndim}, got {x!r}")
    return values


def get_kernel_offsets(
    size: Size3, stride: Size3 = 1, dilation: Size3 = 1, device: torch.device | str = "cpu"
) -> Tensor:
    """int32 `[V, 3]`: `(tap - (size - 1) // 2) * stride * dilation`, in a kernel's order."""
    sizes = as_triple("size", size)
    axes = zip(sizes, as_triple("stride", stride), as_triple("dilation", dilation))
    steps = [(torch.arange(k, dtype=torch.int32) - (k - 1) // 2) * s * d for k, s, d in axes]
    if math.prod(sizes) % 2:
        return torch.cartesian_prod(*steps[::-1]).flip(1).to(device)
    return torch.cartesian_prod(*steps).to(device)


def dense_weight(kernel: Tensor, size: Sequence[int], generative: bool = False) -> Tensor:
    """`[V, in, out]` as `[out, in, Kx, Ky, Kz]`. A generative layer's odd axes run backwards."""
    x, y, z = size
    if x * y * z % 2:
        weight = kernel.reshape(z, y, x, *kernel.shape[-2:]).permute(4, 3, 2, 1, 0)
    else:
        weight = kernel.reshape(x, y, z, *kernel.shape[-2:]).permute(4, 3, 0, 1, 2)
    return weight.flip([2 + axis for axis in range(3) if size[axis] % 2]) if generative else weight
