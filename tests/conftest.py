import functools
import os
from pathlib import Path

import pytest
import torch

from torchsparse3d.backend import _native

GPU = pytest.mark.gpu
INSTRUCTION_SETS = ("portable", "avx2", "avx512")


def pytest_configure(config):
    if hasattr(config, "workerinput"):
        torch.set_num_threads(min(torch.get_num_threads(), 2))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        if os.environ.get("TS3D_REQUIRE_GPU"):
            pytest.fail("no CUDA device is available")
        pytest.skip("needs a CUDA device")


@functools.cache
def start_lazy_device():
    import torch._lazy.ts_backend

    torch._lazy.ts_backend.init()


@pytest.fixture(autouse=True)
def no_graphs_without_the_memory_pool(monkeypatch):
    """memcheck runs without torch's pool, which a CUDA graph cannot do."""
    if os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING"):
        monkeypatch.setattr(
            torch.cuda.CUDAGraph, "__new__", lambda *_, **__: pytest.skip("no pool")
        )


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=GPU)])
def device(request):
    return request.param


@pytest.fixture(params=["cpu", "lazy", pytest.param("cuda", marks=GPU)])
def any_device(request):
    """Adds torch's `lazy` device, which stands for all that go through a copy on the CPU."""
    if request.param == "lazy":
        start_lazy_device()
    return request.param


@pytest.fixture(
    params=[*INSTRUCTION_SETS, pytest.param("cuda", marks=GPU), pytest.param("sm80", marks=GPU)]
)
def kernel_device(request):
    """A device, once for each family of kernels that it can run."""
    if request.param in INSTRUCTION_SETS:
        wanted = INSTRUCTION_SETS.index(request.param)
        if _native.cpu.limit_instruction_set(wanted) != wanted:
            pytest.skip(f"this processor has no {request.param}")
        yield "cpu"
        _native.cpu.limit_instruction_set(len(INSTRUCTION_SETS))
    else:
        _native.cuda.force_sm80_path(request.param == "sm80")
        yield "cuda"
        _native.cuda.force_sm80_path(False)


@pytest.fixture
def exact_float32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture
def deterministic():
    """torch's deterministic mode, which also fills each new empty tensor with NaN."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def real_data():
    """`real_data("kitti")` is that folder of TS3D_DATA; the test skips if it is not there."""

    def find(name):
        root = os.environ.get("TS3D_DATA")
        if not root or not (Path(root) / name).exists():
            pytest.skip(f"TS3D_DATA has no {name}")
        return Path(root) / name

    return find
