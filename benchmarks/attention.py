"""Windowed attention beside a sort for torch's FlashAttention, and Point Transformer V3."""

from pathlib import Path
from typing import Any

import torch

import torchsparse3d as ts3
import torchsparse3d.nn.functional as F

from .scans import Voxels, kitti_batches
from .timing import Step, peak_mib, relative_error, require_agreement, wall_ms, wall_ms_in_turn

HEADS, CHANNELS, WINDOW = 12, 768, 8
LIDAR_OPTIONS: dict[str, Any] = {
    "order": ("z", "z-trans", "hilbert", "hilbert-trans"),
    "enc_patch_size": (1024,) * 5,
    "dec_patch_size": (1024,) * 4,
}


def spheres(samples: int) -> Voxels:
    """Shells of about 20,000 voxels, like the latents of a 3D generator."""
    cells = torch.cartesian_prod(*[torch.arange(88, device="cuda")] * 3)
    shell = cells[((cells - 43.5).norm(dim=1) - 40).abs() < 0.5]
    coords = torch.cat([torch.nn.functional.pad(shell, (1, 0), value=b) for b in range(samples)])
    feats = torch.randn(len(coords), 3 * CHANNELS, device="cuda", dtype=torch.float16)
    return Voxels(feats.requires_grad_(), coords.int(), (88,) * 3, samples)


def by_hand(x: Voxels) -> torch.Tensor:
    batch, i, j, k = (x.coords.long() // x.coords.new_tensor([1, *[WINDOW] * 3])).unbind(1)
    windows, order = (((batch * 64 + i) * 64 + j) * 64 + k).sort()
    lengths = windows.unique_consecutive(return_counts=True)[1]
    starts, most = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int(), int(lengths.max())
    qkv = x.feats.index_select(0, order).unflatten(1, (3, HEADS, -1)).unbind(1)
    flash = torch.ops.aten._flash_attention_forward
    out = flash(*qkv, starts, starts, most, most, 0.0, False, False)[0]
    return out.flatten(1).index_select(0, order.argsort())


def with_gradient(x: Voxels, options: dict[str, int] | None) -> Step:
    seed = torch.randn_like(x.feats[:, :CHANNELS])

    def step(_: int) -> tuple[torch.Tensor, ...]:
        out = by_hand(x) if options is None else F.attention(x.ours(), HEADS, **options).feats
        return out, *torch.autograd.grad(out, x.feats, seed)

    return step


def attention_rows(peer: bool, iterations: int) -> list[dict[str, Any]]:
    rows = []
    for samples in (2, 20):
        x = spheres(samples)
        for options in ({"window": WINDOW}, {"patch": 1024}):
            steps = [with_gradient(x, options)]
            if peer and "window" in options:
                steps.append(with_gradient(x, None))
                error = relative_error(steps[0](0)[0], steps[1](0)[0])
                require_agreement("windows", error, 2e-3)
            times = dict(zip(("ms", "by hand, ms"), wall_ms_in_turn(steps, iterations)))
            case = {"case": f"attention, {options}", "voxels": len(x.coords)}
            rows.append({**case, **times, "MiB": peak_mib(steps[0])})
    return rows


def network_step(model: torch.nn.Module, inputs: list[Voxels], captured: bool) -> Step:
    """A full training step under autocast, or inference if the model is in evaluation mode."""
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    autocast = torch.autocast("cuda", torch.float16, model.training)
    with autocast, torch.set_grad_enabled(model.training):
        call = ts3.capture(model, [x.ours() for x in inputs]) if captured else model

    def step(iteration: int) -> None:
        with autocast, torch.set_grad_enabled(model.training):
            scores = call(inputs[iteration % len(inputs)].ours())
        if model.training:
            scores.float().log_softmax(1)[:, 0].mean().neg().backward()
            optimizer.step()
            optimizer.zero_grad()

    return step


def network_rows(data: Path, iterations: int) -> list[dict[str, Any]]:
    rows = []
    for mode, samples, dtype in (("inference", 1, torch.float16), ("training", 4, torch.float32)):
        model = ts3.models.PointTransformerV3(4, 19, **LIDAR_OPTIONS).to("cuda", dtype)
        model.train(mode == "training")
        inputs = [x.to(dtype) for x in kitti_batches(data, "MinkUNet", samples, "cuda")]
        step = network_step(model, inputs, False)
        row = {"case": f"PTv3 {mode}, batch {samples}", "voxels": len(inputs[0].coords)}
        row |= {"ms": wall_ms(step, "cuda", iterations), "MiB": peak_mib(step)}
        row["captured, ms"] = wall_ms(network_step(model, inputs, True), "cuda", iterations)
        rows.append(row)
    return rows


def run_gpu(data: Path, peer: bool, iterations: int) -> list[dict[str, Any]]:
    return attention_rows(peer, iterations) + network_rows(data, iterations)
