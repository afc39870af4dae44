"""The chamfer distance: forward + backward on the GPU, and forward on the CPU.

The peers are learning3d 0.0.1, chamferdist 1.0.3 and pykdtree. learning3d's extension is used if it
can be imported as `cd`, and is otherwise built on first use.

Autograd hands a GPU backward pass to another thread, which can cost more than the loss. "empty" is
the wall time of a function that computes nothing; "one-thread" is wall time without that thread.
"""

import importlib
import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import torchsparse3d.nn.functional as F

from .timing import Step, gpu_ms, relative_error, require_agreement, wall_ms, wall_ms_in_turn

Loss = Callable[[Tensor, Tensor], Tensor]


def spheres(count: int, size: int) -> Tensor:
    directions = torch.nn.functional.normalize(torch.randn(count, size, 3), dim=2)
    return 0.5 * directions + 0.01 * torch.randn(count, size, 3)


def blobs(count: int, size: int) -> Tensor:
    """What an untrained decoder gives."""
    return 0.01 * torch.randn(count, size, 3)


def scans(data: Path) -> tuple[Tensor, Tensor]:
    folder = data / "kitti" / "training" / "velodyne"
    x, y = (
        torch.from_numpy(np.fromfile(folder / name, np.float32)).view(1, -1, 4)[:, :120_000, :3]
        for name in ("000001.bin", "000002.bin")
    )
    return x.contiguous(), y.contiguous()


def learning3d_loss() -> Loss:
    """Its kernels with their buffers made on the GPU, which is faster than its own wrapper."""
    if importlib.util.find_spec("cd"):
        native = importlib.import_module("cd")
    else:
        native = importlib.import_module("learning3d.losses.cuda.chamfer_distance.chamfer_distance")
        native = native.cd

    class Distances(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
            dist1, dist2 = x.new_empty(x.shape[:2]), y.new_empty(y.shape[:2])
            idx1, idx2 = (torch.empty_like(dist, dtype=torch.int32) for dist in (dist1, dist2))
            native.forward_cuda(x, y, dist1, dist2, idx1, idx2)
            ctx.save_for_backward(x, y, idx1, idx2)
            return dist1, dist2

        @staticmethod
        def backward(ctx: Any, grad1: Tensor, grad2: Tensor) -> tuple[Tensor, Tensor]:
            x, y, idx1, idx2 = ctx.saved_tensors
            grads = torch.empty_like(x), torch.empty_like(y)  # it clears them itself
            native.backward_cuda(x, y, *grads, grad1.contiguous(), grad2.contiguous(), idx1, idx2)
            return grads

    def loss(x: Tensor, y: Tensor) -> Tensor:
        dist1, dist2 = Distances.apply(x, y)
        return dist1.mean() + dist2.mean()

    return loss


def chamferdist_loss() -> Loss:
    module = importlib.import_module("chamferdist").ChamferDistance()
    return lambda x, y: module(x, y, bidirectional=True, point_reduction="mean")


def pykdtree_loss(x: Tensor, y: Tensor) -> Tensor:
    """It takes its thread count from OMP_NUM_THREADS, or from torch if they share OpenMP."""
    tree = importlib.import_module("pykdtree.kdtree").KDTree
    means = [
        tree(targets).query(queries, sqr_dists=True)[0].mean(dtype=np.float64)
        for a, b in zip(x.numpy(), y.numpy())
        for queries, targets in ((a, b), (b, a))
    ]
    return torch.tensor(sum(means) / len(x))


class Empty(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor) -> Tensor:
        ctx.save_for_backward(x, y)
        return x.new_empty(())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return tuple(torch.empty_like(cloud) for cloud in ctx.saved_tensors)


def training_step(loss: Loss, x: Tensor, y: Tensor) -> Step:
    clouds = x.cuda().requires_grad_(), y.cuda().requires_grad_()

    def step(_: int) -> tuple[Tensor, ...]:
        value = loss(*clouds)
        return value.detach(), *torch.autograd.grad(value, clouds)

    return step


def gpu_cases(data: Path) -> dict[str, tuple[Tensor, Tensor]]:
    torch.manual_seed(0)
    return {
        "32 x 2048 x 2048": (spheres(32, 2048), spheres(32, 2048)),
        "32 x 16384 x 1024": (spheres(32, 16384), spheres(32, 1024)),
        "32 x 16384 x 16384": (spheres(32, 16384), spheres(32, 16384)),
        "the same, one a blob": (blobs(32, 16384), spheres(32, 16384)),
        "two scans, 120k each": scans(data),
    }


def walls_in_turn(steps: dict[str, Step], iterations: int) -> dict[str, float]:
    return dict(zip(steps, wall_ms_in_turn(list(steps.values()), iterations)))


def run_gpu(data: Path, peer: bool, iterations: int) -> list[dict[str, Any]]:
    peers = {"learning3d": learning3d_loss(), "chamferdist": chamferdist_loss()} if peer else {}
    rows, all_steps = [], []
    for case, clouds in gpu_cases(data).items():
        row: dict[str, Any] = {"case": case}
        steps = {"": training_step(F.chamfer_distance, *clouds)}
        if peer:
            row["peer"] = "chamferdist" if case.startswith("two scans") else "learning3d"
            steps["peer "] = training_step(peers[row["peer"]], *clouds)
            row["error"] = relative_error(steps[""](0)[0], steps["peer "](0)[0])
            require_agreement(case, row["error"], 1e-5)
        walls = walls_in_turn(steps | {"empty ": training_step(Empty.apply, *clouds)}, iterations)
        add_times(row, "wall", walls)
        with torch.autograd.set_multithreading_enabled(False):
            add_times(row, "one-thread", walls_in_turn(steps, iterations))
        rows.append(row)
        all_steps.append(steps)
    for row, steps in zip(rows, all_steps):
        add_times(row, "GPU", {name: gpu_ms(step) for name, step in steps.items()})
    return rows


def add_times(row: dict[str, Any], kind: str, times: dict[str, float]) -> None:
    """`times` is keyed by the column's prefix, and ours has none."""
    row.update({f"{prefix}{kind} ms": time for prefix, time in times.items()})
    if "peer " in times:
        row[f"{kind} speed-up"] = times["peer "] / times[""]


def compare_on_cpu(case: str, x: Tensor, y: Tensor, peer: bool, iterations: int) -> dict[str, Any]:
    row: dict[str, Any] = {"case": case}
    row["ms"] = wall_ms(lambda _: F.chamfer_distance(x, y), "cpu", iterations)
    if peer:
        row["error"] = relative_error(F.chamfer_distance(x, y), pykdtree_loss(x, y))
        require_agreement(case, row["error"], 1e-5)
        row["pykdtree ms"] = wall_ms(lambda _: pykdtree_loss(x, y), "cpu", iterations, 0)
        row["speed-up"] = row["pykdtree ms"] / row["ms"]
    return row


def run_cpu(data: Path, peer: bool, iterations: int) -> list[dict[str, Any]]:
    torch.manual_seed(0)
    cases = {
        "8 x 2048 x 2048": (spheres(8, 2048), spheres(8, 2048)),
        "16384 x 16384": (spheres(1, 16384), spheres(1, 16384)),
        "two scans, 120k each": scans(data),
        "16384 x 16384, one a blob": (blobs(1, 16384), spheres(1, 16384)),
    }
    return [compare_on_cpu(case, *clouds, peer, iterations) for case, clouds in cases.items()]
