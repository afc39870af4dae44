"""The host's own time: MinkUNet at an eighth of its width, on 24 voxels."""

from pathlib import Path
from typing import Any

import torch

import torchsparse3d as ts3

from .timing import wall_ms


def run_cpu(data: Path, peer: bool, iterations: int) -> list[dict[str, Any]]:
    torch.manual_seed(0)
    coords = (torch.rand(1, 8, 8, 8) < 0.2).nonzero()[:24].int()
    feats, model = torch.randn(24, 4), ts3.models.MinkUNet(4, 5, 0.125)
    parameters = list(model.parameters())

    @torch.no_grad()
    def infer(_: int) -> None:
        model(ts3.SparseTensor(feats, coords))

    def train(_: int) -> None:
        torch.autograd.grad(model(ts3.SparseTensor(feats, coords)).square().mean(), parameters)

    row = {"training ms": wall_ms(train, "cpu", 100 * iterations)}
    model.eval()
    return [row | {"inference ms": wall_ms(infer, "cpu", 100 * iterations)}]
