"""The RoI ops, forward + backward, and rotated NMS on the GPU; KITTI AP on the CPU.

The scene is 4 KITTI frames of 16,384 points with 128 RoIs each: half near labelled objects, as a
second stage samples them, and half on random points. Features are float32.
"""

import functools
import tarfile
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import torchsparse3d as ts3
import torchsparse3d.nn as spnn
import torchsparse3d.nn.functional as F
from torchsparse3d.data.lidar.kitti import KittiFrame

from . import roi_plain as plain
from .scans import SECOND_RANGE, SECOND_SHAPE
from .timing import Step, gpu_ms, require_agreement, wall_ms, wall_ms_in_turn

SAMPLES, POINTS, ROIS = 4, 16384, 128
VOXEL = (0.05, 0.05, 0.1)


class Scene(NamedTuple):
    points: Tensor  # [SAMPLES * POINTS, 3]
    point_batch: Tensor
    boxes: Tensor  # [SAMPLES * ROIS, 7]
    box_batch: Tensor
    levels: list[ts3.SparseTensor]  # the voxels of `SecondBackbone` at strides 2, 4 and 8


class Case(NamedTuple):
    ours: Callable[[], Tensor]
    plain: Callable[[], Tensor] | None = None
    leaves: Sequence[Tensor] = ()


