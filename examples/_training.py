"""The training loop that the examples share.

parser = argument_parser(__doc__)
with start("name", parser, lambda args: {"steps": 100, "batch_size": 4, "lr": 1e-3}) as run:
    model = Network().to(run.device)
    train(run, model, data, lambda model, batch: loss(model(batch[0]), batch[1]))
    scores = run.gather([score(model, batch) for batch in batches(run, held_out)])
"""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import _checkpoint
import torch
import torch.distributed as dist
from _loading import Collate, batches, progress_bar, to_device, training_batches
from _run import Run, argument_parser, at_least, positive, start
from torch import Tensor, nn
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
    loader = training_batches(run, data, first, collate)
    bar = progress_bar(run, "training", total=args.steps, initial=first, unit="step")
    began = shown = ready = time.perf_counter()
    waited = 0.0
    with bar, _deferred_signals(run) as signals:
        for step, batch in enumerate(_saving_on_failure(loader, state, first), first + 1):
            if step == first + 1:
                began = ready = time.perf_counter()
            waited += time.perf_counter() - ready
            with run.autocast():
                result = loss_function(parallel, to_device(batch, run.device))
            losses = result if isinstance(result, Mapping) else {"loss": result}
            rate = args.lr * _schedule(step, args.steps)
            state.descend(torch.stack(list(losses.values())).sum(), rate, clip)
            if signals:
                state.save(step)
                raise SystemExit(f"Stopped after step {step}; --resume --out {args.out} continues")
            scoring = args.eval_every and step % args.eval_every == 0 and step < args.steps
            if step % save_every == 0 or step == args.steps or scoring:
                state.save(step)
            # Reading a loss waits for the GPU, so it is done once a second.
            if time.perf_counter() - shown > 1 or step == args.steps:
                bar.set_postfix({k: f"{v.item():.3g}" for k, v in losses.items()}, refresh=False)
                shown = time.perf_counter()
            bar.update()
            if evaluate and scoring:
                paused = time.perf_counter()
                bar.clear()
                run.print(f"After step {step}:")
                signals.append(0)  # the step is saved, so a signal need not wait for the scores
                _evaluate_aside(run, model, evaluate)
                signals.remove(0)
                began += time.perf_counter() - paused
            ready = time.perf_counter()
    _enter_eval_mode(run, model)
    if first < args.steps:
        spent = ready - began
        run.print(
            f"{args.steps - first} steps in {spent:.0f} s, {waited / spent:.1%} of it waiting for "
            f"data; saved {state.path}"
        )


def _saving_on_failure(loader: Iterable[Any], state: "_State", first: int) -> Iterator[Any]:
    """Saves the steps done when a sample cannot be read."""
    done = first
    try:
        for batch in loader:
            yield batch
            done += 1
    except Exception:
        if done > first:
            state.save(done, alone=True)
            tqdm.write(f"Saved step {done}; --resume continues once the data is mended")
        raise


@contextlib.contextmanager
def _deferred_signals(run: Run) -> Iterator[list[int]]:
    """Notes a first Ctrl-C or SIGTERM, so that the step can end and be saved.

    Several processes would get it at different steps, so they stop at once.
    """
    received: list[int] = []
    alone = run.world_size == 1 and threading.current_thread() is threading.main_thread()

    def note(number: int, frame: Any) -> None:
        if received:
            raise KeyboardInterrupt
        received.append(number)

    earlier = {n: signal.signal(n, note) for n in (signal.SIGINT, signal.SIGTERM) if alone}
    try:
        yield received
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def _evaluate_aside(run: Run, model: nn.Module, evaluate: Callable[[], object]) -> None:
    with torch.random.fork_rng([run.device] * (run.device.type == "cuda")):
        _enter_eval_mode(run, model)
        evaluate()
    model.train()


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
        self.run, self.model, self.parameters = run, model, list(model.parameters())
        self.path: Path = run.args.out / "checkpoint.pt"
        self.owns_file = run.saved is not None
        self.on_gpu = run.device.type == "cuda"
        groups: list[dict[str, Any]] = [
            {"params": [p for p in self.parameters if p.dim() > 1]},
            {"params": [p for p in self.parameters if p.dim() <= 1], "weight_decay": 0.0},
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

    def descend(self, loss: Tensor, rate: float, clip: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        self.optimizer.zero_grad()
        self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self.parameters, clip)
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def save(self, step: int, alone: bool = False) -> None:
        """`alone` is for a process that is about to fail, and cannot wait for the others."""
        run = self.run
        values = [
            t for t in self.model.state_dict().values() if t.is_floating_point() and t.numel()
        ]
        if not all(t.isfinite().all() for t in values):
            raise FloatingPointError(
                f"the weights are not finite at step {step}, and were not saved: try a lower --lr"
            )
        own = {"cpu": torch.get_rng_state()}
        if self.on_gpu:
            own["cuda"] = torch.cuda.get_rng_state(run.device)
        ranks = range(run.world_size)
        generators = [own if r == run.rank else {} for r in ranks] if alone else run.gather(own)
        if run.is_main or alone:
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
            _checkpoint.save(self.path, run.example, contents, keep_earlier=not self.owns_file)
        self.owns_file = True
