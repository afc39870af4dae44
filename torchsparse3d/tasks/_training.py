"""The training loop: AdamW, a warm-up and a cosine decay, with checkpoints."""

import contextlib
import dataclasses
import math
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from tqdm import tqdm

from .._devices import has_fast_bfloat16
from .._optional import require
from . import _checkpoint
from ._loading import Items, progress_bar, to_device, training_batches
from ._run import Run, say

if TYPE_CHECKING:
    from ._task import Task

_WEIGHT_DECAY, _LARGEST_GRADIENT = 0.01, 10.0


@dataclasses.dataclass
class Plan:
    steps: int
    batch_size: int
    lr: float
    seed: int
    save_every: int
    eval_every: int | None
    tensorboard: bool


class Training:
    """One run. Its checkpoint holds all that it needs to go on as if it had never stopped."""

    def __init__(
        self, task: "Task", run: Run, plan: Plan, saved: _checkpoint.Checkpoint | None
    ) -> None:
        self.task, self.run, self.plan = task, run, plan
        self.path = run.out and run.out / "checkpoint.pt"
        self.owns_file, self.on_gpu = saved is not None, run.device.type == "cuda"
        self.parameters = list(task.parameters())
        groups: list[dict[str, Any]] = [
            {"params": [p for p in self.parameters if p.dim() > 1]},
            {"params": [p for p in self.parameters if p.dim() <= 1], "weight_decay": 0.0},
        ]
        self.kernels: list[Tensor] = []
        if task._orthogonal_steps:
            # AdamW only keeps their momentum, at a rate of 0.
            self.kernels = [p for p in self.parameters if p.dim() > 2]
            groups[0]["params"] = [p for p in self.parameters if p.dim() == 2]
            groups.append({"params": self.kernels, "lr": 0.0})
        self.optimizer = torch.optim.AdamW(
            groups, betas=(0.9, 0.99), weight_decay=_WEIGHT_DECAY, fused=True
        )
        self.scaler = torch.amp.GradScaler(run.device.type, 2.0**12, enabled=run.amp == "fp16")
        self.step, self.log = 0, None
        torch.manual_seed(plan.seed + 1 + run.rank)
        if saved is not None:
            self._restore(saved)
        if plan.tensorboard and run.out and run.is_main:
            logs = require("torch.utils.tensorboard", "Logging", "tensorboard")
            self.log = logs.SummaryWriter(run.out / "tensorboard", purge_step=self.step + 1)

    def train(self, data: Items, evaluate: Callable[[], object]) -> None:
        """Leaves the task in eval mode. `evaluate` does not change the run."""
        run, plan, first = self.run, self.plan, self.step
        parallel: nn.Module = self.task.train()
        if run.world_size > 1:
            parallel = nn.parallel.DistributedDataParallel(self.task)
        loader = training_batches(
            run, data, range(first, plan.steps), plan.batch_size, plan.seed, self.task.collate
        )
        bar = progress_bar("training", total=plan.steps, initial=first, unit="step")
        began = shown = ready = time.perf_counter()
        waited = 0.0
        with bar, _Signals(defer=run.world_size == 1) as signals:
            for batch in self._saving_on_failure(loader):
                if self.step == first:
                    began = ready = time.perf_counter()
                waited += time.perf_counter() - ready
                with run.autocast():
                    losses = parallel(to_device(batch, run.device))
                self._descend(torch.stack(list(losses.values())).sum())
                last = self.step == plan.steps
                scoring = plan.eval_every and self.step % plan.eval_every == 0 and not last
                if self.step % plan.save_every == 0 or last or scoring or signals.received:
                    self._save()
                # Reading a loss waits for the GPU, so it is done once a second.
                if time.perf_counter() - shown > 1 or last:
                    values = {name: loss.item() for name, loss in losses.items()}
                    bar.set_postfix({k: f"{v:.3g}" for k, v in values.items()}, refresh=False)
                    self.note("loss", values)
                    shown = time.perf_counter()
                bar.update()
                if scoring and not signals.received:
                    paused = time.perf_counter()
                    bar.clear()
                    with signals.at_once():
                        self._evaluate_aside(evaluate)
                    began += time.perf_counter() - paused
                if signals.received:
                    self._stop()
                ready = time.perf_counter()
        self._enter_eval_mode()
        if first < plan.steps:
            spent = ready - began
            say(
                f"{plan.steps - first} steps in {spent:.0f} s, {waited / spent:.1%} of it waiting "
                "for data" + (f"; saved {self.path}" if self.path else "")
            )

    def note(self, group: str, values: Mapping[str, object]) -> None:
        """Logs the numbers among the values, at any depth."""
        for name, value in values.items() if self.log else ():
            if isinstance(value, Mapping):
                self.note(f"{group}/{name}", value)
            elif self.log and isinstance(value, float):
                self.log.add_scalar(f"{group}/{name}", value, self.step)

    def close(self) -> None:
        if self.log:
            self.log.close()

    def _restore(self, saved: _checkpoint.Checkpoint) -> None:
        run = self.run
        self.optimizer.load_state_dict(saved["optimizer"])
        if saved["scaler"]:
            self.scaler.load_state_dict(saved["scaler"])
        if len(saved["random"]) != run.world_size:
            say(f"The run had {len(saved['random'])} processes, so its batches will differ")
        own = saved["random"][run.rank] if run.rank < len(saved["random"]) else {}
        if "cpu" in own:
            torch.set_rng_state(own["cpu"])
        if "cuda" in own and self.on_gpu:
            torch.cuda.set_rng_state(own["cuda"], run.device)
        self.step = saved["step"]
        say(f"Resuming after step {self.step} of {self.plan.steps}")

    def _saving_on_failure(self, loader: Iterable[Any]) -> Iterator[Any]:
        first = self.step
        try:
            yield from loader
        except Exception:
            if self.step > first and self.path:
                self._save(alone=True)
                tqdm.write(f"Saved step {self.step}; the run can resume once the data is mended")
            raise

    def _descend(self, loss: Tensor) -> None:
        self.step += 1
        rate = self.plan.lr * _schedule(self.step, self.plan.steps)
        for group in self.optimizer.param_groups[:2]:
            group["lr"] = rate
        self.optimizer.zero_grad()
        self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self.parameters, _LARGEST_GRADIENT)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        with torch.no_grad():
            for weight in self.kernels:
                step = _orthogonalised(self.optimizer.state[weight]["exp_avg"])
                weight.mul_(1 - rate * _WEIGHT_DECAY).sub_(step, alpha=rate)

    def _save(self, alone: bool = False) -> None:
        """`alone` is for a process that is about to fail, and cannot wait for the others."""
        run = self.run
        if not all(values.isfinite().all() for values in self.task.state_dict().values()):
            raise FloatingPointError(
                f"the weights are not finite at step {self.step}, and were not saved: try a lower "
                "learning rate"
            )
        own = {"cpu": torch.get_rng_state()}
        if self.on_gpu:
            own["cuda"] = torch.cuda.get_rng_state(run.device)
        ranks = range(run.world_size)
        generators = [own if r == run.rank else {} for r in ranks] if alone else run.gather(own)
        if self.path and (run.is_main or alone):
            contents = self.task._contents() | {
                "step": self.step,
                "optimizer": self.optimizer.state_dict(),
                "scaler": self.scaler.state_dict(),
                "random": generators,
            }
            _checkpoint.write(self.path, contents, keep_earlier=not self.owns_file)
        self.owns_file = True

    def _stop(self) -> None:
        self._save()
        advice = f"; --resume --out {self.run.out} continues" if self.path else ""
        raise SystemExit(f"Stopped after step {self.step}{advice}")

    def _evaluate_aside(self, evaluate: Callable[[], object]) -> None:
        say(f"After step {self.step}:")
        with torch.random.fork_rng([self.run.device] * self.on_gpu):
            self._enter_eval_mode()
            evaluate()
        self.task.train()

    def _enter_eval_mode(self) -> None:
        """Every process scores with the first one's statistics, which are those that are saved."""
        if self.run.world_size > 1:
            for buffer in self.task.buffers():
                dist.broadcast(buffer, 0)
        self.task.eval()


