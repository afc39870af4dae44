"""The build's choice of nvcc and architectures, on machines made of shell scripts."""

import shutil
import subprocess
from pathlib import Path

import pytest

from build_tools import toolkit
from build_tools.architectures import Targets
from build_tools.compile import GLIBC_WRAPPERS, nvcc_command
from build_tools.toolkit import Toolkit, find_toolkit, nvcc_requirements

pytestmark = pytest.mark.no_sanitizer


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'#!/bin/sh\ncase "$1" in\n{body}\nesac\n')
    path.chmod(0o755)


class Machine:
    def __init__(self, root):
        self.root = root

    def with_driver(self, cuda, *cards):
        listing = "; ".join(f"echo {card}" for card in cards)
        banner = f"| NVIDIA-SMI 1.2   CUDA Version: {cuda}   |"
        script(self.root / "bin/nvidia-smi", f"--query*) {listing};;\n*) echo '{banner}';;")

    def with_nvcc(self, version, home="."):
        own = (110, 120) if version >= "13" else (61, 70, 72)
        known = " ".join(f"compute_{number}" for number in (*own, 75, 80, 86, 87, 89, 90))
        script(
            self.root / home / "bin/nvcc",
            f"--version) echo 'Cuda compilation tools, release {version}, V{version}.1';;\n"
            f"--list*) echo {known};;",
        )
        (self.root / home / "lib").mkdir()
        (self.root / home / "lib/libcudart_static.a").touch()


@pytest.fixture
def machine(tmp_path, monkeypatch):
    for name in (
        "TS3D_CUDA",
        "CUDA_HOME",
        "CUDA_PATH",
        "TORCH_CUDA_ARCH_LIST",
        "CXX",
        "CUDAHOSTCXX",
    ):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr(toolkit, "USUAL_PLACES", ("nvcc",))
    monkeypatch.setattr(toolkit, "PYPI_NVCC", "packages-of-this-test/bin/nvcc")
    monkeypatch.setattr("sys.platform", "linux")
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    monkeypatch.syspath_prepend(tmp_path)
    script(tmp_path / "bin/nvidia-smi", "*) echo 'could not communicate with the driver';;")
    return Machine(tmp_path)


def test_no_gpu_and_no_nvcc_builds_for_the_cpu_and_downloads_nothing(machine):
    assert nvcc_requirements() == []
    assert find_toolkit() is None


def test_cuda_can_be_demanded_or_declined(machine, monkeypatch):
    monkeypatch.setenv("TS3D_CUDA", "1")
    assert "nvidia-cuda-nvcc==13.0.*" in nvcc_requirements()
    with pytest.raises(SystemExit, match="nvcc was not found"):
        find_toolkit()
    machine.with_driver("13.0", "9.0")
    monkeypatch.setenv("TS3D_CUDA", "0")
    assert nvcc_requirements() == [] and find_toolkit() is None
    monkeypatch.setenv("TS3D_CUDA", "yes")
    with pytest.raises(SystemExit, match="must be 0 or 1"):
        find_toolkit()


@pytest.mark.parametrize(
    ("driver", "asked"), [("13.0", "13.0"), ("13.2", "13.2"), ("14.1", "13.5")]
)
def test_a_driver_alone_gets_the_nvcc_that_it_can_run(machine, driver, asked):
    machine.with_driver(driver, "8.6")
    machine.with_nvcc("11.5")
    assert f"nvidia-cuda-nvcc=={asked}.*" in nvcc_requirements()
    machine.with_nvcc(asked, "packages-of-this-test")
    assert nvcc_requirements() == []
    assert find_toolkit().describe() == f"sm_86 compute_86, by nvcc {asked}"


def test_an_old_driver_is_told_where_to_get_nvcc_12(machine, monkeypatch):
    machine.with_driver("12.4", "8.9")
    machine.with_nvcc("13.0")
    assert nvcc_requirements() == []
    with pytest.raises(SystemExit, match=r"(?s)runs only CUDA 12.*conda-forge.*TS3D_CUDA=0"):
        find_toolkit()
    machine.with_nvcc("12.4", "conda")
    monkeypatch.setenv("CUDA_HOME", str(machine.root / "conda"))
    assert find_toolkit().version == (12, 4)


def test_an_old_card_is_named_before_anything_is_downloaded(machine):
    machine.with_driver("13.0", "6.1")
    assert nvcc_requirements() == []
    with pytest.raises(SystemExit, match="need sm_70"):
        find_toolkit()


