"""Loads the compiled modules and hands out the one that serves a tensor."""

import importlib
import os
from typing import Any

import torch

from .. import _torch
from .._torch import has_dispatch_mode, is_recording
from ._fingerprint import SOURCES, source_fingerprint

DTYPES = (  # as in csrc/core/array.h
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.int32, torch.int64, torch.uint8, torch.bool),
)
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
    threads = (torch.get_num_threads, *_torch.thread_pool_addresses())
    module.initialize(_torch.dlpack_exchange, DTYPES, *threads)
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
    if _torch.IS_ROCM:
        return _MissingCuda("this torch is for AMD GPUs, which go through a copy on the CPU")
    try:
        module = _load("cuda")
    except ModuleNotFoundError:
        return _MissingCuda(
            "torchsparse3d was built without CUDA",
            f"Rebuild it: TS3D_CUDA=1 {'make build' if SOURCES.is_dir() else _REINSTALL}",
        )
    except ImportError as error:
        return _MissingCuda(f"the CUDA module did not load: {error}")
    module.initialize(
        _torch.dlpack_exchange, DTYPES, _torch.current_stream_handle, _LARGEST_KEPT_SCRATCH
    )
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
    if has_dispatch_mode() and is_recording():  # the record would miss what the kernel writes
        raise RuntimeError(
            "this torchsparse3d op needs real data and cannot be recorded by make_fx, torch.export "
            "or a fake-tensor mode: use torch.compile or torchsparse3d.capture"
        )
    return cuda if tensor.is_cuda else cpu
