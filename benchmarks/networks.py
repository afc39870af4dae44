"""Whole networks, with the maps built anew in every iteration."""

import copy
import itertools
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

import torchsparse3d as ts3

from . import spconv_peer
from .generality import sm80_path
from .roofline import roofline_ms
from .scans import Voxels, kitti_batches
from .timing import (
    Step,
    gpu_ms,
    peak_mib,
    relative_error,
    require_agreement,
    wall_ms_in_turn,
)

CLASSES = 19


class Engine(NamedTuple):
    model: nn.Module
    make_tensor: Callable[[Voxels], Any]

    def __call__(self, voxels: Voxels) -> torch.Tensor:
        return _features(self.model(self.make_tensor(voxels)))

    def comparable(self, voxels: Voxels) -> torch.Tensor:
        out = self.model(self.make_tensor(voxels))
        return spconv_peer.sorted_feats(out) if hasattr(out, "features") else _features(out)


def _features(out: Any) -> torch.Tensor:
    return out[-1].feats if isinstance(out, tuple) else getattr(out, "features", out)


def make_network(name: str, sample: Voxels) -> nn.Module:
    """Random weights, with the running statistics of a real batch, so activations keep scale."""
    torch.manual_seed(0)
    model = ts3.models.MinkUNet(4, CLASSES) if name == "MinkUNet" else ts3.models.SecondBackbone(4)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm1d):
            layer.momentum = 1.0
    with torch.no_grad():
        model.to(sample.feats.device)(sample.ours())
    return model


def inference_step(engine: Engine, batches: list[Voxels]) -> Step:
    @torch.no_grad()
    def step(iteration: int) -> None:
        engine(batches[iteration % len(batches)])

    return step


def loss_of(name: str, batches: list[Voxels]) -> Callable[[torch.Tensor, int], torch.Tensor]:
    if name != "MinkUNet":
        return lambda out, _: out.float().square().mean()
    labels = [torch.randint(CLASSES, (len(b.feats),), device=b.feats.device) for b in batches]
    return lambda out, i: nn.functional.cross_entropy(out, labels[i % len(labels)])


def training_step(engine: Engine, name: str, batches: list[Voxels]) -> Step:
    optimizer = torch.optim.SGD(engine.model.parameters(), lr=1e-3, momentum=0.9, fused=True)
    scaler = torch.amp.GradScaler("cuda")
    loss_for = loss_of(name, batches)

    def step(iteration: int) -> None:
        with torch.autocast("cuda", torch.float16):
            loss = loss_for(engine(batches[iteration % len(batches)]), iteration)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    return step


class Floor(nn.Module):
    """A model's parameters and output with no work behind them. A training step on it takes what
    the loss, autograd, the scaler and the optimiser take, which no engine can save."""

    def __init__(self, engine: Engine, sample: Voxels) -> None:
        super().__init__()
        self.weights = nn.ParameterList(p.detach().clone() for p in engine.model.parameters())
        with torch.autocast("cuda", torch.float16):
            out = engine(sample).detach()
        self.results = (out, [torch.zeros_like(p) for p in self.weights], list(self.weights))

    def forward(self, _: Any) -> torch.Tensor:
        return _Nothing.apply(self.results, *self.results[2])


class _Nothing(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, results: Any, *parameters: torch.Tensor) -> torch.Tensor:
        out, ctx.grads, _ = results
        return out.detach()

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, *map(torch.Tensor.detach, ctx.grads)


