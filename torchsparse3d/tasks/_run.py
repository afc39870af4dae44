"""The device, precision and process group that a task runs with."""

import os
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed as dist

from .._checks import as_int, check_choice
from .._devices import has_fast_bfloat16, why_unusable
from .._torch import IS_ROCM, accelerator_type, join_process_group
from .._warn import warn

AMP_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "off": None}
Device = str | torch.device
PathLike = str | os.PathLike[str]
_Value = TypeVar("_Value")


class Run:
    """Under torchrun it joins the process group, so every process must make one."""

    def __init__(
        self, device: torch.device, amp: str | None, workers: int | None, out: PathLike | None
    ) -> None:
        self.device, self.amp = device, amp_for(device, amp)
        cores = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        usual = min(8, cores) * (device.type == "cuda")
        self.workers = usual if workers is None else as_int("workers", workers, 0)
        self.out = None if out is None else Path(out)
        self.rank, self.world_size = _join_processes(device)
        self.is_main = self.rank == 0

    def autocast(self) -> torch.autocast:
        return autocast(self.device, self.amp)

    def gather(self, value: _Value) -> list[_Value]:
        """Every process's value, by rank. All of them must call it."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values


def is_first_process() -> bool:
    return (dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))) == 0


def say(text: str) -> None:
    if is_first_process():
        print(text, flush=True)


def amp_for(device: torch.device, amp: str | None) -> str:
    if amp is None:
        return "off" if device.type != "cuda" else "bf16" if has_fast_bfloat16(device) else "fp16"
    check_choice("amp", amp, tuple(AMP_DTYPES))
    return amp


def autocast(device: torch.device, amp: str | None) -> torch.autocast:
    dtype = AMP_DTYPES[amp_for(device, amp)]
    return torch.autocast(device.type, dtype, enabled=dtype is not None)


def choose_device(name: Device | None) -> torch.device:
    """By default a GPU if there is one, and under torchrun this process's."""
    usual = "cuda" if torch.cuda.is_available() and not IS_ROCM else "cpu"
    try:
        device = torch.device(name or usual)
    except RuntimeError:
        raise ValueError(f"the device must be like cpu, cuda or cuda:1, got {name!r}") from None
    if device.type != "cuda":
        if device.type not in ("cpu", accelerator_type()):
            raise ValueError(f"the device is {name}, but torch sees no such device")
        return device
    count = torch.cuda.device_count()
    if (device.index or 0) >= count:
        raise ValueError(f"the device is {name}, but torch sees {count} CUDA devices")
    if device.index is None:
        own = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
        device = torch.device("cuda", own % count)
    if reason := why_unusable(device):
        if name:
            raise ValueError(f"the device is {name}, but {reason}")
        warn(f"running on the CPU, not the GPU: {reason}")
        return torch.device("cpu")
    return device


def _join_processes(device: torch.device) -> tuple[int, int]:
    if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return 0, 1
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        # NCCL refuses processes that share a GPU.
        own_gpu = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) <= torch.cuda.device_count()
        join_process_group("nccl" if device.type == "cuda" and own_gpu else "gloo")
    return dist.get_rank(), dist.get_world_size()
