"""Scratch memory for CUDA kernels that return how much they need."""

from collections.abc import Callable

import torch
from torch import Tensor

_LARGEST_KEPT = 6 * 2**20

# One buffer for each device and stream, whose launches are in order. A call takes it out while it
# launches, so that another thread's kernels cannot come between its own.
_kept: dict[tuple[int, int], Tensor] = {}


def run_with_workspace(kernel: Callable[..., int], first: Tensor, *others: object) -> None:
    """Small workspaces are kept, since allocating one costs the host as much as the launch."""
    key = workspace = None
    if not torch._C._cuda_isCurrentStreamCapturing():  # a graph must own what it points to
        device = first.get_device()
        key = (device, torch._C._cuda_getCurrentRawStream(device))
        workspace = _kept.pop(key, None)
    needed = kernel(first, *others, workspace)
    if needed > _LARGEST_KEPT:
        kernel(first, *others, first.new_empty(needed, dtype=torch.uint8))
    elif needed:
        del workspace  # before its successor is allocated
        workspace = first.new_empty(needed, dtype=torch.uint8)
        kernel(first, *others, workspace)
    if key is not None and workspace is not None:
        _kept[key] = workspace
