"""Networks in the styles that people write for spconv, with norms and sums called by hand.

Each takes the module that provides spconv's interface. They have the layers of Pointcept's SpUNet,
and of OpenPCDet's VoxelResBackBone8x and VoxelNeXt backbones.
"""

import functools
from typing import Any

import torch
from torch import nn

_norm = functools.partial(nn.BatchNorm1d, eps=1e-3, momentum=0.01)


def _stack(spconv: Any, conv: nn.Module) -> nn.Module:
    return spconv.SparseSequential(conv, _norm(conv.out_channels), nn.ReLU())


def _residual(spconv: Any, inputs: int, outputs: int, key: str, bias: bool) -> nn.Module:
    class Residual(spconv.SparseModule):
        def __init__(self) -> None:
            super().__init__()
            self.first = spconv.SubMConv3d(inputs, outputs, 3, bias=bias, indice_key=key)
            self.second = spconv.SubMConv3d(outputs, outputs, 3, bias=bias, indice_key=key)
            self.first_norm, self.second_norm = _norm(outputs), _norm(outputs)
            self.relu = nn.ReLU()
            self.side = None
            if inputs != outputs:
                narrow = spconv.SubMConv3d(inputs, outputs, 1, bias=False)
                self.side = spconv.SparseSequential(narrow, _norm(outputs))

        def forward(self, x: Any) -> Any:
            y = self.first(x)
            y = y.replace_feature(self.first_norm(y.features))
            y = self.second(y.replace_feature(self.relu(y.features)))
            y = y.replace_feature(self.second_norm(y.features))
            y = y.replace_feature(y.features + (self.side(x) if self.side else x).features)
            return y.replace_feature(self.relu(y.features))

    return Residual()


class UNet(nn.Module):
    WIDTHS = (32, 32, 64, 128, 256, 256, 128, 96, 96)
    DEPTHS = (2, 3, 4, 6, 2, 2, 2, 2)

    def __init__(self, spconv: Any, in_channels: int = 4, classes: int = 19) -> None:
        super().__init__()
        widths = self.WIDTHS
        self.stem = _stack(spconv, spconv.SubMConv3d(in_channels, widths[0], 5, bias=False))
        self.resample, self.stages = nn.ModuleList(), nn.ModuleList()
        for stage, depth in enumerate(self.DEPTHS):
            inputs, outputs = widths[stage : stage + 2]
            if stage < 4:
                level, joined = stage + 1, outputs
                conv = spconv.SparseConv3d(inputs, outputs, 2, 2, bias=False, indice_key=f"{level}")
            else:
                level, joined = 7 - stage, outputs + widths[7 - stage]
                conv = spconv.SparseInverseConv3d(inputs, outputs, 2, f"{level + 1}", bias=False)
            self.resample.append(_stack(spconv, conv))
            sizes = [joined] + [outputs] * (depth - 1)
            blocks = [_residual(spconv, size, outputs, f"same{level}", False) for size in sizes]
            self.stages.append(spconv.SparseSequential(*blocks))
        self.head = spconv.SubMConv3d(widths[-1], classes, 1)

    def forward(self, x: Any) -> Any:
        skips = [self.stem(x)]
        for resample, stage in zip(self.resample[:4], self.stages[:4]):
            skips.append(stage(resample(skips[-1])))
        x = skips.pop()
        for resample, stage in zip(self.resample[4:], self.stages[4:]):
            x = resample(x)
            x = stage(x.replace_feature(torch.cat((x.features, skips.pop().features), dim=1)))
        return self.head(x)


class Backbone(nn.Module):
    """Four levels and a layer that halves the height, in z, y, x."""

    def __init__(self, spconv: Any, in_channels: int = 4, levels: int = 4) -> None:
        super().__init__()
        widths = (16, 32, 64, 128, 128, 128)[:levels]
        self.stages = nn.ModuleList()
        for level, (inputs, outputs) in enumerate(zip((in_channels, *widths), widths)):
            if level:
                padding = (0, 1, 1) if level == 3 and levels == 4 else 1
                conv = spconv.SparseConv3d(inputs, outputs, 3, 2, padding, bias=False)
            else:
                conv = spconv.SubMConv3d(inputs, outputs, 3, bias=False, indice_key="same0")
            blocks = [_residual(spconv, outputs, outputs, f"same{level}", True) for _ in range(2)]
            self.stages.append(spconv.SparseSequential(_stack(spconv, conv), *blocks))
        self.out = self._output_layers(spconv)

    def _output_layers(self, spconv: Any) -> nn.Module:
        return _stack(spconv, spconv.SparseConv3d(128, 128, (3, 1, 1), (2, 1, 1), bias=False))

    def levels(self, x: Any) -> list[Any]:
        return [x := stage(x) for stage in self.stages]

    def forward(self, x: Any) -> Any:
        levels = self.levels(x)  # a detector keeps them all
        return self.out(levels[-1])


class FlatBackbone(Backbone):
    """Six levels. The last three are merged, summed over the height, and convolved in 2D."""

    def __init__(self, spconv: Any, in_channels: int = 4) -> None:
        super().__init__(spconv, in_channels, 6)
        self.make_tensor = spconv.SparseConvTensor

    def _output_layers(self, spconv: Any) -> nn.Module:
        spread = _stack(spconv, spconv.SparseConv2d(128, 128, 3, padding=1, bias=False))
        return spconv.SparseSequential(spread, _stack(spconv, spconv.SubMConv2d(128, 128, 3)))

    def forward(self, x: Any) -> Any:
        coarse = self.levels(x)[3:]
        places = [level.indices[:, [0, 2, 3]] for level in coarse]
        for step, place in enumerate(places):
            place[:, 1:] *= 2**step
        columns, column_of = torch.unique(torch.cat(places), dim=0, return_inverse=True)
        feats = torch.cat([level.features for level in coarse])
        sums = feats.new_zeros(len(columns), feats.shape[1]).index_add_(0, column_of, feats)
        return self.out(self.make_tensor(sums, columns, coarse[0].spatial_shape[1:], x.batch_size))
