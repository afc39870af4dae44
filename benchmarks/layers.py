"""One submanifold layer with its map cached."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import torchsparse3d.nn as spnn

from . import spconv_peer
from .roofline import roofline_ms
from .scans import Voxels, kitti_batches
from .timing import Step, gpu_ms, relative_error, require_agreement, wall_ms


def layer_steps(layer: Any, make_tensor: Callable[[], Any], feats: torch.Tensor) -> dict[str, Step]:
    """Each step returns its results. Inference is in eval mode, where spconv does less."""
    ours = isinstance(layer, spnn.Conv3d)
    leaf, out_grad = feats.detach().requires_grad_(), feats.flip(0) / 64
    for_inference = copy.deepcopy(layer).eval()
    mapped = {module: module(make_tensor()) for module in (layer, for_inference)}

    def run(module: Any, feats: torch.Tensor) -> torch.Tensor:
        x = mapped[module]
        return (
            module(x.replace_feats(feats)).feats
            if ours
            else module(x.replace_feature(feats)).features
        )

    return {
        "forward": torch.no_grad()(lambda _: run(for_inference, feats)),
        "with backward": lambda _: torch.autograd.grad(
            run(layer, leaf), (leaf, layer.weight), out_grad
        ),
        "with map": torch.no_grad()(lambda _: for_inference(make_tensor())),
    }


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

    steps = layer_steps(conv, voxels.ours, voxels.feats)
    row: dict[str, Any] = {f"{part} ms": measure(step) for part, step in steps.items()}
    if voxels.coords.is_cuda and dtype.itemsize == 2:
        row["roofline ms"] = roofline_ms(conv, voxels.ours())
    if peer:
        spconv_peer.forget_tuning()
        twin = spconv_peer.convolution(conv, 0)
        theirs = layer_steps(twin, lambda: spconv_peer.tensor(voxels), voxels.feats)
        row |= {f"spconv {part}": measure(step) for part, step in theirs.items()}
        row |= {f"{part} speed-up": row[f"spconv {part}"] / row[f"{part} ms"] for part in steps}
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # with more, spconv's CPU kernels race
        out, feats_grad, weight_grad = theirs["forward"](0), *theirs["with backward"](0)
        torch.set_num_threads(threads)
        expected = (out, feats_grad, weight_grad.permute(0, 4, 1, 2, 3))
        actual = (steps["forward"](0), *steps["with backward"](0))
        row["error"] = max(map(relative_error, actual, expected))
        require_agreement(f"{channels} channels", row["error"], 0.05)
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
