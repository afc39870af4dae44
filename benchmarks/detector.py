"""The two-stage detector on KITTI frames: a training step with its loader, and points to boxes."""

import time
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

import torchsparse3d as ts3
from examples._detection_data import Augmented, collate

from .timing import gpu_ms, wall_ms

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
    rows, steps = [], []
    for pooling in ("aware", "grid"):
        torch.manual_seed(0)
        model = ts3.models.TwoStageDetector(pooling=pooling).cuda()
        # Training comes first, so that the proposals to pool lie on objects.
        rows.append({"pooling": pooling, **_training(model, frames, 4 * iterations)})
        for name, scans in inputs.items():
            steps.append((len(rows), _inference(model.eval(), scans)))
            milliseconds = wall_ms(steps[-1][1], "cuda", 2 * iterations, warmup=len(scans))
            rows.append(
                {"pooling": pooling, "case": f"points to boxes, {name}", "ms": milliseconds}
            )
    for row, step in steps:
        rows[row]["GPU ms"] = gpu_ms(step)
    return rows


def _inference(model: torch.nn.Module, scans: list[torch.Tensor]) -> Any:
    """From points in host memory to boxes in host memory."""

    @torch.inference_mode()
    def step(iteration: int) -> list[torch.Tensor]:
        with torch.autocast("cuda", torch.bfloat16):
            return [field.cpu() for field in model(scans[iteration % len(scans)].cuda())]

    return step


def _training(model: torch.nn.Module, frames: ts3.data.Kitti, steps: int) -> dict[str, Any]:
    data = Augmented(frames, ts3.data.ObjectBank(frames))
    draws = torch.randint(len(frames), (WARMUP_STEPS + steps, BATCH_SIZE)).tolist()
    loader = DataLoader(
        data, batch_sampler=draws, num_workers=WORKERS, collate_fn=collate, pin_memory=True
    )
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3, fused=True)
    batches = iter(loader)
    waits = []

    def step() -> None:
        began = time.perf_counter()
        batch = next(batches)
        waits.append(time.perf_counter() - began)
        points, frame, *targets = (
            field.cuda(non_blocking=True) for field in (batch.points, batch.frame, *batch.targets)
        )
        with torch.autocast("cuda", torch.bfloat16):
            losses = model(points, frame, batch.size, targets=ts3.models.BoxTargets(*targets))
        optimizer.zero_grad()
        sum(losses.values()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 10.0)
        optimizer.step()

    for _ in range(WARMUP_STEPS):
        step()
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(steps):
        step()
    torch.cuda.synchronize()
    spent = time.perf_counter() - began
    return {
        "case": f"training step, batch {BATCH_SIZE}",
        "ms": 1000 * spent / steps,
        "loader %": 100 * sum(waits[WARMUP_STEPS:]) / spent,
    }
