"""The build's choice of nvcc and architectures, on machines made of shell scripts."""

import pytest

from build_tools import toolkit
from build_tools.toolkit import find_toolkit, nvcc_requirements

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
        script(
            self.root / home / "bin/nvcc",
            f"--version) echo 'Cuda compilation tools, release {version}, V{version}.1';;\n"
            "--list*) echo compute_75 compute_80 compute_86 compute_89 compute_90;;",
        )
        (self.root / home / "lib").mkdir()
        (self.root / home / "lib/libcudart_static.a").touch()


@pytest.fixture
def machine(tmp_path, monkeypatch):
    for name in ("TS3D_CUDA", "CUDA_HOME", "CUDA_PATH", "TORCH_CUDA_ARCH_LIST"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr(toolkit, "USUAL_PLACES", ("nvcc",))
    monkeypatch.setattr(toolkit, "PYPI_NVCC", "packages-of-this-test/bin/nvcc")
    monkeypatch.setattr("sys.platform", "linux")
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
    assert find_toolkit().describe() == f"sm_86 and PTX, by nvcc {asked}"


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
    machine.with_driver("13.0", "7.5")
    assert nvcc_requirements() == []
    with pytest.raises(SystemExit, match="need sm_80"):
        find_toolkit()


@pytest.mark.parametrize(
    ("cards", "listed", "expected"),
    [
        ((), "", (80, 90)),
        (("7.5", "8.9", "8.6"), "", (86, 89)),
        (("12.0",), "", (90,)),
        (("8.6",), "7.5;8.0 9.0a+PTX", (80, 90)),
        (("7.5",), "Ampere", (80, 86)),
    ],
)
def test_architectures(machine, monkeypatch, cards, listed, expected):
    if cards:
        machine.with_driver("12.8", *cards)
    machine.with_nvcc("12.4")
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
    assert find_toolkit().architectures == expected


def test_a_list_of_unusable_architectures_is_refused(machine, monkeypatch):
    machine.with_nvcc("12.4")
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "7.0")
    with pytest.raises(SystemExit, match=r"names none.*8\.0, 8\.6"):
        find_toolkit()
