"""Describes the installation and checks it on every device, or runs one of the examples.

`run SCRIPT` starts a script with stand-ins for the compiled packages that it imports.
"""

import argparse
import platform
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import torch

from ._self_check import CHECKS, speed_table
from ._torch import IS_ROCM, accelerator_type
from ._version import __version__
from .backend import _native
from .compat._run import run

_BASELINE = "NEON" if platform.machine() in ("aarch64", "arm64") else "portable"
_INSTRUCTION_SETS = (_BASELINE, "AVX2", "AVX-512")  # as in csrc/core/parallel.h


def _ask_driver(*options: str) -> str:
    """The first line of nvidia-smi's answer, if it has one."""
    if shutil.which("nvidia-smi") is None:
        return ""
    done = subprocess.run(["nvidia-smi", *options], capture_output=True, text=True, check=False)
    return done.stdout.partition("\n")[0] if done.returncode == 0 else ""


def _describe_build() -> None:
    instructions = _INSTRUCTION_SETS[_native.cpu.limit_instruction_set(len(_INSTRUCTION_SETS))]
    cuda = _native.cuda.architectures if _native.has_cuda() else f"none ({_native.cuda.summary})"
    lines = {
        "torchsparse3d": f"{__version__} in {Path(__file__).parent}",
        "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "torch": f"{torch.__version__} (CUDA {torch.version.cuda or 'none'})",
        "CPU kernels": f"{instructions}, threads: {torch.get_num_threads()}",
        "CUDA kernels": cuda,
        "Driver": _ask_driver("--query-gpu=driver_version", "--format=csv,noheader") or "none",
    }
    for name, text in lines.items():
        print(f"{name:15}{text}")


def _runs_ptx(architectures: str, major: int, minor: int) -> bool:
    built = [divmod(int(number), 10) for number in re.findall(r"sm_(\d+)", architectures)]
    has_machine_code = any((major, 0) <= target <= (major, minor) for target in built)
    ptx = [divmod(int(number), 10) for number in re.findall(r"compute_(\d+)", architectures)]
    return not has_machine_code and min(ptx) < (major, minor)


def _devices() -> dict[str, str]:
    devices = {"cpu": "cpu"}
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        card = torch.cuda.get_device_properties(index)
        kind = "through a copy on the CPU" if IS_ROCM else f"sm_{card.major}{card.minor}"
        facts = f"{card.name}, {kind}, {card.total_memory / 2**30:.0f} GiB"
        if _native.has_cuda() and _runs_ptx(_native.cuda.architectures, card.major, card.minor):
            facts += "; no machine code was built for it, so the first run compiles PTX"
        devices[f"cuda:{index}"] = f"cuda:{index} ({facts})"
    other = accelerator_type()
    if other is not None and other != "cuda":
        devices[other] = f"{other} (through a copy on the CPU)"
    return devices


def _passes(device: str) -> bool:
    passed = True
    for name, check in CHECKS.items():
        try:
            check(device)
        except Exception as error:  # the other checks and devices still tell something
            print(f"  {name:28}FAILED: {error}")
            passed = False
        else:
            print(f"  {name:28}ok", flush=True)
    return passed


def _why_a_gpu_is_unused() -> str | None:
    if torch.cuda.is_available() or "GPU" not in _ask_driver("-L"):
        return None
    if torch.version.cuda is None:
        return "this torch was built without CUDA: install a CUDA build of torch"
    return (
        f"torch cannot use it: check that the driver supports CUDA {torch.version.cuda}, "
        "and that CUDA_VISIBLE_DEVICES does not hide it"
    )


def _examples() -> dict[str, Path]:
    package = Path(__file__).parent
    installed = package / "_examples"
    folder = installed if installed.is_dir() else package.parent / "examples"
    return {script.stem: script for script in sorted(folder.glob("[!_]*.py"))}


def _run_example(script: Path, options: list[str]) -> int:
    sys.argv = [str(script), *options]
    sys.path.insert(0, str(script.parent))  # as Python does for a script
    runpy.run_path(str(script), run_name="__main__")
    return 0


def _report(with_speed: bool) -> int:
    _describe_build()
    failed = []
    devices = _devices()
    for device, title in devices.items():
        print(f"\n{title}")
        if not _passes(device):
            failed.append(device)
        elif with_speed and (device != "cpu" or len(devices) == 1):
            print()
            for line in speed_table(device):
                print(line, flush=True)
    if reason := _why_a_gpu_is_unused():
        print(f"\nThis machine has an NVIDIA GPU, but {reason}.")
    print(f"\nThe self-check failed on {', '.join(failed)}." if failed else "\nAll checks passed.")
    return int(bool(failed))


def main() -> int:
    if sys.argv[1:2] == ["run"]:
        run(sys.argv[2:])
    examples = _examples()
    parser = argparse.ArgumentParser(prog="python -m torchsparse3d", description=__doc__)
    parser.add_argument("--version", action="version", version=__version__)
    speed = "also time a few networks on each GPU, or on the CPU if there is none"
    parser.add_argument("--speed", action="store_true", help=speed)
    parser.add_argument("example", nargs="?", choices=examples, help="default: the self-check")
    parser.add_argument("options", nargs=argparse.REMAINDER, help="the example's own; try --help")
    args = parser.parse_args()
    return (
        _run_example(examples[args.example], args.options) if args.example else _report(args.speed)
    )


if __name__ == "__main__":
    raise SystemExit(main())
