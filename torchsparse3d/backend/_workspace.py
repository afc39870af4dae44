"""Scratch memory for CUDA kernels that return how much they need."""

import threading
from collections.abc import Callable

import torch
from torch import Tensor

_LARGEST_KEPT = 4 * 2**20


class _Kept(threading.local):
    """One buffer for each thread and stream: those launches are in order, so they can share it."""

    def __init__(self) -> None:
        self.buffers: dict[tuple[int, int], Tensor] = {}


_kept = _Kept()


def run_with_workspace(kernel: Callable[..., int], first: Tensor, *others: object) -> None:
    """Small workspaces are kept, since allocating one costs the host as much as the launch."""
    key = workspace = None
    if not torch._C._cuda_isCurrentStreamCapturing():  # a graph must own what it points to
        device = first.get_device()
        key = (device, torch._C._cuda_getCurrentRawStream(device))
        workspace = _kept.buffers.get(key)
    needed = kernel(first, *others, workspace)
    if needed:
        workspace = first.new_empty(needed, dtype=torch.uint8)
        kernel(first, *others, workspace)
        if key is not None and needed <= _LARGEST_KEPT:
            _kept.buffers[key] = workspace
