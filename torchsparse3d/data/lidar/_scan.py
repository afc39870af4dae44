"""Reads the scans that KITTI and SemanticKITTI share."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor


def read_scan(path: Path) -> Tensor:
    """float32 `[P, 4]`: x, y, z, intensity."""
    size = path.stat().st_size
    if size % 16:
        raise ValueError(f"{path} must hold rows of 4 float32 values, but has {size} bytes")
    return torch.from_numpy(np.fromfile(path, "<f4").reshape(-1, 4))
