"""Times a few networks on simulated scans, so that any two machines can be compared."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from .. import models
from ..data import SimulatedStreets
from ..nn import functional as F
from ..tensor import SparseTensor

_SECONDS_A_FIGURE = 1.0
# Each network with its voxel size and range.
_NETWORKS: dict[
    str, tuple[Callable[[], nn.Module], tuple[float, ...], tuple[float, ...] | None]
] = {
    "MinkUNet": (lambda: models.MinkUNet(4, 19), (0.05, 0.05, 0.05), None),
    "MinkUNet, half width": (lambda: models.MinkUNet(4, 19, 0.5), (0.05, 0.05, 0.05), None),
    "SECOND": (lambda: models.SecondBackbone(4), (0.05, 0.05, 0.1), (0, -40, -3, 70.4, 40, 1)),
}


def speed_table(device: str) -> Iterator[str]:
    """Lines of Markdown, each as soon as it is measured. Every step builds its maps anew."""
    scan = SimulatedStreets(1)[0].points
    yield "| Network | Voxels | Type | Inference, ms | Forward and backward, ms |"
    yield "|---|--:|---|--:|--:|"
    for name, (make, voxel_size, point_range) in _NETWORKS.items():
        x = F.voxelize(scan[:, :3], scan, voxel_size, point_range=point_range)[0].to(device)
        for dtype in (torch.float16, torch.float32) if x.feats.is_cuda else (torch.float32,):
            inference, training = _times(make().to(device), x, dtype)
            kind = str(dtype).removeprefix("torch.")
            yield f"| {name} | {len(x.feats):,} | {kind} | {inference:.2f} | {training:.2f} |"


def _times(network: nn.Module, x: SparseTensor, dtype: torch.dtype) -> tuple[float, float]:
    feats, coords = x.feats.to(dtype), x.coords

    def forward() -> Tensor:
        with torch.autocast("cuda", dtype) if dtype.itemsize == 2 else contextlib.nullcontext():
            out = network(SparseTensor(feats, coords, spatial_shape=x.spatial_shape, batch_size=1))
        return out if isinstance(out, Tensor) else out[-1].feats

    def train() -> None:
        network.zero_grad()
        forward().float().square().mean().backward()

    training = _median_ms(train, feats.device)
    network.eval()
    with torch.no_grad():
        return _median_ms(forward, feats.device), training


def _median_ms(step: Callable[[], object], device: torch.device) -> float:
    def seconds() -> float:
        start = time.perf_counter()
        step()
        torch.ones(1, device=device).item()  # waits for the device
        return time.perf_counter() - start

    times = [seconds()]  # the first loads the kernels, and does not count
    while sum(times[1:]) < _SECONDS_A_FIGURE:
        times.append(seconds())
    return 1000 * statistics.median(times[1:])
