"""What the point and box ops cost the CPU in a scene ten times as large, at the same density."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import torchsparse3d as ts3
import torchsparse3d.nn.functional as F

from .scans import SECOND_RANGE, kitti_scan
from .timing import require_agreement

POINTS = 20_000
CAR = torch.tensor([4.0, 1.8, 1.6])


def cpu_ms(call: Callable[[], object], iterations: int) -> float:
    """The least CPU time, which other programs disturb less than they do wall time."""
    times = []
    for _ in range(iterations):
        start = time.process_time()
        call()
        times.append(1000 * (time.process_time() - start))
    return min(times)


def scene_ops(count: int) -> dict[str, Callable[[], object]]:
    """A slab 2 m high with ten points a square metre, and cars in it."""
    torch.manual_seed(0)
    size = torch.tensor([(count / 10) ** 0.5] * 2 + [2])
    points, feats, queries = torch.rand(count, 3) * size, torch.rand(count, 16), count // 8
    centers = torch.rand(count // 5, 3) * size
    proposals = torch.cat([centers, CAR.expand_as(centers), 3 * torch.rand(len(centers), 1)], 1)
    corners, scores = torch.cat([centers - CAR / 2, centers + CAR / 2], 1), torch.rand(len(centers))
    boxes = proposals[: count // 100]
    rois = torch.cat([torch.zeros(len(boxes), 1), corners[: len(boxes)] / 0.2], 1)
    voxels, _ = F.voxelize(points, feats, 0.2)
    return {
        "farthest points": lambda: F.farthest_point_sample(points, queries),
        "ball query": lambda: F.ball_query(points[-queries:], points, 1.0, 32),
        "nms_bev": lambda: F.nms_bev(proposals, scores, 0.5),
        "nms3d": lambda: F.nms3d(corners, scores, 0.5),
        "points_in_boxes": lambda: F.points_in_boxes(points, boxes),
        "roiaware_pool3d": lambda: F.roiaware_pool3d(points, feats, boxes, 4),
        "roipoint_pool3d": lambda: F.roipoint_pool3d(points, feats, boxes, 64),
        "roi_pool3d": lambda: F.roi_pool3d(voxels, rois, 4),
        "roi_align3d": lambda: F.roi_align3d(voxels, rois, 4),
    }


def voxelizer_row(data: Path, peer: bool, iterations: int) -> dict[str, Any]:
    scan, options = kitti_scan(data, 0), ((0.05, 0.05, 0.1), SECOND_RANGE, 4, 40_000, 5)
    ours = ts3.compat.spconv.PointToVoxel(*options)
    row = {"op": "PointToVoxel, a KITTI scan", "ms": cpu_ms(lambda: ours(scan), iterations)}
    if peer:
        from spconv.pytorch.utils import PointToVoxel

        theirs = PointToVoxel(*options)
        require_agreement("PointToVoxel", float((ours(scan)[0] - theirs(scan)[0]).abs().max()), 0)
        row["spconv ms"] = cpu_ms(lambda: theirs(scan), iterations)
    return row


def run_cpu(data: Path, peer: bool, iterations: int) -> list[dict[str, Any]]:
    small, large, rows = scene_ops(POINTS), scene_ops(10 * POINTS), []
    for op in small:
        ms, large_ms = cpu_ms(small[op], iterations), cpu_ms(large[op], iterations)
        rows.append({"op": op, "ms": ms, "10x ms": large_ms, "ratio": large_ms / ms})
    return [*rows, voxelizer_row(data, peer, iterations)]