def gpu_cases(data: Path, peer: bool) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """Each row so far, and the step and model of each of its engines."""
    for name, size, mode in itertools.product(
        ("MinkUNet", "SECOND"), (1, 4), ("inference", "training")
    ):
        batches = kitti_batches(data, name, size, "cuda")
        model = make_network(name, batches[0])
        training = mode == "training"
        if not training:
            model, batches = model.half().eval(), [b.to(torch.float16) for b in batches]
        with (
            torch.autocast("cuda", torch.float16, enabled=training),
            torch.set_grad_enabled(training),
        ):
            captured = ts3.capture(copy.deepcopy(model), [batch.ours() for batch in batches])
        engines = {"eager": Engine(model, Voxels.ours), "captured": Engine(captured, Voxels.ours)}
        if peer:
            if not training:  # the first case of each size
                spconv_peer.forget_tuning()
            engines["spconv"] = Engine(
                spconv_peer.network(model).train(training), spconv_peer.tensor
            )

        row: dict[str, Any] = {"network": name, "batch": size, "mode": mode}
        if not training:
            row["roofline ms"] = sum(roofline_ms(model, b.ours()) for b in batches) / len(batches)
        with (
            torch.autocast("cuda", torch.float16, enabled=training),
            torch.set_grad_enabled(training),
        ):
            outputs = [engine.comparable(batches[0]).detach() for engine in engines.values()]
        row["error"] = max(relative_error(out, outputs[0]) for out in outputs)
        require_agreement(f"{name} {mode}", row["error"], 0.05)
        steps = {
            key: (
                training_step(e, name, batches) if training else inference_step(e, batches),
                e.model,
            )
            for key, e in engines.items()
        }
        if training:
            floor = Floor(engines["eager"], batches[0])
            steps["floor"] = (training_step(Engine(floor, id), name, batches[:1]), floor)
        yield row, steps


def run_gpu(data: Path, peer: bool, iterations: int) -> list[dict[str, Any]]:
    warnings.filterwarnings("error", ".*ran eagerly")
    cases = []
    for row, engines in gpu_cases(data, peer):
        times = wall_ms_in_turn([step for step, _ in engines.values()], iterations)
        row |= {f"{key} ms": time for key, time in zip(engines, times)}
        for key, (step, model) in engines.items():
            if key in ("eager", "spconv"):
                copies = 2 if model.training else 1  # the optimiser's momentum is the second
                row[f"{key} MiB"] = peak_mib(step, [*model.parameters()] * copies)
        for key in ("eager", "captured") if peer else ():
            row[f"{key} speed-up"] = row["spconv ms"] / row[f"{key} ms"]
        cases.append((row, {key: engines[key][0] for key in engines.keys() & {"eager", "spconv"}}))
    for row, steps in cases:
        row["eager GPU ms"] = gpu_ms(steps["eager"])
        if row["batch"] == 4:
            with sm80_path(True):
                row["sm_80 GPU ms"] = gpu_ms(steps["eager"])
            if peer:
                spconv_peer.forget_tuning()
                row["spconv GPU ms"] = gpu_ms(steps["spconv"])
    return [row for row, _ in cases]


def run_cpu(data: Path, peer: bool, iterations: int) -> list[dict[str, Any]]:
    return [_cpu_row(data, name, peer, iterations) for name in ("MinkUNet", "SECOND")]


def _cpu_row(data: Path, name: str, peer: bool, iterations: int) -> dict[str, Any]:
    batches = kitti_batches(data, name, 1, "cpu")[:1]
    ours = Engine(make_network(name, batches[0]).eval(), Voxels.ours)
    row: dict[str, Any] = {"network": name, "threads": torch.get_num_threads()}
    learner, loss_for = (
        Engine(copy.deepcopy(ours.model).train(), Voxels.ours),
        loss_of(name, batches),
    )
    outputs: list[torch.Tensor] = []
    steps: dict[str, Step] = {
        "training forward": lambda _: outputs.append(learner(batches[0])),
        "backward": lambda _: loss_for(outputs.pop(), 0).backward(),
        "forward": inference_step(ours, batches),
    }
    if peer:
        theirs = Engine(spconv_peer.network(ours.model).eval(), spconv_peer.tensor)
        steps["spconv"] = inference_step(theirs, batches)
    times = wall_ms_in_turn(list(steps.values()), iterations, "cpu")
    row |= {f"{key} ms": time for key, time in zip(steps, times)}
    if peer:
        row["speed-up"] = row["spconv ms"] / row["forward ms"]
        torch.set_num_threads(1)  # with more, spconv's CPU kernels race
        with torch.no_grad():
            row["error"] = relative_error(*(e.comparable(batches[0]) for e in (theirs, ours)))
        torch.set_num_threads(row["threads"])
        require_agreement(name, row["error"], 1e-3)
    return row
