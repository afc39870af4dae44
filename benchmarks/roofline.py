"""The least time that convolutions could take: for each, the slower of arithmetic and traffic."""

import functools
from typing import Any, NamedTuple

import torch
from torch import nn

import torchsparse3d as ts3
import torchsparse3d.nn as spnn
from torchsparse3d.tensor import voxels_of

from .timing import wall_ms


class Ceilings(NamedTuple):
    tflops: float  # of a dense fp16 product
    terabytes: float  # read and written a second by a copy


@functools.cache
def ceilings() -> Ceilings:
    side, repeats = 8192, 10
    matrix = torch.randn(side, side, device="cuda", dtype=torch.float16)
    source = torch.empty(2**30, device="cuda", dtype=torch.uint8)
    product, target = torch.empty_like(matrix), torch.empty_like(source)

    def seconds(call: Any) -> float:
        return wall_ms(lambda _: [call() for _ in range(repeats)], "cuda", 3, 1) / repeats / 1000

    return Ceilings(
        2 * side**3 / seconds(lambda: torch.mm(matrix, matrix, out=product)) / 1e12,
        2 * source.nbytes / seconds(lambda: target.copy_(source)) / 1e12,
    )


def roofline_ms(model: nn.Module, x: ts3.SparseTensor) -> float:
    """For the forward pass of a model's convolutions. Only real pairs of voxels count as work."""
    peak, times = ceilings(), []

    def note(conv: spnn.Conv3d, inputs: tuple[ts3.SparseTensor], out: ts3.SparseTensor) -> None:
        kernel_map = conv._settings.route(voxels_of(inputs[0]), None)[1]
        pairs = int((kernel_map.neighbors() >= 0).sum())
        flops = 2 * pairs * conv.in_channels * conv.out_channels / conv.groups
        traffic = inputs[0].feats.nbytes + out.feats.nbytes + conv.weight.nbytes
        times.append(max(flops / peak.tflops, traffic / peak.terabytes) / 1e9)

    convs = [layer for layer in model.modules() if isinstance(layer, spnn.Conv3d)]
    hooks = [conv.register_forward_hook(note) for conv in convs]
    with torch.no_grad():
        model(x)
    for hook in hooks:
        hook.remove()
    return sum(times)
