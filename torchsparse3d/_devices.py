"""What this installation can do on a GPU, for programs that choose a device themselves."""

import torch

from . import _torch
from .backend import _native


def why_unusable(device: torch.device) -> str | None:
    """Why ops on a CUDA device would raise, or None if they will run."""
    try:
        probe = torch.ones(1, device=device)  # torch, too, may have no code for the card
        if _torch.is_nvidia(probe):
            _native.cuda.code_in_use(probe)
    except RuntimeError as error:
        return str(error).removeprefix("got a CUDA tensor, but ")
    return None


def has_fast_bfloat16(device: torch.device) -> bool:
    """Before sm_80 it gives right results, but only float16 has tensor cores or cuDNN kernels."""
    probe = torch.empty(1, device=device)
    return _torch.is_nvidia(probe) and _native.cuda.code_in_use(probe)[0] >= 80
