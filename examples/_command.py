"""The options that the examples share, and their way from the command line to a task."""

import argparse
import contextlib
import math
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torchsparse3d as ts3
from torchsparse3d.tasks._checkpoint import plain, read
from torchsparse3d.tasks._run import AMP_DTYPES, choose_device, is_first_process, say

__all__ = ["is_first_process", "say"]

# These describe one call or one machine, so a checkpoint does not hold them.
NOT_STORED = {
    *("device", "amp", "workers", "out", "resume", "checkpoint", "tensorboard", "save_every"),
    *("eval_every", "scan", "sensor", "columns", "decimal", "test", "test_sequences"),
}
FIT_OPTIONS = (
    *("steps", "batch_size", "lr", "seed", "sync_bn", "amp", "workers", "out"),
    *("save_every", "eval_every", "resume", "tensorboard"),
)


def at_least(lowest: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < lowest:
            raise argparse.ArgumentTypeError(f"must be at least {lowest}, got {text}")
        return int(text)

    return integer


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be positive, got {text}")
    return float(text)


def names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


class NameList(argparse.Action):
    """Names with commas or spaces between them."""

    def __call__(self, parser: object, args: object, values: Any, option: object = None) -> None:
        setattr(args, self.dest, names(",".join(values)))


def count_or_names(text: str) -> int | list[str]:
    if text.isdecimal():
        return int(text)
    if len(names(text)) < 3:
        raise argparse.ArgumentTypeError(f"must be a number, or three or more names, got {text}")
    return names(text)


def file_parser(description: str | None) -> argparse.ArgumentParser:
    """With the options that settle how a point file is read."""
    # An abbreviation in a user's script would break when a later option shares its start.
    parser = argparse.ArgumentParser(
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument_group("reading point files").add_argument
    add("--columns", type=count_or_names, help="as 6 or id,x,y,z, if the file does not say")
    add("--decimal", choices=(".", ","), metavar="MARK", help="for text that can be read both ways")
    return parser


def task_parser(description: str | None) -> argparse.ArgumentParser:
    """The shared options. Leave the default of any that you add as None, and see `Command`."""
    parser = file_parser(description)
    add = parser.add_argument_group("training").add_argument
    add("--preset", choices=("full", "small"), help="small takes one to three minutes on a CPU")
    add("--steps", type=at_least(1), help="optimiser steps")
    add("--batch-size", type=at_least(1), help="samples a step, in each process")
    add("--lr", type=positive, help="the peak learning rate")
    add("--seed", type=at_least(0))
    add("--device", help="default: cuda if there is one, else cpu")
    add("--amp", choices=AMP_DTYPES, help="default: bf16 from sm_80, fp16 on older GPUs, else off")
    add("--sync-bn", action="store_true", default=None, help="batch norm across GPUs")
    add("--workers", type=at_least(0), help="loader processes; default: up to 8 on a GPU, else 0")
    add("--out", type=Path, help="the folder for checkpoint and pictures; default: runs/<example>")
    add("--save-every", type=at_least(1), metavar="STEPS", help="default: a tenth, at most 500")
    add("--eval-every", type=at_least(1), metavar="STEPS", help="print scores during training")
    add("--tensorboard", action="store_true", help="log losses and scores in --out")
    add = parser.add_mutually_exclusive_group().add_argument
    add(
        "--resume",
        nargs="?",
        const=True,
        default=False,
        choices=["auto"],
        help="continue the run in --out, with its options; auto starts one if there is none",
    )
    add("--checkpoint", type=Path, help="use these weights, and do not train")
    parser.add_argument("--scan", type=Path, help="predict for this point file, with --checkpoint")
    return parser


@contextlib.contextmanager
def one_line_errors(program: str) -> Iterator[None]:
    """Bad input ends the program with its message alone."""
    usual = warnings.formatwarning
    warnings.formatwarning = lambda message, *_, **__: f"{program}: warning: {message}\n"
    try:
        yield
    except (ValueError, OSError, ImportError, FloatingPointError) as error:
        if os.environ.get("TS3D_TRACEBACK"):
            raise
        # A loader process puts its whole traceback in the message.
        cause = str(error).strip().splitlines()[-1] if "DataLoader" in str(error) else error
        raise SystemExit(f"{program}: error: {cause}") from None
    finally:
        warnings.formatwarning = usual


class Command:
    """The parsed options. One that was not given comes from the checkpoint, if there is one."""

    def __init__(self, example: str, parser: argparse.ArgumentParser) -> None:
        self.args = args = parser.parse_args()
        if args.scan and not args.checkpoint:
            raise ValueError("--scan needs --checkpoint")
        if getattr(args, "sensor", None) and not args.scan:
            raise ValueError("--sensor needs --scan")
        args.out, args.device = args.out or Path("runs") / example, choose_device(args.device)
        own = args.out / "checkpoint.pt"
        resumes = args.resume is True or (args.resume and own.exists())
        self.source = own if resumes else args.checkpoint
        saved = read(self.source, example) if self.source else {"config": {}}
        self.changed = {
            name: value
            for name, value in vars(args).items()
            if name not in NOT_STORED
            and value is not None
            and plain(value) != saved["config"].get(name)
        }
        for name, value in saved["config"].items():
            if name not in NOT_STORED and getattr(args, name, False) is None and value is not None:
                setattr(args, name, Path(value) if name in saved["paths"] else value)
        told = args.scan or getattr(args, "data", True) or getattr(args, "test", None)
        if self.source and "data" not in saved["config"] and not told:
            raise ValueError(f"{self.source} was fitted from Python, so it needs --data or --scan")
        args.preset = args.preset or saved.get("task", {}).get("preset", "full")

    def given(self, *names: str) -> dict[str, Any]:
        return {name: value for name in names if (value := getattr(self.args, name)) is not None}

    def loaded(self, settings: Iterable[str]) -> Any:
        """The checkpoint's task, if there is one. With --checkpoint, options can change it."""
        changes = {
            n: self.changed[n] for n in settings if n in self.changed and self.args.checkpoint
        }
        return self.source and ts3.tasks.load(self.source, self.args.device, **changes)

    def fit(self, task: Any, train: Any, val: Any, **options: Any) -> Any:
        config = {name: value for name, value in vars(self.args).items() if name not in NOT_STORED}
        return task.fit(train, val, config=config, **options | self.given(*FIT_OPTIONS))

    def evaluate(self, task: Any, data: Any, title: str) -> None:
        say(task.evaluate(data, **self.given("batch_size", "amp", "workers", "out")).report(title))

    def draw(self, task: Any, data: Any, name: str) -> None:
        if is_first_process():
            task.draw(data, self.args.out / name)
            say(f"Wrote {self.args.out / name}")

    def predict(self, task: Any, *names: str) -> list[Path]:
        if not is_first_process():
            return []
        options = self.given("amp", "columns", "decimal", *names)
        written = task.predict_file(self.args.scan, self.args.out, picture=True, **options)
        say(f"Wrote {', '.join(map(str, written))}")
        return written
