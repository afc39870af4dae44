"""A segment's blocks again as separate layers, for a backward pass that is itself differentiated.

The fields are those of csrc/engine/program.h, and -1 is no slot.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ..backend.batch_norm import Statistics
from ..geometry import KernelMap
from ..nn.functional._batch_norm import batch_norm
from ..nn.functional.conv import convolve, kernel_weight

LEAKY_RELU, ELU, SILU, GELU = range(4)


class Block(NamedTuple):
    output: int
    input: int
    conv: tuple[int, ...] | None
    norm: tuple[Any, ...] | None
    residual: int
    relu: bool
    parts: list[int]
    activation: tuple[int, float] | None


def run_plainly(blocks: list[Any], slots: list[Any], kernel_maps: list[KernelMap]) -> None:
    for block in map(Block._make, blocks):
        slots[block.output] = _result(block, slots, kernel_maps)


def _result(block: Block, slots: list[Any], kernel_maps: list[KernelMap]) -> Tensor:
    if block.parts:
        return torch.cat([slots[part] for part in block.parts], 1)
    x = slots[block.input]
    if block.activation is not None:
        kind, factor = block.activation
        if kind in (LEAKY_RELU, ELU):
            return F.elu(x, factor) if kind == ELU else F.leaky_relu(x, factor)
        return F.silu(x) if kind == SILU else F.gelu(x)
    if block.conv is not None:
        number, weight, bias, layout, outputs, groups = block.conv
        kernel_map = kernel_maps[number]
        kernel = kernel_weight(slots[weight], layout, outputs, kernel_map)
        x = convolve(x, kernel, slots[bias], kernel_map, groups)
    if block.norm is not None:
        gamma, beta, mean, variance, count, epsilon, from_batch = block.norm
        # The forward pass has updated the running statistics already.
        mean, variance = (None, None) if from_batch else (slots[mean], slots[variance])
        statistics = Statistics(mean, variance, None, 0.0, epsilon, bool(from_batch))
        x = batch_norm(x, slots[count], slots[gamma], slots[beta], statistics)
    if block.residual >= 0:
        x = x + slots[block.residual]
    return x.relu() if block.relu else x
