"""Batches for training and for scoring, split between processes."""

import contextlib
import multiprocessing
import os
import random
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Subset
from tqdm import tqdm

from ..data import ProceduralShapes, SimulatedStreets
from ..tensor import SparseTensor
from ._run import Run, is_first_process

Collate = Callable[[list[Any]], Any]


class Items(Protocol):
    """A torch data set with a length, or a list."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Any: ...


class Mapped(Dataset):
    def __init__(self, items: Items, change: Callable[[Any], Any]) -> None:
        self.items, self.change = items, change

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> Any:
        return self.change(self.items[index])


def spread(data: Items, count: int) -> Subset:
    """At most `count` items, at even steps."""
    count = min(count, len(data))
    return Subset(data, [i * len(data) // count for i in range(count)])  # type: ignore[arg-type]


def sampled(data: Items, count: int) -> Iterator[Any]:
    own = spread(data, count)
    return map(own.__getitem__, range(len(own)))


def source_of(data: Items) -> Items:
    return source_of(data.dataset) if isinstance(data, Subset) else data  # type: ignore[arg-type]


def parts_of(item: object, *names: str) -> list[Any]:
    """An item's fields, by attribute, by key or by position."""
    if all(hasattr(item, name) for name in names):
        return [getattr(item, name) for name in names]
    if isinstance(item, Mapping) and item.keys() >= set(names):
        return [item[name] for name in names]
    if isinstance(item, tuple | list) and len(item) >= len(names):
        return list(item[: len(names)])
    raise TypeError(f"an item must have {', '.join(names)}, got {type(item).__name__}")


def joined(parts: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The parts one after another, and the part that each row is from."""
    return torch.cat(list(parts)), torch.repeat_interleave(torch.tensor(list(map(len, parts))))


def check_files(data: Items, read: int) -> None:
    """Finds missing and damaged files before training does: all that is quick, and `read` items."""
    source = source_of(data)
    if hasattr(source, "_check_files"):
        source._check_files()
    if not isinstance(source, SimulatedStreets | ProceduralShapes):
        for _ in sampled(data, read):
            pass


def training_batches(
    run: Run, data: Items, steps: range, batch_size: int, seed: int, collate: Collate
) -> Iterable[Any]:
    """This process's batches for these steps, in host memory."""
    starts = ((step * run.world_size + run.rank) * batch_size for step in steps)
    groups = [range(begin, begin + batch_size) for begin in starts]
    return _loader(run, _Draws(data, seed), groups, collate)


def batches(run: Run, data: Items, batch_size: int, collate: Collate) -> Iterable[Any]:
    """This process's share of `data`, in order and in host memory. No sample comes twice."""
    own = range(run.rank, len(data), run.world_size)
    groups = [own[first : first + batch_size] for first in range(0, len(own), batch_size)]
    return progress_bar("evaluating", _loader(run, data, groups, collate), leave=False)


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds the global generators of Python, NumPy and torch's CPU, and puts them back."""
    states = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def to_device(value: Any, device: torch.device) -> Any:
    if isinstance(value, Tensor | SparseTensor):
        return value.to(device, non_blocking=device.type == "cuda")
    if isinstance(value, Mapping):
        return {key: to_device(item, device) for key, item in value.items()}
    if isinstance(value, tuple | list):
        items = [to_device(item, device) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


def progress_bar(title: str, items: Iterable[Any] | None = None, **options: Any) -> tqdm:
    # A log file gets a line now and then, and a terminal a smooth bar.
    interval = 0.1 if os.isatty(2) else 10
    return tqdm(items, desc=title, disable=not is_first_process(), mininterval=interval, **options)


def _loader(run: Run, data: Any, groups: Sequence[Sequence[int]], collate: Collate) -> DataLoader:
    return DataLoader(
        data,
        batch_sampler=groups,  # type: ignore[arg-type]
        collate_fn=collate,
        num_workers=min(run.workers, len(groups) // 8),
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

    def __init__(self, data: Items, seed: int) -> None:
        self.data, self.seed = data, seed
        self.epoch, self.order = -1, np.empty(0, np.int64)

    def __getitem__(self, draw: int) -> Any:
        epoch, position = divmod(draw, len(self.data))
        if epoch != self.epoch:
            self.epoch = epoch
            self.order = np.random.default_rng([self.seed, epoch]).permutation(len(self.data))
        seed = int(np.random.SeedSequence([self.seed, epoch, position]).generate_state(1)[0])
        with seeded(seed):
            return self.data[int(self.order[position])]
