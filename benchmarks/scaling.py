"""What ten times the voxels cost MinkUNet: a batch of 4 scans, and ten copies of that batch."""

from pathlib import Path
from typing import Any

import torch

from .networks import Engine, inference_step, make_network, training_step
from .scans import Voxels, kitti_batches
from .timing import peak_mib, wall_ms


def repeated(voxels: Voxels, times: int) -> Voxels:
    step = voxels.coords.new_tensor([voxels.batch_size, 0, 0, 0])
    return voxels._replace(
        feats=voxels.feats.repeat(times, 1),
        coords=torch.cat([voxels.coords + copy * step for copy in range(times)]),
        batch_size=times * voxels.batch_size,
    )


def run_gpu(data: Path, peer: bool, iterations: int) -> list[dict[str, Any]]:
    voxels = kitti_batches(data, "MinkUNet", 4, "cuda")[0]
    rows = []
    for mode in ("inference", "training"):
        model = make_network("MinkUNet", voxels)
        row: dict[str, Any] = {"mode": mode, "voxels": len(voxels.coords)}
        for times in (1, 10):
            batch = repeated(voxels, times)
            if mode == "training":
                step = training_step(Engine(model, Voxels.ours), "MinkUNet", [batch])
            else:
                engine = Engine(model.half().eval(), Voxels.ours)
                step = inference_step(engine, [batch.to(torch.float16)])
            row[f"{times}x ms"] = wall_ms(step, "cuda", min(iterations, 5), warmup=2)
            row[f"{times}x MiB"] = peak_mib(step, list(model.parameters()))
        row["time ratio"] = row["10x ms"] / row["1x ms"]
        row["memory ratio"] = row["10x MiB"] / row["1x MiB"]
        rows.append(row)
    return rows