def test_a_v100_gets_nvcc_12(machine, monkeypatch):
    machine.with_driver("13.0", "7.0")
    machine.with_nvcc("13.0", "new")
    monkeypatch.setenv("CUDA_HOME", str(machine.root / "new"))
    assert nvcc_requirements() == []
    with pytest.raises(SystemExit, match=r"cannot compile for 7\.0.*Only nvcc 12.*conda-forge"):
        find_toolkit()
    machine.with_nvcc("12.9")
    assert find_toolkit().describe() == "sm_70 compute_70, by nvcc 12.9"


@pytest.mark.parametrize(
    ("cards", "listed", "expected"),
    [
        ((), "", "sm_75 sm_80 sm_90 compute_90"),
        (("6.1", "7.5", "8.9", "8.6"), "", "sm_75 sm_86 sm_89 compute_89"),
        (("12.0",), "", "sm_90 compute_90"),
        (("8.6",), "7.5;8.0 9.0a+PTX", "sm_75 sm_80 sm_90 compute_90"),
        (("8.6",), "7.0, 8.0+ptx,9.0", "sm_70 sm_80 sm_90 compute_80 compute_90"),
        (("7.5",), "Ampere", "sm_80 sm_86 compute_86"),
        ((), "Ampere+Tegra", "sm_87 compute_87"),
        (
            (),
            "5.2;6.1+PTX;7.5;8.0",
            "sm_75 sm_80 compute_75 compute_80 (too old to build: 5.2, 6.1)",
        ),
    ],
)
def test_architectures(machine, monkeypatch, capsys, cards, listed, expected):
    if cards:
        machine.with_driver("12.8", *cards)
    machine.with_nvcc("12.4")
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
    targets = find_toolkit().targets
    assert targets.describe() == expected and expected in capsys.readouterr().err
    codes = [flag.split(",code=")[1] for flag in targets.gencode_flags()]
    assert codes == expected.split(" (")[0].split()


def test_an_arm_machine_without_a_gpu_also_builds_for_jetson(machine, monkeypatch):
    machine.with_nvcc("12.6")
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    assert find_toolkit().targets.machine_code == (75, 80, 87, 90)


@pytest.mark.parametrize(
    ("listed", "complaint"),
    [
        ("6.1", r"nothing from 7\.0 on"),
        ("8.0 86", "has '86'"),
        ("8.0 Amper", "has 'Amper'"),
        ("8.0 12.0", r"version 12\.4, which cannot compile for 12\.0"),
    ],
)
def test_no_listed_architecture_is_lost_in_silence(machine, monkeypatch, listed, complaint):
    machine.with_nvcc("12.4")
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
    with pytest.raises(SystemExit, match=complaint):
        find_toolkit()


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, None),
        ({"CXX": "/usr/bin/ccache g++-12 -pipe"}, "g++-12"),
        ({"CXX": "clang++", "CUDAHOSTCXX": "/opt/gcc/bin/g++"}, "/opt/gcc/bin/g++"),
    ],
)
def test_the_host_compiler_reaches_nvcc(machine, monkeypatch, variables, expected):
    machine.with_nvcc("12.4")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    words = nvcc_command(find_toolkit(), Path("kernel.cu"))
    assert (words[words.index("-ccbin") + 1] if "-ccbin" in words else None) == expected


NEW_GLIBC = {
    "libc-header-start.h": """
#undef __GLIBC_USE_IEC_60559_FUNCS_EXT_C23
#define __GLIBC_USE_IEC_60559_FUNCS_EXT_C23 1""",
    "mathcalls.h": """
#if __GLIBC_USE_IEC_60559_FUNCS_EXT_C23
extern double rsqrt(double) noexcept(true);
#endif""",
}


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_a_glibc_that_declares_rsqrt(tmp_path):
    (tmp_path / "bits").mkdir()
    for name, addition in NEW_GLIBC.items():
        (tmp_path / "bits" / name).write_text(f"#include_next <bits/{name}>{addition}\n")
    source = tmp_path / "kernel.cu"
    source.write_text("__global__ void kernel(double* x) { *x = rsqrt(*x); }\n")
    real = Toolkit("nvcc", (0, 0), tmp_path, Targets((80,), ()))
    command = [*nvcc_command(real, source), f"-I{tmp_path}", "-c", source, "-o", tmp_path / "o"]
    unwrapped = [word for word in command if word != f"-I{GLIBC_WRAPPERS}"]
    if b"rsqrt" not in subprocess.run(unwrapped, capture_output=True).stderr:
        pytest.skip("this nvcc has no such clash")
    subprocess.run(command, check=True)
