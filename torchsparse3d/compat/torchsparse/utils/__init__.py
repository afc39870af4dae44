"""`torchsparse.utils`."""

from typing import Any

import torch

from ..._torchsparse.taps import make_ntuple
from . import collate, quantize, tensor_cache

__all__ = ["collate", "make_ntuple", "make_tensor", "quantize", "tensor_cache"]


def make_tensor(x: Any, dtype: torch.dtype, device: torch.device | str) -> torch.Tensor:
    return torch.tensor(x, dtype=dtype, device=device)
