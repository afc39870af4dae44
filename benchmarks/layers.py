"""One submanifold layer with its map cached."""

from pathlib import Path
from typing import Any

import torch

import torchsparse3d.nn as spnn

from . import spconv_peer
from .roofline import roofline_ms
from .scans import Voxels, kitti_batches
from .timing import Step, gpu_ms, relative_error, require_agreement, wall_ms


def layer_steps(layer: Any, x: Any, feats: torch.Tensor) -> tuple[torch.Tensor, Step, Step]:
    """The layer's output, and steps for forward and for forward + backward."""
    ours = isinstance(layer, spnn.Conv3d)
    x = layer(x)  # its output carries the map
    leaf = feats.detach().requires_grad_()
    out_grad = torch.randn_like(feats)

    def run(feats: torch.Tensor) -> torch.Tensor:
        return (
            layer(x.replace_feats(feats)).feats
            if ours
            else layer(x.replace_feature(feats)).features
        )

    @torch.no_grad()
    def forward(_: int) -> torch.Tensor:
        return run(feats)

    return (
        forward(0),
        forward,
        lambda _: torch.autograd.grad(run(leaf), (leaf, layer.weight), out_grad),
    )


def compare_layer(
    voxels: Voxels,
    channels: int,
    dtype: torch.dtype,
    peer: bool,
    iterations: int,
    **options: Any,
) -> dict[str, Any]:
    """GPU-busy time on CUDA, and wall time on the CPU. "With map" is a forward on new voxels."""
    device = voxels.coords.device
    voxels = voxels._replace(
        feats=torch.randn(len(voxels.coords), channels, device=device).to(dtype)
    )
    conv = spnn.Conv3d(channels, channels, **options).to(device, dtype)

    def measure(step: Step) -> float:
        return (
            gpu_ms(step, min(iterations, 10))
            if voxels.coords.is_cuda
            else wall_ms(step, "cpu", iterations, 1)
        )

    out, forward, both = layer_steps(conv, voxels.ours(), voxels.feats)
    row: dict[str, Any] = {"forward ms": measure(forward), "with backward ms": measure(both)}
    row["with map ms"] = measure(torch.no_grad()(lambda _: conv(voxels.ours())))
    if voxels.coords.is_cuda and dtype.itemsize == 2:
        row["roofline ms"] = roofline_ms(conv, voxels.ours())
    if peer:
        twin = spconv_peer.convolution(conv, 0)
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # with more, spconv's CPU kernels race
        theirs, forward, both = layer_steps(twin, spconv_peer.tensor(voxels), voxels.feats)
        torch.set_num_threads(threads)
        row |= {"spconv forward": measure(forward), "spconv with backward": measure(both)}
        row["spconv with map"] = measure(
            torch.no_grad()(lambda _: twin(spconv_peer.tensor(voxels)))
        )
        for part in ("forward", "with backward", "with map"):
            row[f"{part} speed-up"] = row[f"spconv {part}"] / row[f"{part} ms"]
        row["error"] = relative_error(theirs, out)
        require_agreement(f"{channels} channels", row["error"], 0.02)
    return row


def run_gpu(data: Path, peer: bool, iterations: int) -> list[dict[str, Any]]:
    voxels = kitti_batches(data, "MinkUNet", 4, "cuda")[0]
    return [
        {"channels": channels} | compare_layer(voxels, channels, torch.float16, peer, iterations)
        for channels in (16, 32, 64, 128, 256)
    ]


def run_cpu(data: Path, peer: bool, iterations: int) -> list[dict[str, Any]]:
    voxels = kitti_batches(data, "MinkUNet", 1, "cpu")[0]
    return [
        {"channels": channels} | compare_layer(voxels, channels, torch.float32, peer, iterations)
        for channels in (16, 32, 64, 128)
    ]