def proposals(frame: KittiFrame, count: int) -> Tensor:
    near = frame.boxes[torch.randint(len(frame.boxes), (count // 2,))]
    elsewhere = frame.boxes.new_tensor([0, 0, 0, 3.9, 1.6, 1.56, 0]).repeat(count // 2, 1)
    elsewhere[:, :3] = frame.points[torch.randint(len(frame.points), (count // 2,)), :3]
    elsewhere[:, 6].uniform_(-3.14, 3.14)
    return F.decode_boxes(0.1 * torch.randn(count, 7), torch.cat([near, elsewhere]))


def load_scene(data: Path, device: str) -> Scene:
    frames = [ts3.data.Kitti(data / "kitti", "val")[i] for i in range(SAMPLES)]
    points = torch.cat([f.points[torch.randperm(len(f.points))[:POINTS], :3] for f in frames])
    points, boxes = points.to(device), torch.cat([proposals(f, ROIS) for f in frames]).to(device)
    samples = torch.arange(SAMPLES, device=device)
    point_batch = samples.repeat_interleave(POINTS)
    x, _ = F.voxelize(points, points, VOXEL, batch=point_batch, point_range=SECOND_RANGE)
    x, levels = ts3.SparseTensor(x.feats, x.coords, spatial_shape=SECOND_SHAPE), []
    for channels, padding in ((32, 1), (64, 1), (64, (1, 1, 0))):
        with torch.no_grad():
            x = spnn.Conv3d(x.feats.shape[1], channels, 3, 2, padding=padding).to(device)(x)
        levels.append(x.replace_feats(torch.randn_like(x.feats).requires_grad_()))
    return Scene(points, point_batch, boxes, samples.repeat_interleave(ROIS), levels)


def aligned_cases(scene: Scene) -> dict[str, Case]:
    """64 channels to 7^3 bins: dense at stride 8, where detectors densify, and sparse at 4."""
    corners = F.box_corners(scene.boxes) - scene.boxes.new_tensor(SECOND_RANGE[:3])
    rois = torch.cat([scene.box_batch[:, None], corners.amin(1), corners.amax(1)], 1)
    volume, sparse = scene.levels[2].dense().detach().contiguous().requires_grad_(), scene.levels[1]
    cases = {}
    inputs: Any = (("dense", volume, volume, 8), ("sparse", sparse, sparse.feats, 4))
    for kind, x, leaf, stride in inputs:
        arguments = (x, rois, 7, [1 / (stride * size) for size in VOXEL])
        for name, ratio in (("roi_pool3d", ()), ("roi_align3d", (2,))):
            both = (functools.partial(getattr(ops, name), *arguments, *ratio) for ops in (F, plain))
            cases[f"{name}, {kind}"] = Case(next(both), next(both), [leaf])
    return cases


def point_cases(scene: Scene) -> dict[str, Case]:
    """As in Part-A2, 16 channels to 12^3 bins; as in PointRCNN, 128 channels at 512 points."""
    points, boxes, padded = scene.points, scene.boxes, scene.points.view(SAMPLES, POINTS, 3)
    batches: Any = {"point_batch": scene.point_batch, "box_batch": scene.box_batch}
    narrow, wide = (
        torch.randn(len(points), channels, device=points.device, requires_grad=True)
        for channels in (16, 128)
    )

    def aware(mode: str, sparse: bool) -> Case:
        def ours() -> Tensor:
            out = F.roiaware_pool3d(points, narrow, boxes, 12, mode=mode, sparse=sparse, **batches)
            return out.feats if sparse else out

        return Case(
            ours, lambda: plain.roiaware_pool3d(padded, narrow, boxes, 12, mode, sparse), [narrow]
        )

    return {
        "roiaware_pool3d, max": aware("max", False),
        "roiaware_pool3d, mean": aware("mean", False),
        "roiaware_pool3d, sparse max": aware("max", True),
        "roipoint_pool3d": Case(
            lambda: F.roipoint_pool3d(points, wide, boxes, 512, **batches).feats,
            lambda: plain.roipoint_pool3d(padded, wide, boxes, 512)[1],
            [wide],
        ),
    }


def grid_cases(scene: Scene) -> dict[str, Case]:
    """As in Voxel R-CNN: 6^3 grid points, 16 neighbours, and three levels of 32 channels."""
    levels, boxes, box_batch = scene.levels, scene.boxes, scene.box_batch
    size, low = (boxes.new_tensor(v, dtype=torch.float64) for v in (VOXEL, SECOND_RANGE[:3]))
    query, batch = F.roi_grid_points(boxes).view(-1, 3), box_batch.repeat_interleave(6**3)
    pool = spnn.RoIGridPool((32, 64, 64), VOXEL, point_range=SECOND_RANGE).to(boxes.device)
    return {
        "voxel_query": Case(
            lambda: F.voxel_query(
                levels[1], query, VOXEL, 0.8, batch=batch, point_range=SECOND_RANGE
            ),
            lambda: plain.voxel_query(levels[1], query, batch, 4 * size, low, 0.8),
        ),
        "RoIGridPool": Case(
            lambda: pool(levels, boxes, box_batch),
            lambda: plain.roi_grid_pool(pool, levels, boxes, box_batch, size, low),
            [*(x.feats for x in levels), *pool.parameters()],
        ),
    }


def nms_cases(data: Path, device: str) -> dict[str, Case]:
    boxes = proposals(ts3.data.Kitti(data / "kitti", "val")[0], 9000).to(device)
    scores = torch.rand(len(boxes), device=device)
    return {
        f"nms_bev, 9,000 boxes at {threshold}": Case(
            functools.partial(F.nms_bev, boxes, scores, threshold)
        )
        for threshold in (0.1, 0.8)
    }


def all_cases(data: Path, device: str) -> dict[str, Case]:
    torch.manual_seed(0)
    scene = load_scene(data, device)
    return aligned_cases(scene) | point_cases(scene) | grid_cases(scene) | nms_cases(data, device)


def training_step(forward: Callable[[], Tensor], leaves: Sequence[Tensor]) -> Step:
    """The incoming gradient is random, and laid out like the output."""
    if not leaves:
        return lambda _: forward()
    grad = torch.randn_like(forward())
    return lambda _: torch.autograd.grad(forward(), leaves, grad)


def share_that_differs(actual: Tensor, expected: Tensor) -> float:
    """Not the largest error: rounding can put a point on a face into the other bin."""
    if actual.shape != expected.shape:
        return abs(len(actual) / len(expected) - 1)
    tolerance = 1e-3 if actual.is_floating_point() else 0
    return float(((actual - expected).abs() > tolerance).sum() / expected.count_nonzero())


class _Increment(torch.autograd.Function):
    """The least that any op with a gradient in Python can cost."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x + 1

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad + 0


def run_gpu(data: Path, peer: bool, iterations: int) -> list[dict[str, Any]]:
    """Wall time is taken twice. A training step wakes autograd's thread once, not for each op."""
    cases, one = all_cases(data, "cuda"), torch.ones(1, device="cuda", requires_grad=True)
    cases["an empty op"] = Case(lambda: _Increment.apply(one), None, [one])
    rows: list[dict[str, Any]] = []
    steps = []
    for name, case in cases.items():
        rows.append({"case": name})
        steps.append([training_step(case.ours, case.leaves)])
        if peer and case.plain:
            require_agreement(name, share_that_differs(case.ours(), case.plain()), 1e-3)
            steps[-1].append(training_step(case.plain, case.leaves))

    def measure(kind: str, timer: Callable[[list[Step]], list[float]]) -> None:
        for row, both in zip(rows, steps):
            ms, *theirs = timer(both)
            row[f"{kind} ms"] = ms
            for plain_ms in theirs:
                row[f"plain {kind} ms"], row[f"{kind} speed-up"] = plain_ms, plain_ms / ms

    for kind, threads in (("wall", True), ("one-thread", False)):
        with torch.autograd.set_multithreading_enabled(threads):
            measure(kind, lambda both: wall_ms_in_turn(both, iterations))
    measure("GPU", lambda both: [gpu_ms(step, 2) for step in both])
    return rows


def run_cpu(data: Path, peer: bool, iterations: int) -> list[dict[str, Any]]:
    ids = [f"{number:06}" for number in range(7480)]
    with tempfile.TemporaryDirectory() as folder:
        for archive in ("label_2_all.tar.xz", "devkit_car/results.tar.xz"):
            with tarfile.open(data / "kitti" / "eval" / archive) as files:
                for member in filter(tarfile.TarInfo.isfile, files):
                    path = Path(folder, *Path(member.name).parts[-2:])
                    path.parent.mkdir(exist_ok=True)
                    path.write_bytes(files.extractfile(member).read())  # type: ignore[union-attr]
        labels, results = Path(folder, "label_2"), Path(folder, "data")
        ms = wall_ms(lambda _: ts3.metrics.kitti_ap(labels, results, ids), "cpu", iterations, 0)
    return [{"case": "kitti_ap, 7,480 frames", "ms": ms}]
