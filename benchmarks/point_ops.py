"""Searching and sampling in point clouds, beside the plain torch code that does the same."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import torchsparse3d.nn.functional as F

from .chamfer import spheres
from .scans import kitti_scan
from .timing import Step, require_agreement, wall_ms

RADIUS = 0.1


def plain_sample(x: Tensor, k: int) -> Tensor:
    gaps = torch.full_like(x[..., 0], torch.inf)
    chosen = [x.new_zeros(len(x), 1, dtype=torch.int64)]
    for _ in range(k - 1):
        gaps = gaps.minimum((x - x.take_along_dim(chosen[-1][..., None], 1)).square().sum(2))
        chosen.append(gaps.argmax(1, keepdim=True))
    return torch.cat(chosen, 1)


def plain_knn(query: Tensor, x: Tensor, k: int) -> Tensor:
    return torch.cdist(query, x).topk(k, largest=False).indices


def plain_balls(query: Tensor, x: Tensor, k: int) -> Tensor:
    size = x.shape[1]
    hits = torch.arange(size, device=x.device).where(torch.cdist(query, x) < RADIUS, size)
    first = hits.topk(k, largest=False).values
    return first.where(first < size, first[..., :1])


def compare(device: str, count: int, peer: bool, iterations: int) -> list[dict[str, Any]]:
    torch.manual_seed(0)
    few, many = spheres(count, 2048).to(device), spheres(count, 16384).to(device)
    cases: dict[str, tuple[Callable[[], Tensor], Callable[[], Tensor]]] = {
        "farthest 512 of 2048": (
            lambda: F.farthest_point_sample(few, 512),
            lambda: plain_sample(few, 512),
        ),
        "farthest 2048 of 16384": (
            lambda: F.farthest_point_sample(many, 2048),
            lambda: plain_sample(many, 2048),
        ),
        "16 nearest, 2048 in 2048": (
            lambda: F.knn(few, few, 16).indices,
            lambda: plain_knn(few, few, 16),
        ),
        "16 nearest, 2048 in 16384": (
            lambda: F.knn(few, many, 16).indices,
            lambda: plain_knn(few, many, 16),
        ),
        "balls of 32, 2048 in 16384": (
            lambda: F.ball_query(few, many, RADIUS, 32).indices,
            lambda: plain_balls(few, many, 32),
        ),
    }
    rows = []
    for case, (ours, plain) in cases.items():
        row: dict[str, Any] = {"case": f"{count} x {case}"}
        row["ms"] = wall_ms(lambda _, call=ours: call(), device, iterations)
        if peer:
            # Plain torch rounds differently, which swaps a few near ties.
            row["indices differing"] = float((ours() != plain()).float().mean())
            require_agreement(case, row["indices differing"], 0.02)
            row["plain torch ms"] = wall_ms(lambda _, call=plain: call(), device, 3, 0)
            row["speed-up"] = row["plain torch ms"] / row["ms"]
        rows.append(row)
    return rows


def large_clouds(data: Path, device: str, iterations: int) -> list[dict[str, Any]]:
    torch.manual_seed(0)
    scan, cube = kitti_scan(data, 0)[:, :3].contiguous().to(device), torch.rand(10**6, 3).to(device)
    queries = scan[torch.randperm(len(scan))[:28_000]]
    cases: dict[str, Step] = {
        "farthest 4096 of a KITTI scan": lambda _: F.farthest_point_sample(scan, 4096),
        "farthest 16384 of 200,000": lambda _: F.farthest_point_sample(cube[:200_000], 16384),
        "farthest 2048 of a million": lambda _: F.farthest_point_sample(cube, 2048),
        "balls of 32, 28,000 in a KITTI scan": lambda _: F.ball_query(queries, scan, 0.8, 32),
    }
    return [
        {"case": case, "ms": wall_ms(step, device, iterations, 1)} for case, step in cases.items()
    ]


def run_gpu(data: Path, peer: bool, iterations: int) -> list[dict[str, Any]]:
    return compare("cuda", 32, peer, iterations) + large_clouds(data, "cuda", iterations)


def run_cpu(data: Path, peer: bool, iterations: int) -> list[dict[str, Any]]:
    return compare("cpu", 2, peer, iterations) + large_clouds(data, "cpu", iterations)
