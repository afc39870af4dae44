"""Loads the compiled modules and hands out the one that serves a tensor."""

import ctypes
import importlib
import os
import sys
from pathlib import Path
from typing import Any

import torch

from ._fingerprint import SOURCES, source_fingerprint

_EXCHANGE = torch.Tensor.__dlpack_c_exchange_api__
# Inside a registered operator these are off. Outside one they would miss what the kernel writes.
_RECORDING_MODES = (torch._C._TorchDispatchModeKey.PROXY, torch._C._TorchDispatchModeKey.FAKE)
_dispatch_modes = torch._C._len_torch_dispatch_stack
_AS_BYTES = {"dtype": torch.uint8}
# Without torch's pool, as under memcheck, each call's scratch memory is an allocation of its own.
_LARGEST_KEPT_SCRATCH = 0 if os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING") else 6 * 2**20
_REINSTALL = "pip install --force-reinstall --no-deps --no-cache-dir <the torchsparse3d source>"


def _load(name: str) -> Any:
    module = importlib.import_module(f"{__package__}._{name}")
    if SOURCES.is_dir() and module.fingerprint != source_fingerprint(name):
        raise ImportError(
            f"torchsparse3d's {name} module is older than its sources: run `make build`"
        )
    return module


def _load_cpu() -> Any:
    try:
        module = _load("cpu")
    except ModuleNotFoundError as error:
        raise ImportError(
            "torchsparse3d is not compiled. In a source checkout run `make build`; to use an "
            "installed copy, start Python outside the checkout."
        ) from error
    suffix = "dylib" if sys.platform == "darwin" else "so"
    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / f"libtorch_cpu.{suffix}"))
    hooks = (library.torch_parallel_for, library.torch_get_num_threads)
    addresses = [ctypes.cast(hook, ctypes.c_void_p).value for hook in hooks]
    module.initialize(_EXCHANGE, _AS_BYTES, *addresses)
    return module


class _MissingCuda:
    """Stands in for a CUDA module that did not load, and says why at its first use."""

    def __init__(self, summary: str, remedy: str = "") -> None:
        self.summary = summary
        self.reason = f"{summary}. {remedy}" if remedy else summary

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise RuntimeError(f"got a CUDA tensor, but {self.reason}")


def _load_cuda() -> Any:
    try:
        module = _load("cuda")
    except ModuleNotFoundError:
        return _MissingCuda(
            "torchsparse3d was built without CUDA",
            f"Rebuild it: TS3D_CUDA=1 {'make build' if SOURCES.is_dir() else _REINSTALL}",
        )
    except ImportError as error:
        return _MissingCuda(f"the CUDA module did not load: {error}")
    module.initialize(_EXCHANGE, _AS_BYTES, _LARGEST_KEPT_SCRATCH)
    return module


cpu = _load_cpu()
cuda = _load_cuda()


def has_cuda() -> bool:
    """Whether the CUDA module was built and loaded."""
    return not isinstance(cuda, _MissingCuda)


def kernels(tensor: torch.Tensor) -> Any:
    """The compiled module for a CPU or CUDA tensor.

    Its functions take contiguous tensors of one device (or None), numbers and tuples of integers.
    They check all of that, run on the device's current stream, and raise if a launch fails.
    """
    if _dispatch_modes() and any(map(torch._C._get_dispatch_mode, _RECORDING_MODES)):
        raise RuntimeError(
            "this torchsparse3d op needs real data and cannot be recorded by make_fx, torch.export "
            "or a fake-tensor mode: use torch.compile or torchsparse3d.capture"
        )
    return cuda if tensor.is_cuda else cpu
