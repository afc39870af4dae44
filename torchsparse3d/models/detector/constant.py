"""Fixed geometry inside a module."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


class Constant(nn.Module):
    """A `value` that follows its module's device but, unlike a buffer, stays float32.

    In bfloat16 a cell of 0.4 m would be 7 cm out at the far end of a KITTI map.
    """

    def __init__(self, value: Any) -> None:
        super().__init__()
        self.value = torch.as_tensor(value, dtype=torch.float32).contiguous()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Constant":
        self.value = self.value.to(fn(self.value).device)
        return self
