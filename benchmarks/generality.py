"""One layer on other data, dtypes and kernels than the ones that the engine was tuned on."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from torchsparse3d.backend import _native

from .layers import compare_layer
from .scans import indoor_frame, kitti_batches, mesh_surface


@contextlib.contextmanager
def sm80_path(forced: bool) -> Iterator[None]:
    _native.cuda.force_sm80_path(forced)
    try:
        yield
    finally:
        _native.cuda.force_sm80_path(False)


def run_gpu(data: Path, peer: bool, iterations: int) -> list[dict[str, Any]]:
    """64 channels, fp16 and a k3 kernel on the KITTI batch of 4, unless the case says otherwise."""
    kitti = kitti_batches(data, "MinkUNet", 4, "cuda")[0]
    order = torch.randperm(len(kitti.coords), generator=torch.Generator().manual_seed(0))
    cases: dict[str, dict[str, Any]] = {
        "indoor frame, 2 cm": {"voxels": indoor_frame(data, "cuda")},
        "mesh surface, 512³": {"voxels": mesh_surface(data, "cuda")},
        "shuffled rows": {"voxels": kitti._replace(coords=kitti.coords[order])},
        "bf16": {"dtype": torch.bfloat16, "peer": False},  # spconv has none
        "TF32": {"dtype": torch.float32},
        "TF32, 128 channels": {"dtype": torch.float32, "channels": 128},
        "TF32, 256 channels": {"dtype": torch.float32, "channels": 256},
        "k5": {"kernel_size": 5},
        "depthwise": {"groups": 64, "peer": False},  # spconv has none
        "48 channels": {"channels": 48},
        "96 channels": {"channels": 96},
        "sm_80 path, 64 channels": {},
        "sm_80 path, 128 channels": {"channels": 128},
        "sm_80 path, 256 channels": {"channels": 256},
    }
    if peer:
        import spconv.constants

        spconv.constants.SPCONV_ALLOW_TF32 = True
    usual = {"voxels": kitti, "channels": 64, "dtype": torch.float16, "peer": peer}
    rows = []
    for name, changes in cases.items():
        options = usual | changes
        with sm80_path(name.startswith("sm_80")):
            times = compare_layer(iterations=iterations, **options)
        rows.append({"case": name, "voxels": len(options["voxels"].coords)} | times)
    return rows
