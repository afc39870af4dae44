"""A small run of each family of kernels, compared with plain torch or a known answer."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from .nn import functional as F
from .tensor import SparseTensor


def _random(*shape: int, seed: int = 0) -> Tensor:
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed))


def _compare(what: str, found: Tensor, expected: Tensor, tolerance: float) -> None:
    """`tolerance` is relative to the largest expected value."""
    if found.shape != expected.shape:
        raise ArithmeticError(f"{what}: shape {list(found.shape)}, not {list(expected.shape)}")
    error = (found.cpu().double() - expected).abs().max() / expected.abs().max()
    if not error <= tolerance:
        raise ArithmeticError(f"{what}: off by {error:.1e}, where {tolerance:.0e} is allowed")


def _voxelization(device: str) -> None:
    points = _random(500, 3) * 8 - 4
    x, rows = F.voxelize(points.to(device), points.to(device), 1.0, reduce="sum")
    cells, expected_rows = points.floor().unique(dim=0, return_inverse=True)
    _compare("voxels", x.coords[:, 1:], cells, 0)
    _compare("rows", rows, expected_rows, 0)
    _compare("sums", x.feats, torch.zeros_like(cells).index_add(0, expected_rows, points), 1e-5)


def _convolution(device: str, dtype: torch.dtype, tolerance: float) -> None:
    channels, coords = 64, (_random(1, 10, 10, 10) < 0.3).nonzero()
    feats = (_random(len(coords), channels, seed=1) - 0.5).to(dtype)
    weight = (_random(channels, channels, 3, 3, 3, seed=2) - 0.5).to(dtype)

    def sparse(feats: Tensor, weight: Tensor) -> Tensor:
        return F.conv3d(SparseTensor(feats, coords.to(device)), weight).feats

    def dense(feats: Tensor, weight: Tensor) -> Tensor:
        volume = feats.new_zeros(1, 10, 10, 10, channels).index_put(tuple(coords.T), feats)
        out = torch.nn.functional.conv3d(volume.movedim(4, 1), weight, padding=1)
        return out.movedim(1, 4)[tuple(coords.T)]

    def with_gradients(function: Callable[..., Tensor], *inputs: Tensor) -> list[Tensor]:
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        out = function(*leaves)
        return [out.detach(), *torch.autograd.grad(out, leaves, leaves[0].detach())]

    found = with_gradients(sparse, feats.to(device), weight.to(device))
    expected = with_gradients(dense, feats.double(), weight.double())
    for what, ours, theirs in zip(("output", "input gradient", "weight gradient"), found, expected):
        _compare(what, ours, theirs, tolerance)


def _nearest_neighbours(device: str) -> None:
    x, y = _random(300, 3), _random(400, 3, seed=1)
    squared = (x[:, None] - y).square().sum(2)
    found = F.nn_distance(x.to(device), y.to(device))
    _compare("distances", found.dist1.flatten(), squared.amin(1), 1e-5)
    _compare("indices", found.idx2.flatten(), squared.argmin(0), 0)


def _earth_mover(device: str) -> None:
    x = _random(128, 3)
    moved = x.flip(0) + torch.tensor([0.3, 0.4, 0.0])  # no plan beats moving every point back
    found = F.earth_mover_distance(x.to(device), moved.to(device), tol=0.005)
    _compare("distance", found, torch.tensor(0.5), 1e-2)


def _rotated_boxes(device: str) -> None:
    squares = torch.tensor([[0, 0, 0, 2, 2, 2, turn] for turn in (0, math.pi / 4)]).to(device)
    _compare("IoU", F.box_iou3d(squares, squares)[0], torch.tensor([1, math.sqrt(0.5)]), 1e-5)
    kept = F.nms_bev(squares, torch.tensor([0.1, 0.9]).to(device), 0.5)
    _compare("NMS", kept, torch.tensor([1]), 0)


CHECKS: dict[str, Callable[[str], None]] = {
    "voxelization": _voxelization,
    # float32 may run as TF32, which has the precision of float16.
    "convolution, float32": functools.partial(_convolution, dtype=torch.float32, tolerance=3e-3),
    "convolution, float16": functools.partial(_convolution, dtype=torch.float16, tolerance=3e-3),
    "nearest neighbours": _nearest_neighbours,
    "earth mover's distance": _earth_mover,
    "rotated boxes": _rotated_boxes,
}
