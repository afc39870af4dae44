"""What the installation says of a GPU, to programs that choose a device."""

import types

import pytest
import torch

from torchsparse3d import _devices
from torchsparse3d.backend import _native
from torchsparse3d.tasks import _run

CPU = torch.device("cpu")


@pytest.fixture
def cpu_as_gpu(monkeypatch):
    monkeypatch.setattr(_devices._torch, "is_nvidia", lambda tensor: True)


def test_a_build_without_cuda_cannot_use_one(cpu_as_gpu, monkeypatch):
    monkeypatch.setattr(_native, "cuda", _native._MissingCuda("it has no CUDA", "Rebuild it"))
    assert _devices.why_unusable(CPU) == "it has no CUDA. Rebuild it"


@pytest.mark.parametrize(("architecture", "fast"), [(70, False), (75, False), (80, True)])
def test_bfloat16_is_fast_from_sm_80(cpu_as_gpu, monkeypatch, architecture, fast):
    module = types.SimpleNamespace(code_in_use=lambda tensor: (architecture, 0))
    monkeypatch.setattr(_native, "cuda", module)
    assert _devices.why_unusable(CPU) is None and _devices.has_fast_bfloat16(CPU) == fast


@pytest.mark.gpu
def test_a_card_runs_code_that_was_built_and_keeps_to_its_shared_memory():
    assert _devices.why_unusable(torch.device("cuda")) is None
    architecture, shared = _native.cuda.code_in_use(torch.empty(1, device="cuda"))
    assert f"_{architecture}" in _native.cuda.architectures
    assert shared == {70: 96 * 1024, 75: 64 * 1024}.get(architecture, shared) >= 64 * 1024


def test_training_passes_over_a_gpu_that_it_cannot_use(monkeypatch):
    for name, value in {"is_available": True, "device_count": 1, "current_device": 0}.items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    monkeypatch.setattr(_run, "why_unusable", lambda device: "it is too old")
    with pytest.warns(UserWarning, match="running on the CPU.*too old"):
        assert _run.choose_device(None) == CPU
    with pytest.raises(ValueError, match="cuda, but it is too old"):
        _run.choose_device("cuda")
