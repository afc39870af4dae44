"""Our layers and networks rebuilt in spconv, with the same weights."""

import copy
import functools
from typing import Any

import torch
from torch import nn

import torchsparse3d as ts3
import torchsparse3d.nn as spnn

from .scans import Voxels


def _spconv() -> Any:
    import spconv.pytorch

    if not torch.cuda.is_available():
        spconv.pytorch.ops.get_current_stream = lambda: 0  # its CPU backward asks for one
    return spconv.pytorch


@functools.cache
def _kernel_descriptions() -> list[Any]:
    from spconv import algo

    return list(map(algo.algocore.get_conv_algo_desp_from_param, algo.ALL_IMPGEMM_PARAMS))


def forget_tuning() -> None:
    """spconv tunes a channel shape on the first input that it sees, and never again."""
    ops = _spconv().ops
    if ops.CONV_CPP is not None:
        ops.CONV_CPP = type(ops.CONV_CPP)(_kernel_descriptions())


def tensor(voxels: Voxels) -> Any:
    return _spconv().SparseConvTensor(
        voxels.feats, voxels.coords, list(voxels.shape), voxels.batch_size
    )


def sorted_feats(x: Any) -> torch.Tensor:
    """In our row order; spconv leaves that of a strided layer unspecified."""
    batch, i, j, k = x.indices.long().unbind(1)
    return x.features[(((batch << 16 | i) << 16 | j) << 16 | k).argsort()]


def convolution(conv: spnn.Conv3d, level: int) -> nn.Module:
    """`level` is that of the layer's output. Layers of one level share their maps."""
    spconv = _spconv()
    sizes = (conv.in_channels, conv.out_channels, conv.kernel_size)
    weight = conv.weight.detach().permute(0, 2, 3, 4, 1)
    if conv.transposed:
        layer = spconv.SparseInverseConv3d(*sizes, indice_key=f"down{level + 1}", bias=False)
        weight = weight.transpose(0, 4)
    elif conv.stride != (1, 1, 1):
        layer = spconv.SparseConv3d(
            *sizes, conv.stride, conv.padding, indice_key=f"down{level}", bias=False
        )
    elif conv.kernel_size == (1, 1, 1):
        layer = spconv.SubMConv3d(*sizes, bias=False)
        weight = weight.flatten(1).T.reshape(weight.shape)  # it reads this memory as [in, out]
    else:
        layer = spconv.SubMConv3d(*sizes, indice_key=f"same{level}", bias=False)
    layer.weight.data = weight.clone(memory_format=torch.contiguous_format)
    return layer


def _layers(sequence: spnn.Sequential, level: int) -> nn.Module:
    spconv = _spconv()

    class Residual(spconv.SparseModule):  # type: ignore[name-defined]
        def __init__(self, block: spnn.ResidualBlock) -> None:
            super().__init__()
            self.body, self.shortcut = _layers(block.body, level), _layers(block.shortcut, level)

        def forward(self, x: Any) -> Any:
            out = self.body(x)
            return out.replace_feature((out.features + self.shortcut(x).features).relu_())

    def twin(layer: nn.Module) -> nn.Module:
        if isinstance(layer, spnn.Conv3d):
            return convolution(layer, level)
        if isinstance(layer, spnn.BatchNorm):
            return copy.deepcopy(layer.norm)
        return Residual(layer) if isinstance(layer, spnn.ResidualBlock) else nn.ReLU(inplace=True)

    return spconv.SparseSequential(*map(twin, sequence))


class MinkUNet(nn.Module):
    def __init__(self, ours: ts3.models.MinkUNet) -> None:
        super().__init__()
        self.stem = _layers(ours.stem, 0)
        self.encoder = nn.ModuleList(map(_layers, ours.encoder, (1, 2, 3, 4)))
        self.ups = nn.ModuleList(map(_layers, [s.up for s in ours.decoder], (3, 2, 1, 0)))
        self.blocks = nn.ModuleList(map(_layers, [s.blocks for s in ours.decoder], (3, 2, 1, 0)))
        self.head = nn.Linear(ours.head.in_features, ours.head.out_features).to(ours.head.weight)
        self.head.load_state_dict(ours.head.state_dict())

    def forward(self, x: Any) -> torch.Tensor:
        x = self.stem(x)
        skips = []
        for stage in self.encoder:
            skips.append(x.features)
            x = stage(x)
        for up, blocks in zip(self.ups, self.blocks):
            x = up(x)
            x = blocks(x.replace_feature(torch.cat([x.features, skips.pop()], 1)))
        return self.head(x.features)


def network(ours: nn.Module) -> nn.Module:
    if isinstance(ours, ts3.models.MinkUNet):
        return MinkUNet(ours)
    return _spconv().SparseSequential(*map(_layers, ours.stages, range(5)))
