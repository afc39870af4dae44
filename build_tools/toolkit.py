"""Finds the CUDA toolkit and decides which architectures to compile for."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

DEFAULT_ARCHITECTURES = (80, 90, 100, 120)
OLDEST_ARCHITECTURE = 80
NAMED_ARCHITECTURES = {
    "ampere": "8.0 8.6",
    "ada": "8.9",
    "hopper": "9.0",
    "blackwell": "10.0 12.0",
}


@dataclass(frozen=True)
class Toolkit:
    nvcc: str
    library_dir: Path
    architectures: tuple[int, ...]

    def gencode_flags(self) -> list[str]:
        """Machine code for each architecture, and PTX of the newest for later cards."""
        flags = [f"-gencode=arch=compute_{a},code=sm_{a}" for a in self.architectures]
        newest = self.architectures[-1]
        return [*flags, f"-gencode=arch=compute_{newest},code=compute_{newest}"]


def find_toolkit() -> Toolkit | None:
    """The toolkit to build with. TS3D_CUDA=0 asks for none, and TS3D_CUDA=1 insists on one."""
    wanted = os.environ.get("TS3D_CUDA", "")
    if wanted == "0":
        return None
    nvcc = _find_nvcc()
    if nvcc is None:
        message = "nvcc was not found (set CUDA_HOME, or put it on PATH)"
        if wanted == "1":
            raise SystemExit(f"torchsparse3d: TS3D_CUDA=1, but {message}")
        print(f"torchsparse3d: {message}; building for the CPU only", file=sys.stderr)
        return None
    return Toolkit(nvcc, _library_dir(nvcc), _architectures(nvcc))


def _output(*command: str) -> str:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    return done.stdout + done.stderr


def _find_nvcc() -> str | None:
    homes = [os.environ.get(name) for name in ("CUDA_HOME", "CUDA_PATH")]
    candidates = [f"{home}/bin/nvcc" for home in homes if home]
    candidates += ["nvcc", "/usr/local/cuda/bin/nvcc"]
    return next(filter(None, map(shutil.which, candidates)), None)


def _library_dir(nvcc: str) -> Path:
    # The nvcc on PATH may be a wrapper script, so ask it where its toolkit is.
    report = _output(nvcc, "--dryrun", "-x", "cu", "-c", os.devnull)
    tops = [Path(top.strip()) for top in re.findall(r"^#\$ TOP=(.*)$", report, re.MULTILINE)]
    for top in [*tops, Path("/usr")]:
        for pattern in ("lib64", "lib", "targets/*/lib", "lib/*-linux-gnu"):
            for archive in top.glob(f"{pattern}/libcudart_static.a"):
                return archive.parent.resolve()
    raise SystemExit(f"torchsparse3d: the toolkit of {nvcc} has no libcudart_static.a")


def _parse_architectures(text: str) -> set[int]:
    text = text.lower()
    for name, numbers in NAMED_ARCHITECTURES.items():
        text = text.replace(name, numbers)
    return {int(major + minor) for major, minor in re.findall(r"(\d+)\.(\d)", text)}


def _visible_architectures() -> set[int]:
    if shutil.which("nvidia-smi") is None:
        return set()
    report = _output("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
    return _parse_architectures(" ".join(re.findall(r"^\d+\.\d$", report, re.MULTILINE)))


def _architectures(nvcc: str) -> tuple[int, ...]:
    known = {int(a) for a in re.findall(r"compute_(\d+)", _output(nvcc, "--list-gpu-arch"))}
    usable = {a for a in known if a >= OLDEST_ARCHITECTURE}
    if listed := os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip():
        chosen = _parse_architectures(listed) & usable
        if not chosen:
            raise SystemExit(
                f"torchsparse3d: TORCH_CUDA_ARCH_LIST={listed!r} names none of the architectures "
                f"that can be built here: {', '.join(f'{a / 10:.1f}' for a in sorted(usable))}"
            )
        return tuple(sorted(chosen))
    return tuple(sorted(_visible_architectures() & usable or usable & set(DEFAULT_ARCHITECTURES)))
