"""`python -m torchsparse3d`, and the loader's account of a build that will not do."""

import re
import sys
from functools import partial

import pytest

from torchsparse3d import __main__ as command
from torchsparse3d import _self_check
from torchsparse3d._self_check import speed
from torchsparse3d.backend import _native
from torchsparse3d.backend._fingerprint import sources_of
from torchsparse3d.data import SimulatedStreets
from torchsparse3d.nn import functional as F


@pytest.fixture(autouse=True)
def no_options(monkeypatch):
    monkeypatch.setattr("sys.argv", ["torchsparse3d"])


@pytest.mark.parametrize("name", _self_check.CHECKS)
def test_each_check_passes(device, name):
    _self_check.CHECKS[name](device)


@pytest.mark.skipif(not _native.SOURCES.is_dir(), reason="an installed copy has no sources")
def test_the_checks_reach_every_family_of_kernels(device, monkeypatch):
    module, families, reached = getattr(_native, device), set(), set()

    def watch(name, family):
        function = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args: reached.add(family) or function(*args))
        families.add(family)

    for source in sources_of(device):
        for name in re.findall(r"^TS3D_EXPORT\((\w+)\)", source.read_text(), re.MULTILINE):
            if hasattr(module, name) and source.parent.name not in ("core", "engine"):
                watch(name, source.parent.name)
    for check in _self_check.CHECKS.values():
        check(device)
    assert len(families) > 5 and reached == families


def test_the_speed_table(device, monkeypatch):
    monkeypatch.setattr(speed, "_SECONDS_A_FIGURE", 1e-9)
    monkeypatch.setattr(speed, "SimulatedStreets", partial(SimulatedStreets, beams=4, columns=64))
    title, _, *rows = [line.strip("|").split("|") for line in _self_check.speed_table(device)]
    assert len(rows) == (3 if device == "cpu" else 6)
    assert all(len(row) == len(title) and float(row[-1]) > 0 for row in rows)


def test_the_report(monkeypatch, capsys):
    monkeypatch.setattr(command, "CHECKS", dict(list(command.CHECKS.items())[:2]))
    assert command.main() == 0
    report = capsys.readouterr().out
    assert "CUDA kernels" in report and report.endswith("All checks passed.\n")


def test_an_example_gets_its_options(monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    monkeypatch.setattr("sys.argv", ["torchsparse3d", "segment", "--scan", "a.ply"])
    with pytest.raises(SystemExit, match="--scan needs --checkpoint"):
        command.main()


def test_a_wrong_number_fails_the_command(monkeypatch, capsys):
    monkeypatch.setattr(command, "CHECKS", dict(list(command.CHECKS.items())[:2]))
    conv3d = F.conv3d
    monkeypatch.setattr(F, "conv3d", lambda x, weight, **rest: conv3d(x, weight * 1.01, **rest))
    assert command.main() == 1
    report = capsys.readouterr().out
    assert "FAILED: output: off by 1.0e-02" in report and "failed on cpu" in report


def test_a_gpu_that_torch_cannot_use_is_pointed_out(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: NVIDIA L4'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("torch.version.cuda", None)
    assert "built without CUDA" in command._why_a_gpu_is_unused()
    monkeypatch.setattr("torch.version.cuda", "13.0")
    assert "driver supports CUDA 13.0" in command._why_a_gpu_is_unused()


def test_a_card_without_machine_code_is_pointed_out():
    cards = [(7, 5), (8, 0), (8, 9), (9, 0), (10, 0), (12, 0)]
    built = "sm_80 sm_90 compute_90, by nvcc 13.0"
    assert [card for card in cards if command._runs_ptx(built, *card)] == [(10, 0), (12, 0)]


def test_a_missing_cuda_module_gives_the_command_that_builds_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchsparse3d.backend._cuda", None)
    with pytest.raises(RuntimeError, match=r"built without CUDA.*TS3D_CUDA=1"):
        _native._load_cuda().conv()


@pytest.mark.skipif(not _native.SOURCES.is_dir(), reason="an installed copy has no sources")
def test_a_stale_build_is_refused(monkeypatch):
    monkeypatch.setattr(_native, "source_fingerprint", lambda name: "edited")
    with pytest.raises(ImportError, match="older than its sources"):
        _native._load("cpu")
