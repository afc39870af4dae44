"""Finds the CUDA toolkit and decides which architectures to compile for."""

import os
import re
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from .driver import Driver, find_driver, output_of

# Each one adds minutes to the build, and later cards run the PTX of the last.
DEFAULT_ARCHITECTURES = (80, 90)
OLDEST_ARCHITECTURE = 80
NAMED_ARCHITECTURES = {
    "ampere": "8.0 8.6",
    "ada": "8.9",
    "hopper": "9.0",
    "blackwell": "10.0 12.0",
}
OLDEST_NVCC = 12
USUAL_PLACES = ("nvcc", "/usr/local/cuda/bin/nvcc")
# NVIDIA's PyPI packages hold a whole nvcc only from CUDA 13 on.
OLDEST_ON_PYPI, NEWEST_ON_PYPI = (13, 0), (13, 5)
PYPI_PACKAGES = ("nvidia-cuda-nvcc", "nvidia-nvvm", "nvidia-cuda-crt", "nvidia-cuda-runtime")
PYPI_NVCC = "nvidia/cu13/bin/nvcc"


@dataclass(frozen=True)
class Toolkit:
    nvcc: str
    version: tuple[int, int]
    library_dir: Path
    architectures: tuple[int, ...]

    def gencode_flags(self) -> list[str]:
        """Machine code for each architecture, and PTX of the newest for later cards."""
        flags = [f"-gencode=arch=compute_{a},code=sm_{a}" for a in self.architectures]
        newest = self.architectures[-1]
        return [*flags, f"-gencode=arch=compute_{newest},code=compute_{newest}"]

    def describe(self) -> str:
        targets = " ".join(f"sm_{a}" for a in self.architectures)
        return f"{targets} and PTX, by nvcc {self.version[0]}.{self.version[1]}"


def find_toolkit() -> Toolkit | None:
    """The toolkit to build with. TS3D_CUDA=0 asks for none, and TS3D_CUDA=1 insists on one.

    A machine with a GPU insists too: pip hides the output of a build that succeeds, so a
    warning would reach nobody.
    """
    if _choice() == "0":
        return None
    driver = find_driver()
    if _has_only_old_cards(driver):
        raise _refusal(f"its kernels need sm_{OLDEST_ARCHITECTURE} (Ampere) or a newer GPU")
    nvcc, passed_over = _find_nvcc(driver)
    if nvcc is not None:
        return Toolkit(nvcc, _version(nvcc), _library_dir(nvcc), _architectures(nvcc, driver))
    reason = "; ".join(passed_over) or "nvcc was not found"
    if driver is None and _choice() != "1":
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


def _listed_architectures() -> str:
    return os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip()


def _has_only_old_cards(driver: Driver | None) -> bool:
    if driver is None or _listed_architectures():
        return False
    return max(driver.architectures) < OLDEST_ARCHITECTURE


def _pypi_requirements(driver: Driver | None) -> list[str]:
    major, minor = min(driver.cuda, NEWEST_ON_PYPI) if driver else OLDEST_ON_PYPI
    if (major, minor) < OLDEST_ON_PYPI:
        return []
    pinned = [f"{name}=={major}.{minor}.*" for name in PYPI_PACKAGES]
    return [*pinned, f"nvidia-cuda-cccl>={major},<{major}.{minor + 1}"]  # it has its own numbers


def _remedy(driver: Driver | None) -> str:
    if packages := _pypi_requirements(driver):
        quoted = " ".join(f"'{package}'" for package in packages)
        return f"Set CUDA_HOME to a CUDA 12 or 13 toolkit, or run: pip install {quoted}"
    return (
        "PyPI offers no nvcc that this driver can run. Update the driver to 580 or newer, set "
        "CUDA_HOME to a CUDA 12 toolkit, or run: conda install -c conda-forge 'cuda-nvcc=12.*'"
    )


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
        elif driver and major > driver.cuda[0] and not _listed_architectures():
            passed_over.append(f"{found}, but the driver runs only CUDA {driver.cuda[0]}")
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


def _parse_architectures(text: str) -> set[int]:
    text = text.lower()
    for name, numbers in NAMED_ARCHITECTURES.items():
        text = text.replace(name, numbers)
    return {int(major + minor) for major, minor in re.findall(r"(\d+)\.(\d)", text)}


def _architectures(nvcc: str, driver: Driver | None) -> tuple[int, ...]:
    known = {int(a) for a in re.findall(r"compute_(\d+)", output_of(nvcc, "--list-gpu-arch"))}
    usable = {a for a in known if a >= OLDEST_ARCHITECTURE}
    if listed := _listed_architectures():
        chosen = _parse_architectures(listed) & usable
        if not chosen:
            raise SystemExit(
                f"torchsparse3d: TORCH_CUDA_ARCH_LIST={listed!r} names none of the architectures "
                f"that can be built here: {', '.join(f'{a / 10:.1f}' for a in sorted(usable))}"
            )
    elif driver:
        # A card that is newer than nvcc runs the PTX of the nearest older architecture.
        cards = [card for card in driver.architectures if card >= OLDEST_ARCHITECTURE]
        chosen = {max(a for a in usable if a <= card) for card in cards}
    else:
        chosen = usable & set(DEFAULT_ARCHITECTURES)
    return tuple(sorted(chosen))
