"""Finds a CUDA toolkit that suits the driver and the architectures to compile for."""

import os
import re
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from . import architectures
from .architectures import Targets
from .driver import Driver, find_driver, output_of

OLDEST_NVCC = 12
USUAL_PLACES = ("nvcc", "/usr/local/cuda/bin/nvcc")
# NVIDIA's PyPI packages hold a whole nvcc only from CUDA 13 on.
OLDEST_ON_PYPI, NEWEST_ON_PYPI = (13, 0), (13, 5)
OLDEST_ARCHITECTURE_ON_PYPI = 75
PYPI_PACKAGES = ("nvidia-cuda-nvcc", "nvidia-nvvm", "nvidia-cuda-crt", "nvidia-cuda-runtime")
PYPI_NVCC = "nvidia/cu13/bin/nvcc"


@dataclass(frozen=True)
class Toolkit:
    nvcc: str
    version: tuple[int, int]
    library_dir: Path
    targets: Targets

    def describe(self) -> str:
        return f"{self.targets.describe()}, by nvcc {self.version[0]}.{self.version[1]}"


def find_toolkit() -> Toolkit | None:
    """The toolkit to build with. TS3D_CUDA=0 asks for none, and TS3D_CUDA=1 insists on one.

    A machine with a GPU insists too: pip hides the output of a build that succeeds, so a
    warning would reach nobody.
    """
    if _choice() == "0":
        return None
    driver = find_driver()
    if _has_only_old_cards(driver):
        raise _refusal(f"its kernels need sm_{architectures.OLDEST} (Volta) or a newer GPU")
    nvcc, passed_over = _find_nvcc(driver)
    if nvcc is not None:
        targets = architectures.choose(_known_architectures(nvcc), driver)
        toolkit = Toolkit(nvcc, _version(nvcc), _library_dir(nvcc), targets)
        print(f"torchsparse3d: building for {toolkit.describe()}", file=sys.stderr)
        return toolkit
    reason = "; ".join(passed_over) or "nvcc was not found"
    if driver is None and _choice() != "1" and not (passed_over and architectures.listed()):
        print(f"torchsparse3d: {reason}; building for the CPU only", file=sys.stderr)
        return None
    raise _refusal(f"{reason}. {_remedy(driver)}")


def nvcc_requirements() -> list[str]:
    """The PyPI packages that bring nvcc, if the build wants one and the machine has none."""
    if _choice() == "0" or sys.platform != "linux":
        return []
    driver = find_driver()
    if (driver is None and _choice() != "1") or _has_only_old_cards(driver):
        return []
    return [] if _find_nvcc(driver)[0] else _pypi_requirements(driver)


def _choice() -> str:
    choice = os.environ.get("TS3D_CUDA", "")
    if choice not in ("", "0", "1"):
        raise SystemExit(f"torchsparse3d: TS3D_CUDA must be 0 or 1, got {choice!r}")
    return choice


def _refusal(reason: str) -> SystemExit:
    return SystemExit(
        f"torchsparse3d cannot be built for CUDA: {reason}.\n"
        "To build for the CPU alone, set TS3D_CUDA=0."
    )


def _has_only_old_cards(driver: Driver | None) -> bool:
    return driver is not None and not architectures.listed() and not architectures.cards_of(driver)


def _needs_volta(driver: Driver | None) -> bool:
    listed = architectures.listed()
    wanted = listed.machine_code if listed else architectures.cards_of(driver)
    return any(architecture < OLDEST_ARCHITECTURE_ON_PYPI for architecture in wanted)


def _pypi_requirements(driver: Driver | None) -> list[str]:
    major, minor = min(driver.cuda, NEWEST_ON_PYPI) if driver else OLDEST_ON_PYPI
    if (major, minor) < OLDEST_ON_PYPI or _needs_volta(driver):
        return []
    pinned = [f"{name}=={major}.{minor}.*" for name in PYPI_PACKAGES]
    return [*pinned, f"nvidia-cuda-cccl>={major},<{major}.{minor + 1}"]  # it has its own numbers


def _remedy(driver: Driver | None) -> str:
    if packages := _pypi_requirements(driver):
        quoted = " ".join(f"'{package}'" for package in packages)
        return f"Set CUDA_HOME to a CUDA 12 or 13 toolkit, or run: pip install {quoted}"
    nvcc_12 = (
        "CUDA_HOME to a CUDA 12 toolkit, or run: conda install -c conda-forge 'cuda-nvcc=12.*'"
    )
    if _needs_volta(driver):
        return f"Only nvcc 12 compiles for Volta (sm_70), and PyPI has none. Set {nvcc_12}"
    return f"PyPI offers no nvcc that this driver can run. Update it to 580 or newer, set {nvcc_12}"


def _find_nvcc(driver: Driver | None) -> tuple[str | None, list[str]]:
    """The first nvcc that will do, and what was wrong with those before it."""
    homes = filter(None, (os.environ.get(name) for name in ("CUDA_HOME", "CUDA_PATH")))
    places = [f"{home}/bin/nvcc" for home in homes] + list(USUAL_PLACES)
    places += [os.path.abspath(f"{folder}/{PYPI_NVCC}") for folder in sys.path]
    passed_over = []
    for nvcc in dict.fromkeys(filter(None, map(shutil.which, places))):
        major, minor = _version(nvcc)
        found = f"{nvcc} is version {major}.{minor}"
        if major == 0:
            passed_over.append(f"{nvcc} does not run")
        elif major < OLDEST_NVCC:
            passed_over.append(f"{found}, older than {OLDEST_NVCC}")
        # Whoever lists architectures may be building for another machine's driver.
        elif driver and major > driver.cuda[0] and not architectures.listed():
            passed_over.append(f"{found}, but the driver runs only CUDA {driver.cuda[0]}")
        elif missing := architectures.beyond(_known_architectures(nvcc), driver):
            passed_over.append(f"{found}, which cannot compile for {architectures.dotted(missing)}")
        else:
            return nvcc, passed_over
    return None, passed_over


def _version(nvcc: str) -> tuple[int, int]:
    release = re.search(r"release (\d+)\.(\d+)", output_of(nvcc, "--version"))
    return (int(release[1]), int(release[2])) if release else (0, 0)


def _library_dir(nvcc: str) -> Path:
    # The nvcc on PATH may be a wrapper script, so ask it where its toolkit is.
    report = output_of(nvcc, "--dryrun", "-x", "cu", "-c", os.devnull)
    tops = [Path(top.strip()) for top in re.findall(r"^#\$ TOP=(.*)$", report, re.MULTILINE)]
    for top in [*tops, Path(nvcc).parent.parent, Path("/usr")]:
        for pattern in ("lib64", "lib", "targets/*/lib", "lib/*-linux-gnu"):
            for archive in top.glob(f"{pattern}/libcudart_static.a"):
                return archive.parent.resolve()
    raise _refusal(f"the toolkit of {nvcc} has no libcudart_static.a")


def _known_architectures(nvcc: str) -> set[int]:
    return {int(a) for a in re.findall(r"compute_(\d+)", output_of(nvcc, "--list-gpu-arch"))}
