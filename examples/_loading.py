"""Batches for training and for scoring, split between processes."""

import multiprocessing
import os
import random
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from _run import Run
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Subset
from tqdm import tqdm

import torchsparse3d as ts3

Collate = Callable[[list[Any]], Any]


def training_batches(run: Run, data: Any, first: int, collate: Collate) -> Iterable[Any]:
    """This process's batches from step `first` on, in host memory."""
    size = run.args.batch_size
    starts = ((step * run.world_size + run.rank) * size for step in range(first, run.args.steps))
    groups = [range(begin, begin + size) for begin in starts]
    return _loader(run, _Draws(data, run.args.seed), groups, collate)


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
    for batch in progress_bar(
        run, title, iterable=_loader(run, data, groups, collate), leave=False
    ):
        yield to_device(batch, run.device)


def check_files(data: Any, read: int) -> None:
    """Finds missing and damaged files before training does: all that is quick, and `read` items."""
    source = data.dataset if isinstance(data, Subset) else data
    if hasattr(source, "_check_files"):
        source._check_files()
    for index in range(0, len(data), max(-(-len(data) // read), 1)):
        data[index]


def to_device(value: Any, device: torch.device) -> Any:
    if isinstance(value, Tensor | ts3.SparseTensor):
        return value.to(device, non_blocking=device.type == "cuda")
    if isinstance(value, Mapping):
        return {key: to_device(item, device) for key, item in value.items()}
    if isinstance(value, tuple | list):
        items = [to_device(item, device) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


def progress_bar(run: Run, title: str, **options: Any) -> Any:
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
        worker_init_fn=_leave_signals_to_the_main_process,
    )


def _leave_signals_to_the_main_process(worker: int) -> None:
    """Terminals and job schedulers signal every process, but the main one must save first."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=_end_when_the_main_process_says, daemon=True).start()


def _end_when_the_main_process_says() -> None:
    main = multiprocessing.parent_process()
    while main and signal.sigwaitinfo({signal.SIGTERM}).si_pid != main.pid:
        pass
    os._exit(0)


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
