"""Windowed attention beside a sort for torch's FlashAttention, and Point Transformer V3.

Pointcept's network runs beside ours if its checkout is on PYTHONPATH.
"""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

import torchsparse3d as ts3
import torchsparse3d.nn.functional as F

from . import pointcept_peer, spconv_peer
from .scans import Voxels, voxelized
from .timing import Step, kernel_ms, peak_mib, relative_error, require_agreement, wall_ms_in_turn

HEADS, CHANNELS, WINDOW = 12, 768, 8
CLASSES = 19
LIDAR_OPTIONS: dict[str, Any] = {
    "order": ("z", "z-trans", "hilbert", "hilbert-trans"),
    "enc_patch_size": (1024,) * 5,
    "dec_patch_size": (1024,) * 4,
}
KERNEL_KINDS = {
    "attention": "attend|patch_grads",
    "fused row layers": "before_attention|after_attention",
    "maps and curves": "sort_rows|curve_keys|patch_starts|_table_|build_index|fill_table",
    "convolutions": r"conv_\w+_kernel|weight_grad_|pack_kernel|sum_partials",
    "torch's products": "nvjet|cutlass|gemm|splitK",
    "layer norms": "normalize_rows|differentiate_rows",
    "GELU and bias sums": "Gelu|Activat|sum_rows|sum_columns|reduce_kernel",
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
                error = relative_error(*(step(0)[0].detach() for step in steps))
                require_agreement("windows", error, 2e-3)
            times = dict(zip(("ms", "by hand, ms"), wall_ms_in_turn(steps, iterations)))
            case = {"case": f"attention, {options}", "voxels": len(x.coords)}
            rows.append({**case, **times, "MiB": peak_mib(steps[0])})
    return rows


def lidar_batches(data: Path, samples: int, device: str) -> list[Voxels]:
    """Three inputs at 5 cm, from four SemanticKITTI scans and their mirror images."""
    paths = sorted(data.glob("semantickitti/sequences/*/velodyne/*.bin"))[:4]
    scans = [torch.from_numpy(np.fromfile(path, np.float32)).view(-1, 4) for path in paths]
    scans += [scan * torch.tensor([1, -1, 1, 1]) for scan in scans]
    return [voxelized(scans[first : first + samples], 0.05, device) for first in range(3)]


def network_step(model: nn.Module, call: Callable[[int], torch.Tensor]) -> Step:
    """A full training step under autocast, or inference if the model is in evaluation mode."""
    if not model.training:
        return torch.no_grad()(call)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    scaler = torch.amp.GradScaler()
    labels = torch.randint(CLASSES, (10**6,), device="cuda")

    def step(iteration: int) -> None:
        with torch.autocast("cuda", torch.float16):
            scores = call(iteration)
            loss = nn.functional.cross_entropy(scores, labels[: len(scores)])
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    return step


def our_step(inputs: list[Voxels], training: bool, captured: bool = False) -> Step:
    model = ts3.models.PointTransformerV3(4, CLASSES, **LIDAR_OPTIONS)
    model.to("cuda", inputs[0].feats.dtype).train(training)
    with torch.autocast("cuda", torch.float16, training), torch.set_grad_enabled(training):
        call = ts3.capture(model, [x.ours() for x in inputs]) if captured else model
    return network_step(model, lambda i: call(inputs[i % len(inputs)].ours()))


def peer_step(inputs: list[Voxels], training: bool) -> Step:
    spconv_peer.forget_tuning()
    model = pointcept_peer.Segmentor(4, CLASSES, **LIDAR_OPTIONS)
    model.to("cuda", inputs[0].feats.dtype).train(training)
    batches = list(map(pointcept_peer.batch_of, inputs))
    return network_step(model, lambda i: model(batches[i % len(batches)]))


@torch.no_grad()
def error_against_pointcept(x: Voxels) -> float:
    """Of the scores under autocast, with its weights, and nothing drawn at random."""
    options = LIDAR_OPTIONS | {"drop_path": 0.0, "shuffle_orders": False}
    theirs = pointcept_peer.Segmentor(4, CLASSES, **options).cuda()
    for module in theirs.modules():
        module.shuffle_orders = False  # its poolings do not take the option
    ours = ts3.models.PointTransformerV3(4, CLASSES, **options).cuda()
    ours.load_state_dict(ts3.compat.convert_state_dict(theirs.state_dict(), ours, "pointcept"))
    with torch.autocast("cuda", torch.float16):
        return relative_error(ours(x.ours()), theirs(pointcept_peer.batch_of(x)))


def busy_ms(step: Step) -> dict[str, float]:
    """The GPU's time in a step, by kind of kernel."""
    times = dict.fromkeys([*KERNEL_KINDS, "other"], 0.0)
    for kernel, ms in kernel_ms(step, 3).items():
        kinds = (kind for kind, names in KERNEL_KINDS.items() if re.search(names, kernel))
        times[next(kinds, "other")] += ms
    return {"GPU ms": sum(times.values()), **times}


def network_rows(data: Path, peer: bool, iterations: int) -> list[dict[str, Any]]:
    rows, our_steps = [], []
    peer = peer and pointcept_peer.is_installed()
    for training, samples, dtype in ((False, 1, torch.float16), (True, 4, torch.float32)):
        inputs = [x.to(dtype) for x in lidar_batches(data, samples, "cuda")]
        steps = {"": our_step(inputs, training), "captured, ": our_step(inputs, training, True)}
        if peer:
            steps["Pointcept, "] = peer_step(inputs, training)
        case = f"PTv3 {'training' if training else 'inference'}, batch {samples}"
        row = {"case": case, "voxels": len(inputs[0].coords)}
        for name, ms in zip(steps, wall_ms_in_turn(list(steps.values()), iterations)):
            row[f"{name}ms"] = ms
        del steps["captured, "]  # a graph keeps its memory
        rows.append(row | {f"{name}MiB": peak_mib(step) for name, step in steps.items()})
        our_steps.append(steps[""])
    if peer:
        rows[-1]["error"] = error = error_against_pointcept(inputs[0])
        require_agreement("PTv3", error, 0.02)
    return [row | busy_ms(step) for row, step in zip(rows, our_steps)]


def run_gpu(data: Path, peer: bool, iterations: int) -> list[dict[str, Any]]:
    return attention_rows(peer, iterations) + network_rows(data, peer, iterations)
