"""The two-stage detector on KITTI frames: a training step with its loader, and points to boxes."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

import torchsparse3d as ts3
from torchsparse3d.tasks._detector import Batch
from torchsparse3d.tasks._frames import Augmentation
from torchsparse3d.tasks._loading import Mapped

from .timing import Step, gpu_ms, wall_ms

BATCH_SIZE, WORKERS = 4, 8
# More than the loader holds ready, so that the timed steps see its steady rate.
WARMUP_STEPS = 3 * WORKERS


def run_gpu(data: Path, peer: bool, iterations: int) -> list[dict[str, Any]]:
    frames = ts3.data.Kitti(data / "kitti", "trainval")
    whole = ts3.data.Kitti(data / "kitti", range(3), camera_view=False)
    inputs = {
        "camera view": [frames[i].points for i in range(min(len(frames), 44))],
        "whole scan": [frame.points for frame in whole],
    }
    torch.manual_seed(0)
    batches = _batches(frames, 2 * (WARMUP_STEPS + 2 * iterations))
    rows, profiled = [], []
    for pooling in ("aware", "grid"):
        model = ts3.models.TwoStageDetector(pooling=pooling).cuda()
        # Training comes first, so that the proposals to pool lie on objects.
        rows.append({"pooling": pooling, **_training(model, batches, 2 * iterations)})
        for name, scans in inputs.items():
            with torch.no_grad(), torch.autocast("cuda", torch.bfloat16):
                captured = model.eval().capture([scan.cuda() for scan in scans])
            row: dict[str, Any] = {"pooling": pooling, "case": f"points to boxes, {name}"}
            for column, own in (("ms", model), ("captured ms", captured)):
                count = max(2 * iterations, len(scans))
                row[column] = wall_ms(_inference(own, scans), "cuda", count, len(scans))
            rows.append(row)
            profiled.append((row, _inference(model, scans)))
    for row, step in profiled:
        row["GPU ms"] = gpu_ms(step)
    return rows


def _inference(model: torch.nn.Module, scans: list[torch.Tensor]) -> Step:
    """From points in host memory to boxes in host memory."""

    @torch.inference_mode()
    def step(iteration: int) -> list[torch.Tensor]:
        with torch.autocast("cuda", torch.bfloat16):
            return [field.cpu() for field in model(scans[iteration % len(scans)].cuda())]

    return step


def _batches(frames: ts3.data.Kitti, count: int) -> Iterator[Batch]:
    task = ts3.tasks.Detector()
    data = Mapped(frames, Augmentation(task.point_range, ts3.data.ObjectBank(frames), 3))
    draws = torch.randint(len(frames), (count, BATCH_SIZE)).tolist()
    return iter(
        DataLoader(
            data, batch_sampler=draws, num_workers=WORKERS, collate_fn=task.collate, pin_memory=True
        )
    )


def _training(model: torch.nn.Module, batches: Iterator[Batch], steps: int) -> dict[str, Any]:
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3, fused=True)

    def step() -> float:
        """Returns the seconds that it waited for its batch."""
        began = time.perf_counter()
        batch = next(batches)
        waited = time.perf_counter() - began
        points, frame, *targets = (
            field.cuda(non_blocking=True) for field in (batch.points, batch.frame, *batch.targets)
        )
        with torch.autocast("cuda", torch.bfloat16):
            losses = model(points, frame, batch.size, targets=ts3.models.BoxTargets(*targets))
        optimizer.zero_grad()
        sum(losses.values()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 10.0)
        optimizer.step()
        return waited

    for _ in range(WARMUP_STEPS):
        step()
    torch.cuda.synchronize()
    began = time.perf_counter()
    waited = sum(step() for _ in range(steps))
    torch.cuda.synchronize()
    spent = time.perf_counter() - began
    return {
        "case": f"training step, batch {BATCH_SIZE}",
        "ms": 1000 * spent / steps,
        "loader %": 100 * waited / spent,
    }
