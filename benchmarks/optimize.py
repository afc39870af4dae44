"""Networks written for spconv: on the stand-in, with and without `optimize`, and on spconv."""

import copy
from pathlib import Path
from typing import Any

import torch

import torchsparse3d as ts3
from torchsparse3d.compat import spconv as stand_in

from . import spconv_peer, styles
from .networks import Engine, inference_step, training_step
from .scans import Voxels, kitti_batches
from .timing import Step, gpu_ms, peak_mib, relative_error, require_agreement, wall_ms_in_turn

# Each network, and the native one whose inputs and loss it takes.
NETWORKS = {
    "U-Net": (styles.UNet, "MinkUNet"),
    "residual backbone": (styles.Backbone, "SECOND"),
    "flat backbone": (styles.FlatBackbone, "SECOND"),
}


def engines_for(network: Any, sample: Voxels, peer: bool) -> dict[str, Engine]:
    """With the same weights, and the running statistics of a real batch."""

    def engine(spconv: Any, model: torch.nn.Module) -> Engine:
        kind = spconv.SparseConvTensor
        return Engine(model, lambda b: kind(b.feats, b.coords, b.shape, b.batch_size))

    torch.manual_seed(0)
    plain = engine(stand_in, network(stand_in).cuda())
    for layer in plain.model.modules():
        if isinstance(layer, torch.nn.BatchNorm1d):
            layer.momentum = 1.0
    with torch.no_grad():
        plain(sample)
    engines = {"stand-in": plain}
    engines["optimized"] = engine(stand_in, ts3.optimize(copy.deepcopy(plain.model)))
    if peer:
        spconv = spconv_peer._spconv()
        engines["spconv"] = engine(spconv, network(spconv).cuda())
        engines["spconv"].model.load_state_dict(plain.model.state_dict())
    return engines


def _dense_rows(engine: Engine, voxels: Voxels) -> torch.Tensor:
    out = engine.model(engine.make_tensor(voxels))
    return out.features.detach()[torch.unique(out.indices, dim=0, return_inverse=True)[1].argsort()]


def _row(
    data: Path, name: str, training: bool, peer: bool, iterations: int
) -> tuple[dict[str, Any], Step]:
    network, native = NETWORKS[name]
    size = 4 if training else 1
    batches = kitti_batches(data, native, size, "cuda")
    if native == "SECOND":
        order = [0, 3, 2, 1]
        batches = [b._replace(coords=b.coords[:, order], shape=b.shape[::-1]) for b in batches]
    engines = engines_for(network, batches[0], peer)
    if peer:
        spconv_peer.forget_tuning()
    if not training:
        batches = [batch.to(torch.float16) for batch in batches]
        for engine in engines.values():
            engine.model.half().eval()
    with torch.autocast("cuda", enabled=training), torch.set_grad_enabled(training):
        outputs = [_dense_rows(engine, batches[0]) for engine in engines.values()]
    row: dict[str, Any] = {"network": name, "batch": size}
    row["mode"] = "training" if training else "inference"
    row["error"] = max(relative_error(out, outputs[0]) for out in outputs)
    require_agreement(f"{name} {row['mode']}", row["error"], 0.1)
    steps = {
        key: training_step(engine, native, batches) if training else inference_step(engine, batches)
        for key, engine in engines.items()
    }
    times = wall_ms_in_turn(list(steps.values()), iterations)
    row |= {f"{key} ms": time for key, time in zip(steps, times)}
    for key in ("stand-in", "optimized"):
        row[f"{key} MiB"] = peak_mib(steps[key])
        if peer:
            row[f"{key} speed-up"] = row["spconv ms"] / row[f"{key} ms"]
    return row, steps["optimized"]


def run_gpu(data: Path, peer: bool, iterations: int) -> list[dict[str, Any]]:
    cases = [
        _row(data, name, training, peer, iterations)
        for name in NETWORKS
        for training in (False, True)
    ]
    return [row | {"optimized GPU ms": gpu_ms(step)} for row, step in cases]
