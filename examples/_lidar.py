"""Reads a user's own scan for the LiDAR examples."""

import sys
from pathlib import Path

import torch
from torch import Tensor

import torchsparse3d as ts3

INTENSITY_FIELDS = ("intensity", "reflectance", "remission", "reflectivity", "scalar_intensity")


def read_lidar(path: Path) -> Tensor:
    """float32 `[P, 4]`: x, y, z and an intensity from 0 to 1, which is what the networks know."""
    cloud = ts3.data.read_points(path)
    name = next((name for name in INTENSITY_FIELDS if name in cloud), None)
    if name is None:
        print(f"{path} has no intensity, so 0 is used", file=sys.stderr)
    intensity = torch.zeros(len(cloud)) if name is None else cloud[name].float()
    if (intensity > 1).any():
        highest = 65535 if (intensity > 255).any() else 255
        print(f"{path} has intensities above 1, so they are divided by {highest}", file=sys.stderr)
        intensity = intensity / highest
    return torch.column_stack([cloud.xyz.float(), intensity])
