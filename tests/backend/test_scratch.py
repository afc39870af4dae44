"""The temporary memory that native code takes from torch."""

import pytest
import torch
from helpers import random_tensor
from torch.overrides import TorchFunctionMode

import torchsparse3d.nn as spnn
import torchsparse3d.nn.functional as F
from torchsparse3d.backend import _native


class NoBytesLeft(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if kwargs == {"dtype": torch.uint8}:
            raise torch.OutOfMemoryError("no bytes left")
        return function(*args, **(kwargs or {}))


def test_running_out_of_it_raises_torchs_error_and_does_no_harm(device):
    volume = torch.randn(1, 2, 5, 6, 7, device=device)
    rois = volume.new_tensor([[0, 0, 0, 0, 4, 5, 6]])
    _native.kernels(volume).drop_scratch()
    with NoBytesLeft(), pytest.raises(torch.OutOfMemoryError, match="no bytes left"):
        F.roi_pool3d(volume, rois, 1)
    assert torch.equal(F.roi_pool3d(volume, rois, 1).flatten(), volume.amax((0, 2, 3, 4)))


@pytest.mark.gpu
@pytest.mark.no_sanitizer
@torch.no_grad()
def test_only_a_small_block_is_kept():
    def kept_after(channels):
        x = random_tensor(100, channels, "cuda", torch.float16)
        layer = spnn.Conv3d(channels, channels).cuda().half()
        layer(x)  # builds the map
        _native.cuda.drop_scratch()
        before = torch.cuda.memory_allocated()
        layer(x)
        return torch.cuda.memory_allocated() - before

    assert 0 < kept_after(64) <= 6 * 2**20
    assert kept_after(512) == 0
