"""The training loop that the examples share.

parser = argument_parser(__doc__)
with start("name", parser, lambda args: {"steps": 100, "batch_size": 4, "lr": 1e-3}) as run:
    model = Network().to(run.device)
    train(run, model, data, lambda model, batch: loss(model(batch[0]), batch[1]))
    scores = run.gather([score(model, batch) for batch in batches(run, held_out)])
"""

import math
import os
import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import _checkpoint
import numpy as np
import torch
import torch.distributed as dist
from _run import Run, argument_parser, at_least, positive, start
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm

import torchsparse3d as ts3

__all__ = [
    "Run",
    "argument_parser",
    "at_least",
    "batches",
    "load_weights",
    "positive",
    "start",
    "to_device",
    "train",
]

Collate = Callable[[list[Any]], Any]
# A scalar, or named scalars that are summed and shown one by one.
LossFunction = Callable[[nn.Module, Any], Tensor | Mapping[str, Tensor]]


def train(
    run: Run,
    model: nn.Module,
    data: Any,
    loss_function: LossFunction,
    *,
    collate: Collate = ts3.sparse_collate_fn,
    evaluate: Callable[[], object] | None = None,
    weight_decay: float = 0.01,
    clip: float = 10.0,
    find_unused_parameters: bool = False,
) -> None:
    """Trains with AdamW, a warm-up and a cosine decay, and leaves the model in eval mode.

    With --checkpoint it only loads the weights. `loss_function(model, batch)` runs under autocast
    with the batch on the device. `data[i]` may draw from the global generators of torch, NumPy and
    Python: they are seeded for each sample, so a resumed run sees what an unbroken one would.
    `evaluate()` prints scores, as often as --eval-every says; it does not change the run.
    """
    args = run.args
    if run.saved is not None:
        load_weights(run, model)
    if args.checkpoint is not None:
        return
    if len(data) == 0:
        raise ValueError("there is no training data")
    if args.eval_every and evaluate is None:
        raise ValueError("this example has no scores for --eval-every")
    if args.sync_bn and run.world_size > 1:
        nn.SyncBatchNorm.convert_sync_batchnorm(model)
    parallel = model.train()
    if run.world_size > 1:
        parallel = nn.parallel.DistributedDataParallel(
            model, find_unused_parameters=find_unused_parameters
        )
    state = _State(run, model, weight_decay)
    first = state.begin()
    save_every = args.save_every or min(max(args.steps // 10, 1), 500)
    loader = _loader(run, _Draws(data, args.seed), _draws_by_step(run, first), collate)
    bar = _bar(run, "training", total=args.steps, initial=first, unit="step")
    parameters = list(model.parameters())
    began = shown = ready = time.perf_counter()
    waited = 0.0
    for step, batch in enumerate(loader, first + 1):
        if step == first + 1:
            began = ready = time.perf_counter()
        waited += time.perf_counter() - ready
        for group in state.optimizer.param_groups:
            group["lr"] = args.lr * _schedule(step, args.steps)
        with run.autocast():
            result = loss_function(parallel, to_device(batch, run.device))
        losses = result if isinstance(result, Mapping) else {"loss": result}
        state.optimizer.zero_grad()
        state.scaler.scale(torch.stack(list(losses.values())).sum()).backward()
        state.scaler.unscale_(state.optimizer)
        nn.utils.clip_grad_norm_(parameters, clip)
        state.scaler.step(state.optimizer)
        state.scaler.update()
        if step % save_every == 0 or step == args.steps:
            state.save(step)
        # Reading a loss waits for the GPU, so it is done once a second.
        if time.perf_counter() - shown > 1 or step == args.steps:
            bar.set_postfix({k: f"{v.item():.3g}" for k, v in losses.items()}, refresh=False)
            shown = time.perf_counter()
        bar.update()
        if evaluate and args.eval_every and step % args.eval_every == 0 and step < args.steps:
            paused = time.perf_counter()
            bar.clear()
            run.print(f"After step {step}:")
            with torch.random.fork_rng([run.device] * (run.device.type == "cuda")):
                _enter_eval_mode(run, model)
                evaluate()
            model.train()
            began += time.perf_counter() - paused
        ready = time.perf_counter()
    bar.close()
    _enter_eval_mode(run, model)
    if first < args.steps:
        spent = ready - began
        run.print(
            f"{args.steps - first} steps in {spent:.0f} s, {waited / spent:.1%} of it waiting for "
            f"data; saved {state.path}"
        )


def batches(
    run: Run,
    data: Any,
    batch_size: int = 1,
    *,
    collate: Collate = ts3.sparse_collate_fn,
    title: str = "evaluating",
) -> Iterator[Any]:
    """This process's share of `data`, in order and on the device. No sample comes twice."""
    own = range(run.rank, len(data), run.world_size)
    groups = [own[first : first + batch_size] for first in range(0, len(own), batch_size)]
    for batch in _bar(run, title, iterable=_loader(run, data, groups, collate), leave=False):
        yield to_device(batch, run.device)


def to_device(value: Any, device: torch.device) -> Any:
    if isinstance(value, Tensor | ts3.SparseTensor):
        return value.to(device, non_blocking=device.type == "cuda")
    if isinstance(value, Mapping):
        return {key: to_device(item, device) for key, item in value.items()}
    if isinstance(value, tuple | list):
        items = [to_device(item, device) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


def _enter_eval_mode(run: Run, model: nn.Module) -> None:
    """Every process scores with the first one's statistics, which are those that are saved."""
    if run.world_size > 1:
        for buffer in model.buffers():
            dist.broadcast(buffer, 0)
    model.eval()


def _schedule(step: int, steps: int) -> float:
    warmup = max(steps // 10, 1)
    if step <= warmup:
        return step / warmup
    return (1 + math.cos(math.pi * (step - warmup) / (steps + 1 - warmup))) / 2


def _bar(run: Run, title: str, **options: Any) -> Any:
    # A log file gets a line now and then, and a terminal a smooth bar.
    interval = 0.1 if os.isatty(2) else 10
    return tqdm(desc=title, disable=not run.is_main, mininterval=interval, **options)


def _loader(run: Run, data: Any, groups: Sequence[Sequence[int]], collate: Collate) -> DataLoader:
    return DataLoader(
        data,
        batch_sampler=groups,  # type: ignore[arg-type]
        collate_fn=collate,
        num_workers=min(run.args.workers, len(groups) // 8),
        pin_memory=run.device.type == "cuda",
        generator=torch.Generator(),  # or starting it would advance the global one
    )


def _draws_by_step(run: Run, first: int) -> list[range]:
    size = run.args.batch_size
    starts = ((step * run.world_size + run.rank) * size for step in range(first, run.args.steps))
    return [range(begin, begin + size) for begin in starts]


class _Draws(Dataset):
    """An endless run of shuffled epochs, in which a sample depends on its position alone."""

    def __init__(self, data: Any, seed: int) -> None:
        self.data, self.seed = data, seed
        self.epoch, self.order = -1, np.empty(0, np.int64)

    def __getitem__(self, draw: int) -> Any:
        epoch, position = divmod(draw, len(self.data))
        if epoch != self.epoch:
            self.epoch = epoch
            self.order = np.random.default_rng([self.seed, epoch]).permutation(len(self.data))
        seed = int(np.random.SeedSequence([self.seed, epoch, position]).generate_state(1)[0])
        random.seed(seed)
        np.random.seed(seed)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return self.data[int(self.order[position])]


def load_weights(run: Run, model: nn.Module) -> nn.Module:
    """The model, in eval mode, with the weights of the run's checkpoint."""
    assert run.saved is not None
    try:
        model.load_state_dict(run.saved["model"])
    except RuntimeError as error:
        cause = str(error).splitlines()[1].strip()[:200]
        raise ValueError(
            f"the checkpoint holds another model than the options ask for: {cause}"
        ) from None
    return model.eval()


class _State:
    """All that must survive for a run to continue. The schedule depends on the step alone."""

    def __init__(self, run: Run, model: nn.Module, weight_decay: float) -> None:
        self.run, self.model = run, model
        self.path: Path = run.args.out / "checkpoint.pt"
        self.on_gpu = run.device.type == "cuda"
        groups: list[dict[str, Any]] = [
            {"params": [p for p in model.parameters() if p.dim() > 1]},
            {"params": [p for p in model.parameters() if p.dim() <= 1], "weight_decay": 0.0},
        ]
        self.optimizer = torch.optim.AdamW(
            groups, betas=(0.9, 0.99), weight_decay=weight_decay, fused=True
        )
        self.scaler = torch.amp.GradScaler(run.device.type, 2.0**12, enabled=run.args.amp == "fp16")

    def begin(self) -> int:
        """Restores the run to resume, if there is one. Returns the steps already done."""
        run, saved = self.run, self.run.saved
        torch.manual_seed(run.args.seed + 1 + run.rank)
        if saved is None:
            if run.is_main and self.path.exists():
                run.print(f"Moved the earlier checkpoint to {_checkpoint.set_aside(self.path)}")
            return 0
        self.optimizer.load_state_dict(saved["optimizer"])
        if saved["scaler"]:
            self.scaler.load_state_dict(saved["scaler"])
        if len(saved["random"]) != run.world_size:
            run.print(f"The run had {len(saved['random'])} processes, so its batches will differ")
        own = saved["random"][run.rank] if run.rank < len(saved["random"]) else {}
        if "cpu" in own:
            torch.set_rng_state(own["cpu"])
        if "cuda" in own and self.on_gpu:
            torch.cuda.set_rng_state(own["cuda"], run.device)
        run.print(f"Resuming after step {saved['step']} of {run.args.steps}")
        return saved["step"]

    def save(self, step: int) -> None:
        run = self.run
        values = [
            t for t in self.model.state_dict().values() if t.is_floating_point() and t.numel()
        ]
        if not nn.utils.get_total_norm(values, math.inf).isfinite():
            raise FloatingPointError(
                f"the weights are not finite at step {step}, and were not saved: try a lower --lr"
            )
        own = {"cpu": torch.get_rng_state()}
        if self.on_gpu:
            own["cuda"] = torch.cuda.get_rng_state(run.device)
        generators = run.gather(own)
        if run.is_main:
            config = run.config()
            contents = {
                "config": config,
                "paths": [name for name in config if isinstance(getattr(run.args, name), Path)],
                "step": step,
                "model": self.model.state_dict(),
                "optimizer": self.optimizer.state_dict(),
                "scaler": self.scaler.state_dict(),
                "random": generators,
            }
            _checkpoint.save(self.path, run.example, contents)
