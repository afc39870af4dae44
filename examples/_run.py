"""The options, device and process group of one run of an example."""

import argparse
import contextlib
import dataclasses
import math
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import _checkpoint
import torch
import torch.distributed as dist

from torchsparse3d._devices import has_fast_bfloat16, why_unusable
from torchsparse3d._torch import IS_ROCM, accelerator_type

AMP_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "off": None}
# These describe one call or one machine, so a checkpoint does not hold them.
NOT_STORED = {
    *("device", "amp", "workers", "out", "resume", "checkpoint"),
    *("save_every", "eval_every", "scan", "sensor", "columns", "decimal"),
}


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


def plain_parser(description: str | None) -> argparse.ArgumentParser:
    # An abbreviation in a user's script would break when a later option shares its start.
    return argparse.ArgumentParser(
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    """The shared options. Leave the default of any that you add as None, and see `start`."""
    parser = plain_parser(description)
    add = parser.add_argument_group("training").add_argument
    add("--preset", choices=("full", "small"), help="small takes two minutes on two CPU cores")
    add("--steps", type=at_least(1), help="optimiser steps")
    add("--batch-size", type=at_least(1), help="samples a step, in each process")
    add("--lr", type=positive, help="the peak learning rate")
    add("--seed", type=at_least(0))
    add("--device", help="default: cuda if there is one, else cpu")
    add(
        "--amp",
        choices=AMP_DTYPES,
        help="default: bf16 from sm_80 on, fp16 on older GPUs, else off",
    )
    add("--sync-bn", action="store_true", default=None, help="batch norm across GPUs")
    add("--workers", type=at_least(0), help="loader processes; default: up to 8 on a GPU, else 0")
    add("--out", type=Path, help="the folder for checkpoint and pictures; default: runs/<example>")
    add("--save-every", type=at_least(1), metavar="STEPS", help="default: a tenth, at most 500")
    add("--eval-every", type=at_least(1), metavar="STEPS", help="print scores during training")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--resume", action="store_true", help="continue the run in --out, with its options")
    add("--checkpoint", type=Path, help="use these weights, and do not train")
    return parser


@dataclasses.dataclass
class Run:
    example: str
    args: argparse.Namespace
    device: torch.device
    rank: int
    world_size: int
    saved: dict[str, Any] | None  # the checkpoint of --resume or --checkpoint

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def autocast(self) -> torch.autocast:
        dtype = AMP_DTYPES[self.args.amp]
        return torch.autocast(self.device.type, dtype, enabled=dtype is not None)

    def print(self, text: str) -> None:
        if self.is_main:
            print(text, flush=True)

    def gather(self, value: Any) -> list[Any]:
        """Every process's value, by rank. All of them must call it."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values

    def config(self) -> dict[str, Any]:
        return {k: _plain(v) for k, v in vars(self.args).items() if k not in NOT_STORED}


@contextlib.contextmanager
def start(
    example: str,
    parser: argparse.ArgumentParser,
    defaults: Callable[[argparse.Namespace], dict[str, Any]],
) -> Iterator[Run]:
    """Parses the command line, joins torchrun's process group and seeds torch.

    An option that was not given comes from the checkpoint, if there is one, and else from
    `defaults(args)`. Inside the block, bad input ends the program with its message alone.
    """
    args = parser.parse_args()
    had_group = dist.is_initialized()
    lock = contextlib.ExitStack()
    try:
        _fill(args, {"out": Path("runs") / example})
        args.out.mkdir(parents=True, exist_ok=True)
        if not args.checkpoint and int(os.environ.get("RANK", 0)) == 0:
            lock.enter_context(_checkpoint.locked(args.out))
        saved = _restore_options(example, args)
        _fill(args, {"preset": "full", "seed": 0, "sync_bn": False})
        _fill(args, defaults(args))
        device = _choose_device(args.device)
        on_gpu = device.type == "cuda"
        cores = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        amp = "off" if not on_gpu else "bf16" if has_fast_bfloat16(device) else "fp16"
        _fill(args, {"amp": amp, "workers": min(8, cores) * on_gpu})
        if args.sync_bn and not on_gpu and not args.checkpoint:
            raise ValueError("--sync-bn needs GPUs")
        rank, world_size = _join_processes(device)
        torch.manual_seed(args.seed)
        yield Run(example, args, device, rank, world_size, saved)
    except (ValueError, OSError, ImportError, FloatingPointError) as error:
        if os.environ.get("TS3D_TRACEBACK"):
            raise
        # A loader process puts its whole traceback in the message.
        cause = str(error).strip().splitlines()[-1] if "DataLoader" in str(error) else error
        raise SystemExit(f"{parser.prog}: error: {cause}") from None
    finally:
        lock.close()
        if dist.is_initialized() and not had_group:
            dist.destroy_process_group()


def _plain(value: Any) -> Any:
    return str(value.resolve()) if isinstance(value, Path) else value


def _fill(args: argparse.Namespace, values: dict[str, Any]) -> None:
    for name, value in values.items():
        if getattr(args, name, None) is None:
            setattr(args, name, value)


def _restore_options(example: str, args: argparse.Namespace) -> dict[str, Any] | None:
    if not args.resume and args.checkpoint is None:
        return None
    saved = _checkpoint.load(args.checkpoint or args.out / "checkpoint.pt", example)
    for name, stored in saved["config"].items():
        given = getattr(args, name, None)
        # A folder may have moved; anything else would make it another run.
        moved = isinstance(given, Path) and stored is not None
        if args.resume and not moved and given not in (None, stored):
            raise ValueError(
                f"--{name.replace('_', '-')} is {given}, but the run to resume has {stored}"
            )
    _fill(args, {k: Path(v) if k in saved["paths"] else v for k, v in saved["config"].items()})
    return saved


def _choose_device(name: str | None) -> torch.device:
    try:
        device = torch.device(
            name or ("cuda" if torch.cuda.is_available() and not IS_ROCM else "cpu")
        )
    except RuntimeError:
        raise ValueError(f"--device must be like cpu, cuda or cuda:1, got {name!r}") from None
    if device.type != "cuda":
        if device.type not in ("cpu", accelerator_type()):
            raise ValueError(f"--device is {name}, but torch sees no such device")
        return device
    count = torch.cuda.device_count()
    if (device.index or 0) >= count:
        raise ValueError(f"--device is {name}, but torch sees {count} CUDA devices")
    if device.index is None:
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % count)
    if reason := why_unusable(device):
        if name:
            raise ValueError(f"--device is {name}, but {reason}")
        print(f"Running on the CPU, not the GPU: {reason}", file=sys.stderr)
        return torch.device("cpu")
    torch.cuda.set_device(device)
    return device


def _join_processes(device: torch.device) -> tuple[int, int]:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return 0, 1
    # NCCL refuses processes that share a GPU.
    own_gpu = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) <= torch.cuda.device_count()
    if not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" and own_gpu else "gloo")
    return dist.get_rank(), dist.get_world_size()
