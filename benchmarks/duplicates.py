"""A U-Net on the spconv stand-in: a training step with 2% duplicate voxels, and one without."""

import copy
import warnings
from pathlib import Path
from typing import Any

import torch

import torchsparse3d as ts3
from torchsparse3d.compat import spconv

from . import styles
from .networks import Engine, training_step
from .scans import Voxels, kitti_batches
from .timing import Step, wall_ms_in_turn


def with_duplicates(voxels: Voxels) -> Voxels:
    """As many rows, of which every 50th takes the coordinates of the row before it."""
    coords = voxels.coords.clone()
    coords[1::50] = coords[:-1:50]
    return voxels._replace(coords=coords)


def steps_of(model: torch.nn.Module, data: Path) -> list[Step]:
    def tensor(voxels: Voxels) -> spconv.SparseConvTensor:
        return spconv.SparseConvTensor(voxels.feats, voxels.coords, voxels.shape, voxels.batch_size)

    batches = kitti_batches(data, "MinkUNet", 4, "cuda")
    return [
        training_step(Engine(copy.deepcopy(model), tensor), "MinkUNet", inputs)
        for inputs in (batches, list(map(with_duplicates, batches)))
    ]


def run_gpu(data: Path, peer: bool, iterations: int) -> list[dict[str, Any]]:
    warnings.filterwarnings("ignore", ".*duplicate rows")
    model, rows = styles.UNet(spconv).cuda(), []
    for name, own in (("stand-in", model), ("optimized", ts3.optimize(copy.deepcopy(model)))):
        distinct, repeated = wall_ms_in_turn(steps_of(own, data), iterations)
        times = {"distinct ms": distinct, "with duplicates ms": repeated}
        rows.append({"model": name, **times, "ratio": repeated / distinct})
    return rows
