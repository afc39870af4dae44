"""A SECOND backbone written for spconv, on `compat.spconv`, beside the native one."""

import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

import torchsparse3d as ts3
from torchsparse3d.compat import spconv as stand_in

from . import spconv_peer
from .networks import Engine, inference_step, make_network, training_step
from .scans import Voxels, kitti_batches
from .timing import Step, relative_error, require_agreement, wall_turns

_INPUTS = 3  # that a step rotates through


def second_backbone(spconv: Any, in_channels: int = 4, width: int = 16) -> nn.Module:
    """As detectors write it: z, y, x, with a nested container for each block."""

    def block(conv: nn.Module) -> nn.Module:
        norm = nn.BatchNorm1d(conv.out_channels, eps=1e-3, momentum=0.01)
        return spconv.SparseSequential(conv, norm, nn.ReLU())

    def same(inputs: int, outputs: int, level: int) -> nn.Module:
        return block(
            spconv.SubMConv3d(inputs, outputs, 3, padding=1, bias=False, indice_key=f"subm{level}")
        )

    def down(inputs: int, outputs: int, level: int, *window: Any) -> nn.Module:
        return block(
            spconv.SparseConv3d(inputs, outputs, *window, bias=False, indice_key=f"down{level}")
        )

    def stage(inputs: int, outputs: int, level: int, padding: Any) -> nn.Module:
        entry = down(inputs, outputs, level, 3, 2, padding)
        return spconv.SparseSequential(entry, *(same(outputs, outputs, level) for _ in range(2)))

    class Backbone(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.conv_input = same(in_channels, width, 1)
            self.conv1 = spconv.SparseSequential(same(width, width, 1))
            self.conv2 = stage(width, 2 * width, 2, 1)
            self.conv3 = stage(2 * width, 4 * width, 3, 1)
            self.conv4 = stage(4 * width, 4 * width, 4, (0, 1, 1))
            self.conv_out = down(4 * width, 8 * width, 5, (3, 1, 1), (2, 1, 1), 0)

        def forward(self, x: Any) -> Any:
            x = self.conv2(self.conv1(self.conv_input(x)))
            return self.conv_out(self.conv4(self.conv3(x)))

    return Backbone()


def _matching_models(sample: Voxels, peer: bool) -> dict[str, nn.Module]:
    """The same network, with the same weights, for each engine."""
    native = make_network("SECOND", sample)
    models = {"native": native, "compat": second_backbone(stand_in)}
    if peer:
        models["spconv"] = second_backbone(spconv_peer._spconv())
    state = {
        key: value.permute(0, 4, 3, 2, 1) if value.dim() == 5 else value
        for key, value in zip(models["compat"].state_dict(), native.state_dict().values())
    }
    for name in models.keys() - {"native"}:
        models[name].to(sample.feats.device).load_state_dict(state)
    return models


def _engines(
    data: Path, size: int, device: str, training: bool, peer: bool
) -> Iterator[tuple[str, Engine, list[Voxels]]]:
    batches = kitti_batches(data, "SECOND", size, device)
    dtype = torch.float16 if device == "cuda" and not training else torch.float32
    for name, model in _matching_models(batches[0], peer).items():
        model.to(dtype).train(training)
        own = [batch.to(dtype) for batch in batches]
        if name == "native":
            yield name, Engine(model, Voxels.ours), own
            continue
        kind = (stand_in if name == "compat" else spconv_peer._spconv()).SparseConvTensor
        own = [b._replace(coords=b.coords[:, [0, 3, 2, 1]].contiguous()) for b in own]
        engine = Engine(
            model, lambda b, kind=kind: kind(b.feats, b.coords, b.shape[::-1], b.batch_size)
        )
        yield name, engine, own


def _dense(engine: Engine, voxels: Voxels) -> torch.Tensor:
    out = engine.model(engine.make_tensor(voxels))
    if isinstance(engine.model, ts3.models.SecondBackbone):
        return out[-1].dense().detach()
    return out.dense().detach().permute(0, 1, 4, 3, 2)


def _row(
    data: Path, size: int, device: str, training: bool, peer: bool, iterations: int
) -> dict[str, Any]:
    steps: dict[str, Step] = {}
    outputs = []
    for name, engine, batches in _engines(data, size, device, training, peer):
        with torch.autocast(device, enabled=training), torch.set_grad_enabled(training):
            outputs.append(_dense(engine, batches[0]))
        if training:
            steps[name] = training_step(engine, "SECOND", batches)
        else:
            steps[name] = inference_step(engine, batches)
    row: dict[str, Any] = {"batch": size, "mode": "training" if training else "inference"}
    row["error"] = max(relative_error(out, outputs[0]) for out in outputs)
    require_agreement(f"SECOND {row['mode']}", row["error"], 0.05 if device == "cuda" else 1e-3)
    turns = wall_turns(list(steps.values()), device, -(-iterations // _INPUTS), _INPUTS)
    times = {name: list(map(statistics.median, own)) for name, own in zip(steps, turns)}
    row |= {f"{name} ms": statistics.median(own) for name, own in times.items()}
    for slow, fast in [("compat", "native"), *[("spconv", "compat")] * peer]:
        row[f"{slow} / {fast}"] = statistics.median(a / b for a, b in zip(times[slow], times[fast]))
    return row


def run_gpu(data: Path, peer: bool, iterations: int) -> list[dict[str, Any]]:
    return [
        _row(data, size, "cuda", training, peer, iterations)
        for size in (1, 4)
        for training in (False, True)
    ]


def run_cpu(data: Path, peer: bool, iterations: int) -> list[dict[str, Any]]:
    """Without spconv, whose CPU kernels race; the networks suite times it."""
    return [_row(data, 1, "cpu", False, False, iterations)]
