"""A run of each family of kernels, at sizes that reach its largest use of shared memory."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import nn as spnn
from ..engine.capture import capture
from ..nn import functional as F
from ..tensor import SparseTensor
from .comparing import agree, cloud, compare, module_agrees, random

_SIDE = 10


def _coords(side: int = _SIDE) -> Tensor:
    return (random(1, side, side, side) < 0.3).nonzero()


def _voxels(feats: Tensor, side: int = _SIDE) -> SparseTensor:
    return SparseTensor(feats, _coords(side).to(feats.device), spatial_shape=side)


def _feats(channels: int, side: int = _SIDE) -> Tensor:
    return random(len(_coords(side)), channels, seed=1) - 0.5


def _volume(feats: Tensor) -> Tensor:
    volume = feats.new_zeros(1, _SIDE, _SIDE, _SIDE, feats.shape[1])
    return volume.index_put(tuple(_coords().to(feats.device).T), feats).movedim(4, 1)


def _boxes(count: int, device: str | torch.device) -> Tensor:
    places, sizes, turns = 2 + 6 * cloud(count, seed=3), 2 + cloud(count, seed=4), random(count, 1)
    return torch.cat([places, sizes, 6 * turns], 1).to(device)


def _voxelization(device: str) -> None:
    points = cloud(500) * 8 - 4
    x, rows = F.voxelize(points.to(device), points.to(device), 1.0, reduce="sum")
    cells, expected_rows = points.floor().unique(dim=0, return_inverse=True)
    compare("voxels", x.coords[:, 1:], cells, 0)
    compare("rows", rows, expected_rows, 0)
    compare("sums", x.feats, torch.zeros_like(cells).index_add(0, expected_rows, points), 1e-5)
    queries = _SIDE * cloud(200)
    agree(lambda f: F.devoxelize(_voxels(f), queries.to(f), 1.0), [_feats(8)], device)
    agree(lambda f: F.max_pool3d(_voxels(f), 2).feats, [_feats(8)], device)


def _convolution(device: str, dtype: torch.dtype) -> None:
    # Each has a kernel of its own.
    for channels, groups in ((16, 1), (32, 1), (64, 1), (96, 1), (128, 1), (16, 16), (6, 2)):

        def sparse(feats: Tensor, weight: Tensor, groups: int = groups) -> Tensor:
            return F.conv3d(_voxels(feats), weight, groups=groups).feats

        def dense(feats: Tensor, weight: Tensor, groups: int = groups) -> Tensor:
            out = nn.functional.conv3d(_volume(feats), weight, padding=1, groups=groups)
            return out.movedim(1, 4)[tuple(_coords().T)]

        inputs = [_feats(channels), random(channels, channels // groups, 3, 3, 3, seed=2) - 0.5]
        tf32 = 3e-3 if dtype == torch.float32 else None
        agree(sparse, inputs, device, dtype, reference=dense, tolerance=tf32)


def _large_convolution(device: str) -> None:
    """Some kernels are chosen only for enough rows to fill the card."""
    side = _SIDE if device == "cpu" else 72
    for outputs, dtype in ((96, torch.float16), (128, torch.float16), (128, torch.float32)):
        inputs = [_feats(48, side), random(outputs, 48, 3, 3, 1, seed=2) - 0.5]
        agree(
            lambda f, w: F.conv3d(_voxels(f, side), w).feats, inputs, device, dtype, tolerance=3e-3
        )


def _batch_norm(device: str) -> None:
    def sparse(feats: Tensor) -> Tensor:
        return spnn.BatchNorm(feats.shape[1]).to(feats.device)(_voxels(feats, 24)).feats

    def plain(feats: Tensor) -> Tensor:
        return nn.functional.batch_norm(feats, None, None, training=True)

    for dtype in (torch.float32, torch.float16):
        agree(sparse, [_feats(64, 24)], device, dtype, reference=plain)


def _attention(device: str) -> None:
    def plain(qkv: Tensor, heads: int) -> Tensor:
        parts = qkv.unflatten(1, (3, heads, -1)).permute(1, 2, 0, 3)
        return nn.functional.scaled_dot_product_attention(*parts).transpose(0, 1).flatten(1)

    def sparse(qkv: Tensor, heads: int) -> Tensor:
        return F.attention(_voxels(qkv), heads, patch=len(qkv), order="hilbert").feats

    for heads in (1, 2, 4):
        ours, reference = partial(sparse, heads=heads), partial(plain, heads=heads)
        agree(ours, [_feats(3 * 64)], device, torch.float16, reference=reference)

    def layer_norm(feats: Tensor) -> Tensor:
        return spnn.LayerNorm(64).to(feats)(_voxels(feats)).feats

    agree(layer_norm, [_feats(64)], device)


def _network(device: str, captured: bool = False) -> None:
    side = 16 if device == "cpu" else 48  # fills a large card, and averages out roundings

    def call(network: nn.Module, device: str, dtype: torch.dtype) -> Tensor:
        x = _voxels(_feats(4, side).to(dtype).to(device), side)
        return (capture(network, x) if captured else network)(x).feats

    network = spnn.Sequential(
        *(spnn.Conv3d(4, 32), spnn.BatchNorm(32), spnn.ReLU(), spnn.ResidualBlock(32, 32)),
        spnn.ResidualBlock(32, 64, stride=2),
        spnn.Conv3d(64, 16, 2, stride=2, transposed=True),
    )
    module_agrees(network, call, device, torch.float16, 2e-2)


def _nearest_neighbours(device: str) -> None:
    def plain(x: Tensor, y: Tensor) -> Tensor:
        squared = torch.cdist(x, y).square()
        return torch.cat([squared.amin(2), squared.amin(1)], 1)

    def ours(x: Tensor, y: Tensor) -> Tensor:
        found = F.nn_distance(x, y)
        return torch.cat([found.dist1, found.dist2], 1)

    # The largest cloud that is sorted in shared memory, and one that is not.
    for size in (300, 16384, 20000):
        agree(ours, [cloud(1, size), cloud(1, 400, seed=1)], device, reference=plain)
    agree(F.chamfer_distance, [cloud(2, 16384), cloud(2, 8192, seed=1)], device)


def _grouping(device: str) -> None:
    x, query = cloud(1, 20000), cloud(1, 64, seed=1)
    distances = torch.cdist(query.double(), x.double())
    nearest = distances.topk(8, largest=False).indices
    compare("k nearest", F.knn(query.to(device), x.to(device), 8)[1], nearest, 0)
    first_inside = (distances < 0.2).byte().argsort(descending=True, stable=True)[..., :8]
    compare("balls", F.ball_query(query.to(device), x.to(device), 0.2, 8)[0], first_inside, 0)
    for size in (2048, 20000):
        chosen, points = [0], x[0, :size].double()
        while len(chosen) < 32:
            chosen.append(int(torch.cdist(points, points[chosen]).amin(1).argmax()))
        found = F.farthest_point_sample(x[:, :size].to(device), 32)
        compare("farthest points", found[0], torch.tensor(chosen), 0)


def _earth_mover(device: str) -> None:
    # No plan beats moving every point back. Sizes that do not divide have their own solver.
    x, move = cloud(800), torch.tensor([0.3, 0.4, 0.0])
    for copies, other_copies in ((1, 1), (2, 3)):
        y = (x.flip(0) + move).repeat(other_copies, 1)
        found = F.earth_mover_distance(x.repeat(copies, 1).to(device), y.to(device), tol=0.01)
        compare("distance", found, torch.tensor(0.5), 1.1e-2)
    approximate = partial(F.earth_mover_distance, method="approxmatch")
    agree(approximate, [cloud(2, 256), cloud(2, 256, seed=1)], device, tolerance=1e-2)


def _rotated_boxes(device: str) -> None:
    squares = torch.tensor([[0, 0, 0, 2, 2, 2, turn] for turn in (0, math.pi / 4)]).to(device)
    compare("IoU", F.box_iou3d(squares, squares)[0], torch.tensor([1, math.sqrt(0.5)]), 1e-5)
    boxes, scores = _boxes(300, "cpu"), cloud(300)[:, 0]
    agree(partial(F.box_iou3d, paired=True), [boxes[:99], boxes[99:198]], device, tolerance=1e-3)
    overlaps, kept = F.box_iou_bev(boxes.double(), boxes.double()), list[int]()
    for box in scores.argsort(descending=True).tolist():
        if not (overlaps[box, kept] > 0.3).any():
            kept.append(box)
    compare("NMS", F.nms_bev(boxes.to(device), scores.to(device), 0.3), torch.tensor(kept), 0)


def _roi_pooling(device: str) -> None:
    low = 6 * random(8, 3)
    rois = torch.cat([torch.zeros(8, 1), low, low + 1 + 3 * random(8, 3, seed=1)], 1)
    points = _coords()[:, 1:] + cloud(len(_coords()))

    def scene(feats: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return points.to(feats), feats, _boxes(8, feats.device).to(feats)

    functions: list[Callable[[Tensor], Any]] = [
        lambda f: F.roi_align3d(_voxels(f), rois.to(f), 3),
        lambda f: F.roi_align3d(_volume(f), rois.to(f), 3),
        lambda f: F.roi_pool3d(_volume(f), rois.to(f), 2),
        lambda f: F.roiaware_pool3d(*scene(f), 2),
        lambda f: F.roipoint_pool3d(*scene(f), 16).feats,
    ]
    for function in functions:
        agree(function, [_feats(8)], device)


def _grid_pooling(device: str) -> None:
    def call(pool: nn.Module, device: str, dtype: torch.dtype) -> Tensor:
        boxes = _boxes(32, device).to(torch.promote_types(dtype, torch.float32))
        return pool([_voxels(_feats(32).to(dtype).to(device))], boxes)

    pool = spnn.RoIGridPool([32], 1.0, radii=[2.0], grid_size=3)
    module_agrees(pool, call, device, torch.float32, 1e-2)


def _seeded(check: Callable[[str], None]) -> Callable[[str], None]:
    def run(device: str) -> None:
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)  # layers draw their weights on the CPU
            check(device)

    return run


CHECKS: dict[str, Callable[[str], None]] = {
    "voxels and pooling": _voxelization,
    "convolution, float32": partial(_convolution, dtype=torch.float32),
    "convolution, float16": partial(_convolution, dtype=torch.float16),
    "convolution, bfloat16": partial(_convolution, dtype=torch.bfloat16),
    "convolution, many rows": _large_convolution,
    "batch norm": _batch_norm,
    "attention and layer norm": _attention,
    "fused network": _seeded(_network),
    "captured network": _seeded(partial(_network, captured=True)),
    "nearest neighbours": _nearest_neighbours,
    "grouping and sampling": _grouping,
    "earth mover's distance": _earth_mover,
    "rotated boxes": _rotated_boxes,
    "RoI pooling": _roi_pooling,
    "RoI grid pooling": _seeded(_grid_pooling),
}