class _Signals:
    """Notes a first Ctrl-C or SIGTERM, so that the step can end and be saved.

    Several processes would get it at different steps, so they do not defer it.
    """

    def __init__(self, defer: bool) -> None:
        defer &= threading.current_thread() is threading.main_thread()
        self._numbers = (signal.SIGINT, signal.SIGTERM) if defer else ()
        self.received, self._waits = False, True

    def __enter__(self) -> "_Signals":
        self._earlier = {number: signal.signal(number, self._note) for number in self._numbers}
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, handler)

    @contextlib.contextmanager
    def at_once(self) -> Iterator[None]:
        """A signal ends the block without waiting for it."""
        self._waits = False
        try:
            yield
        except KeyboardInterrupt:
            self.received = True
        finally:
            self._waits = True

    def _note(self, number: int, frame: object) -> None:
        if self.received or not self._waits:
            raise KeyboardInterrupt
        self.received = True


def _orthogonalised(momentum: Tensor) -> Tensor:
    """The Muon step (Jordan et al., 2024): singular values about equal, at AdamW's usual size."""
    x = momentum.flatten(1)
    size = 0.2 * max(x.shape) ** 0.5
    x = (x / (x.norm() + 1e-12)).to(
        torch.bfloat16 if x.is_cuda and has_fast_bfloat16(x.device) else x.dtype
    )
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return size * x.view(momentum.shape)


def _schedule(step: int, steps: int) -> float:
    warmup = max(steps // 10, 1)
    if step <= warmup:
        return step / warmup
    return (1 + math.cos(math.pi * (step - warmup) / (steps + 1 - warmup))) / 2
