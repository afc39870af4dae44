"""The set-up steps of the Makefile.

python -m build_tools.environment create DIR    a virtual environment with torch
python -m build_tools.environment nvcc DIR      nvcc from PyPI, if the build needs it
python -m build_tools.environment has-gpu       prints 1 or 0
"""

import importlib.metadata
import re
import subprocess
import sys
from pathlib import Path

OLDEST_PYTHON = (3, 10)
if sys.version_info < OLDEST_PYTHON:
    raise SystemExit("torchsparse3d needs Python 3.10 or newer: run make with PYTHON=python3.12")

from .driver import find_driver  # noqa: E402
from .toolkit import nvcc_requirements  # noqa: E402

OLDEST_TORCH, DEFAULT_TORCH = (2, 4), "torch==2.13.0"


def run(*command: object) -> None:
    if status := subprocess.run(list(map(str, command)), check=False).returncode:
        raise SystemExit(status)


def folder_of_torch() -> Path | None:
    """Where this Python has a torch that is new enough."""
    try:
        torch = importlib.metadata.distribution("torch")
    except importlib.metadata.PackageNotFoundError:
        return None
    release = tuple(map(int, re.findall(r"\d+", torch.version)[:2]))
    return Path(str(torch.locate_file(""))) if release >= OLDEST_TORCH else None


def create(folder: Path) -> None:
    python = folder / "bin" / "python"
    if not (folder / "bin" / "pip").exists():
        run(sys.executable, "-m", "venv", folder)
    wanted = ["setuptools>=77", "ninja"]
    if lender := folder_of_torch():
        # --system-site-packages would miss the packages of an activated virtual environment.
        print(f"Using the torch in {lender}", flush=True)
        for packages in folder.glob("lib/python*/site-packages"):
            (packages / "borrowed-torch.pth").write_text(f"{lender}\n")
    elif not any(folder.glob("lib/python*/site-packages/torch-*.dist-info")):
        print(f"Installing {DEFAULT_TORCH}", flush=True)
        wanted.append(DEFAULT_TORCH)
    run(python, "-m", "pip", "install", "--quiet", *wanted)


def fetch_nvcc(folder: Path) -> None:
    # In a folder of its own, since torch pins other versions of some of these packages.
    if packages := nvcc_requirements():
        print("This machine has no nvcc that will do: installing NVIDIA's from PyPI", flush=True)
        run(sys.executable, "-m", "pip", "install", "--upgrade", "--target", folder, *packages)


if __name__ == "__main__":
    if sys.argv[1] == "has-gpu":
        print(int(find_driver() is not None))
    else:
        {"create": create, "nvcc": fetch_nvcc}[sys.argv[1]](Path(sys.argv[2]))
