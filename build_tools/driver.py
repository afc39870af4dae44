"""What the NVIDIA driver of this machine can run."""

import re
import shutil
import subprocess
from dataclasses import dataclass


@dataclass(frozen=True)
class Driver:
    cuda: tuple[int, int]  # the newest CUDA version that it supports
    architectures: frozenset[int]  # of its GPUs, as 86 for sm_86


def output_of(*command: str) -> str:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    return done.stdout + done.stderr


def find_driver() -> Driver | None:
    """None on a machine without a working GPU."""
    smi = shutil.which("nvidia-smi") or shutil.which("/usr/lib/wsl/lib/nvidia-smi")
    if smi is None:
        return None
    cuda = re.search(r"CUDA (?:\w+ )?Version\s*:\s*(\d+)\.(\d+)", output_of(smi))
    report = output_of(smi, "--query-gpu=compute_cap", "--format=csv,noheader")
    cards = re.findall(r"^(\d+)\.(\d)\s*$", report, re.MULTILINE)
    if cuda is None or not cards:
        return None
    return Driver((int(cuda[1]), int(cuda[2])), frozenset(int(a + b) for a, b in cards))
