"""The small segmenter on airborne tiles, beside classes chosen by the height above the ground."""

import itertools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import torchsparse3d as ts3

CELL_SIZES = (1, 2, 5, 10, 20)  # metres
HEIGHT_BINS = torch.logspace(-1.5, 1.5, 24, dtype=torch.float64)


def run_cpu(data: Path, peer: bool, iterations: int) -> list[dict[str, Any]]:
    rows = []
    for path in sorted((data / "survey").glob("*.la[sz]")):
        task = ts3.tasks.Segmenter.from_data(path, preset="small", device="cpu")
        scores = task.fit(path)
        row = {"tile": path.name, "voxel": task.voxel_size, "mIoU %": 100 * scores["miou"]}
        rows.append(row | {"by height %": 100 * height_baseline(task, path)})
    return rows


def height_baseline(task: ts3.tasks.Segmenter, path: Path) -> float:
    """The held-out mIoU of a class for each band of heights, at its best on the training part."""
    parts = [task.dataset(path, split)[0] for split in ("train", "val")]
    seen, unseen = (torch.from_numpy(part.labels).long().clamp(min=-1) for part in parts)
    classes, results = len(task.class_names), []
    for size, balance in itertools.product(CELL_SIZES, (0, 0.5, 1)):
        bands = torch.bucketize(_heights(parts[0].points.xyz, size), HEIGHT_BINS)
        counts = ts3.metrics.confusion_matrix(bands, seen, len(HEIGHT_BINS) + 1)[:classes]
        guess = (counts / counts.sum(1, keepdim=True).clamp(min=1) ** balance).argmax(0)[bands]
        confusions = (ts3.metrics.confusion_matrix(guess, own, classes) for own in (seen, unseen))
        results.append([ts3.metrics.segmentation_scores(c, absent="skip").miou for c in confusions])
    return max(results)[1]


def _heights(xyz: Tensor, size: float) -> Tensor:
    cells = (xyz[:, :2] / size).floor().unique(dim=0, return_inverse=True)[1]
    lowest = torch.full_like(xyz[:, 2], torch.inf).scatter_reduce(0, cells, xyz[:, 2], "amin")
    return xyz[:, 2] - lowest[cells]
