"""What the three tasks share: fitting, scoring, saving and loading."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeGuard

import torch
from torch import nn

from .._checks import as_int, as_real, check_choice
from .._warn import warn
from . import _checkpoint
from ._checkpoint import Checkpoint, plain
from ._loading import Items, check_files, source_of
from ._run import Device, PathLike, Run, autocast, choose_device, is_first_process, say
from ._training import Plan, Training

Data = PathLike | Items
Settings = dict[str, Any]  # plain values by name
PRESETS = ("full", "small")
_READ_BEFORE_TRAINING = {"train": 16, "val": 200}


class Scores(dict[str, Any]):
    """Plain numbers by name, which print as a table."""

    text = ""  # what follows a title

    def report(self, title: str) -> str:
        return title + self.text

    def __str__(self) -> str:
        return self.report("Scores")


class Task(nn.Module):
    """A network with all that is needed to use it. Calling it on a batch gives the named losses."""

    _name: ClassVar[str]  # as on the command line and in checkpoints
    _held_out: ClassVar[str]  # the title of the scores
    _names_of_data: ClassVar[str] = "class_names"  # the attribute of a data set
    _training_defaults: ClassVar[dict[str, Settings]]  # by preset
    _by_name: ClassVar[dict[str, type["Task"]]] = {}
    _orthogonal_steps = False  # for the convolutions' weights, in place of AdamW's
    network: nn.Module
    class_names: tuple[str, ...] = ()

    def __init_subclass__(cls) -> None:
        Task._by_name.setdefault(cls._name, cls)

    def __init__(self, **settings: object) -> None:
        """`settings` are the constructor's arguments, with every default filled in."""
        super().__init__()
        self._settings: Settings = plain(settings)
        self._config: Settings = {}  # of the latest run
        self._paths: list[str] = []

    def fit(
        self,
        train: Data,
        val: Data | None = None,
        *,
        steps: int | None = None,
        batch_size: int | None = None,
        lr: float | None = None,
        seed: int | None = None,
        augment: bool | None = None,
        sync_bn: bool | None = None,
        preset: str | None = None,
        device: Device | None = None,
        amp: str | None = None,
        workers: int | None = None,
        out: PathLike | None = None,
        save_every: int | None = None,
        eval_every: int | None = None,
        eval_first: bool = False,
        resume: bool | Literal["auto"] = False,
        tensorboard: bool = False,
        config: Mapping[str, object] | None = None,
        **options: Any,
    ) -> Scores | None:
        """Trains on from the present weights, and leaves the task in eval mode.

        Args:
            train: a folder, or a data set of the task's items. These may draw from the global
                generators of torch, NumPy and Python, which are seeded for each sample.
            val: likewise. By default it is the part of the folder `train` that is held out.
            steps, batch_size, lr: by default those of `preset`, which is the task's own.
            augment: changes the samples at random; on by default.
            device: moves the task there first.
            out: the folder for `checkpoint.pt`. Without it nothing is written.
            eval_first: also scores a new run before its first step.
            resume: continues the run in `out`, with its options; "auto" does so if there is one.
            tensorboard: logs losses and scores in `out/tensorboard`.
            config: more plain values for the checkpoint, which a resumed run must not contradict.
            options: those of `dataset`, for folders.

        Returns:
            The scores of `val`, if there is any.
        """
        if resume not in (True, False, "auto"):
            raise ValueError(f"resume must be True, False or 'auto', got {resume!r}")
        if (resume or tensorboard) and out is None:
            raise ValueError("resume and tensorboard need out, the run's folder")
        if device is not None:
            self.to(choose_device(device))
        run = Run(self._device, amp, workers, out)
        # The command line takes "data" for a folder whose own split was trained on and held out.
        folder = {"data": Path(train)} if is_path(train) and val is None else {}
        asked: Settings = {**(config or {}), **folder, **options}
        asked |= without_none({"steps": steps, "batch_size": batch_size, "lr": lr, "seed": seed})
        asked |= without_none({"augment": augment, "sync_bn": sync_bn, "preset": preset})
        with own_folder(run), torch.random.fork_rng([run.device] * (run.device.type == "cuda")):
            saved = self._run_to_resume(run, resume, asked)
            own = {**(saved["config"] if saved else {}), **plain(without_none(asked))}
            if saved and is_path(train):
                options = {**self._data_options(own), **without_none(options)}
            training, scored = self._training_and_scored(train, val, options)
            if eval_every and len(scored) == 0:
                raise ValueError("eval_every needs held-out data")
            with self.samples(training, own.setdefault("augment", True)) as samples:
                plan = self._plan(run, own, samples, save_every, eval_every, tensorboard)
                unset = {name: self._settings.get(name) for name in asked}
                self._config = unset | own
                paths = [name for name, value in asked.items() if isinstance(value, os.PathLike)]
                self._paths = sorted({*paths, *(saved["paths"] if saved else ())})
                if eval_first and not saved and len(scored):
                    scores = self._score(run, scored, plan.batch_size)
                    say(scores.report(f"{self._held_out}, before training").partition("\n")[0])
                return self._train(run, plan, saved, samples, scored)

    def evaluate(
        self,
        data: Data,
        *,
        split: str | None = None,
        batch_size: int | None = None,
        amp: str | None = None,
        workers: int | None = None,
        out: PathLike | None = None,
        **options: Any,
    ) -> Scores:
        """Scores a folder or a data set. Under torchrun the processes share the work.

        Args:
            split, options: those of `dataset`, for a folder.
            out: the folder for any result files.

        Returns:
            A dict of plain numbers, which prints as a table.
        """
        items = self._items(data, split, options)
        if len(items) == 0:
            raise ValueError("there is no data to score")
        usual = self._training_defaults[self._settings["preset"]]["batch_size"]
        size = as_int("batch_size", batch_size or self._config.get("batch_size", usual))
        return self._evaluate_in(Run(self._device, amp, workers, out), items, size)

    def check(self, data: Items) -> None:
        """Raises now what a missing or damaged file would raise later. `fit` does so by itself."""
        self._check(data, "val")

    def save(self, path: PathLike) -> None:
        """Writes the weights and settings for `load`. A run's own checkpoint can also resume."""
        _checkpoint.write(Path(path), self._contents())

    def dataset(self, folder: PathLike, split: str | None = None) -> Items:
        """The items of a folder."""
        raise NotImplementedError

    def collate(self, items: list[Any]) -> Any:
        """A batch for `forward`."""
        raise NotImplementedError

    def _scores(self, run: Run, data: Items, batch_size: int) -> Scores:
        raise NotImplementedError

    def samples(
        self, data: Items, augment: bool = True
    ) -> contextlib.AbstractContextManager[Items]:
        """A context that gives what `fit` trains on, for `collate`. Large clouds come as crops.

        Args:
            augment: changes them at random, as `fit` does.
        """
        return contextlib.nullcontext(data)

    def _usual_steps(self, samples: Items, batch_size: int) -> int:
        """For a preset that names none."""
        raise NotImplementedError

    @classmethod
    def _settings_of_format_1(cls, config: Settings) -> Settings:
        raise NotImplementedError

    @property
    def _device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def _stored_module(self) -> nn.Module:
        return self.network

    @contextlib.contextmanager
    def _predicting(self, amp: str | None) -> Iterator[None]:
        modes = {module: module.training for module in self.modules()}
        self.eval()
        try:
            with torch.no_grad(), autocast(self._device, amp):
                yield
        finally:
            for module, training in modes.items():
                module.training = training

    def _evaluate_in(self, run: Run, data: Items, batch_size: int) -> Scores:
        return self._score(run, data, batch_size)

    def _score(self, run: Run, data: Items, batch_size: int) -> Scores:
        with self._predicting("off"):  # the network's calls choose the precision
            return self._scores(run, data, batch_size)

    def _data_options(self, config: Settings) -> Settings:
        names = self.dataset.__kwdefaults__ or {}
        return without_none({name: config.get(name) for name in names})

    def _training_and_scored(
        self, train: Data, val: Data | None, options: Settings
    ) -> tuple[Items, Items]:
        if options and not is_path(train) and not is_path(val):
            raise TypeError(f"fit got {', '.join(options)}, but no folder to apply it to")
        if val is None:
            training = self._items(train, "train", options)
            scored = self._items(train, "val", options) if is_path(train) else []
        else:
            is_split = is_path(train) and _has_splits(Path(train))
            training = self._items(train, "train" if is_split else "all", options)
            scored = self._items(val, None, options)
        if len(training) == 0:
            raise ValueError("there is no training data")
        self._check(training, "train")
        self._check(scored, "val")
        return training, scored

    def _items(self, data: Data, split: str | None, options: Settings) -> Items:
        if isinstance(data, str | os.PathLike):
            return self.dataset(data, split, **options)
        if not hasattr(data, "__len__") or not hasattr(data, "__getitem__"):
            raise TypeError(f"data must be a folder, or a data set with a length, got {data!r}")
        names = tuple(getattr(source_of(data), self._names_of_data, self.class_names))
        if [str(name).lower() for name in names] != [name.lower() for name in self.class_names]:
            warn(f"the data's classes are {names}, and are taken for {self.class_names}")
        return data

    def _check(self, data: Items, split: str) -> None:
        check_files(data, _READ_BEFORE_TRAINING[split])

    def _run_to_resume(self, run: Run, resume: bool | str, asked: Settings) -> Checkpoint | None:
        if run.out is None or not resume:
            return None
        path = run.out / "checkpoint.pt"
        if resume == "auto" and not path.exists():
            return None
        saved = _checkpoint.read(path, self._name)
        if saved.get("optimizer") is None:
            raise ValueError(f"{path} holds only weights, so there is no run to resume")
        stored = _settings_of(saved, {})
        ours = {name: self._settings[name] for name in stored}
        for mine, theirs in ((without_none(asked), saved["config"]), (ours, stored)):
            for name, value in mine.items():
                # A folder may have moved; anything else would make it another run.
                moved = isinstance(value, os.PathLike) and theirs.get(name) is not None
                if not moved and name in theirs and plain(value) != plain(theirs[name]):
                    raise ValueError(f"{name} is {value}, but the run to resume has {theirs[name]}")
        self._load_weights(saved)
        return saved

    def _plan(
        self,
        run: Run,
        own: Settings,
        samples: Items,
        save_every: int | None,
        eval_every: int | None,
        tensorboard: bool,
    ) -> Plan:
        """Fills the defaults into `own`."""
        check_choice("preset", own.setdefault("preset", self._settings["preset"]), PRESETS)
        usual = {"seed": 0, "sync_bn": False, **self._training_defaults[own["preset"]]}
        own.update(usual | own)
        size = as_int("batch_size", own["batch_size"])
        if "steps" not in own:
            own["steps"] = self._usual_steps(samples, size * run.world_size)
        steps = as_int("steps", own["steps"])
        if own["sync_bn"] and run.device.type != "cuda":
            raise ValueError("sync_bn needs GPUs")
        if own["sync_bn"] and run.world_size > 1:
            nn.SyncBatchNorm.convert_sync_batchnorm(self)
        return Plan(
            steps,
            size,
            as_real("lr", own["lr"], 0),
            as_int("seed", own["seed"], 0, 2**63),
            as_int("save_every", save_every or min(max(steps // 10, 1), 500)),
            None if eval_every is None else as_int("eval_every", eval_every),
            tensorboard,
        )

    def _train(
        self, run: Run, plan: Plan, saved: Checkpoint | None, samples: Items, scored: Items
    ) -> Scores | None:
        def score() -> Scores:
            scores = self._score(run, scored, plan.batch_size)
            say(scores.report(self._held_out))
            training.note("val", scores)
            return scores

        with contextlib.closing(Training(self, run, plan, saved)) as training:
            training.train(samples, score)
            return score() if len(scored) else None

    def _contents(self) -> Checkpoint:
        return {
            "example": self._name,
            "task": self._settings,
            "config": self._config,
            "paths": self._paths,
            "model": self._stored_module.state_dict(),
        }

    def _load_weights(self, saved: Checkpoint) -> None:
        try:
            self._stored_module.load_state_dict(saved["model"])
        except RuntimeError as error:
            cause = str(error).splitlines()[1].strip()[:200]
            raise ValueError(
                f"the checkpoint holds another model than the options ask for: {cause}"
            ) from None


def load(path: PathLike, device: Device = "cpu", **settings: object) -> Any:
    """The task of any checkpoint that `fit`, `save` or the command line wrote, ready to predict.

    Args:
        settings: the constructor's arguments to change, such as a completer's `points`.

    Returns:
        A `Segmenter`, `Detector` or `Completer`, in eval mode.
    """
    saved = _checkpoint.read(Path(path))
    if saved["example"] not in Task._by_name:
        raise ValueError(f"{path} belongs to {saved['example']}, which is no known task")
    task = Task._by_name[saved["example"]](**_settings_of(saved, settings))
    task._load_weights(saved)
    task._config, task._paths = saved["config"], saved["paths"]
    return task.to(choose_device(device)).eval()


def is_path(data: object) -> TypeGuard[PathLike]:
    return isinstance(data, str | os.PathLike)


def without_none(values: Mapping[str, Any]) -> Settings:
    return {name: value for name, value in values.items() if value is not None}


@contextlib.contextmanager
def initialising(seed: int) -> Iterator[None]:
    """Makes a network's first weights depend on the seed alone."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(as_int("seed", seed, 0, 2**63))
        yield


def _settings_of(saved: Checkpoint, changes: Settings) -> Settings:
    if "task" in saved:
        return saved["task"] | changes
    task = Task._by_name[saved["example"]]
    return task._settings_of_format_1(saved["config"] | changes) | changes


def _has_splits(folder: Path) -> bool:
    return any((folder / name).exists() for name in ("train", "ImageSets/train.txt"))


def own_folder(run: Run) -> contextlib.AbstractContextManager[None]:
    if run.out is None or not is_first_process():
        return contextlib.nullcontext()
    return _checkpoint.locked(run.out)
