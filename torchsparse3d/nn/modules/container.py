"""Layers made of layers."""

from typing import Any

from torch import nn

from ..._checks import Size3, as_triple
from ..._eager import whole_or_eager
from ...tensor import SparseTensor, voxels_of
from ._fusion import Block, find_block, is_plain_relu, run_block, run_blocks, whole_blocks
from ._hooks import is_plain
from .conv import Conv3d
from .norm import BatchNorm, apply_norm
from .rowwise import ReLU, on_rows

_ROWWISE_WITH_PARAMETERS = (nn.Linear, nn.LayerNorm, nn.RMSNorm, nn.PReLU)


class Sequential(nn.Sequential):
    """Applies layers in turn. Plain `torch.nn` layers are applied to the features.

    Runs of `Conv3d`, batch norm (ours or `BatchNorm1d`) and ReLU are fused. Results, running
    statistics and state-dict keys are those of the separate layers, and a layer that has a hook is
    called on its own.
    """

    def forward(self, x: Any) -> Any:
        return _run(self, x)


@whole_or_eager
def _run(sequence: nn.Module, x: Any) -> Any:
    layers: list[Any] = list(sequence._modules.values())
    position = 0
    while position < len(layers):
        layer = layers[position]
        position += 1
        if not isinstance(x, SparseTensor):
            x = layer(x)
        elif blocks := whole_blocks(layers, position - 1):
            x, position = run_blocks(blocks, x), blocks[-1].end
        elif (block := find_block(layers, position - 1)) is not None:
            x, position = run_block(block, x), block.end
        elif type(layer) in _ROWWISE_WITH_PARAMETERS:
            x = on_rows(layer, x)
        elif type(layer) is nn.SyncBatchNorm:
            x = x.replace_feats(apply_norm(layer, x.feats))
        elif _takes_plain_tensors(layer):
            x = x.replace_feats(layer(x.feats))
        else:
            x = layer(x)
    return x


def _takes_plain_tensors(layer: nn.Module) -> bool:
    """Whether its `forward` is one of torch's own. Any other layer gets the SparseTensor."""
    if isinstance(layer, nn.Sequential) and type(layer).forward is nn.Sequential.forward:
        return all(map(_takes_plain_tensors, layer))
    return type(layer).forward.__module__.startswith("torch.nn.")


class ResidualBlock(nn.Module):
    """`relu(body(x) + shortcut(x))`, fused into the body's last layer.

    The body is convolution, batch norm, ReLU, convolution, batch norm. The shortcut is x itself,
    or a convolution and a batch norm if the channel count or the stride changes.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size3 = 3,
        stride: Size3 = 1,
        *,
        dilation: Size3 = 1,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
    ) -> None:
        super().__init__()
        self.body = Sequential(
            Conv3d(in_channels, out_channels, kernel_size, stride, dilation=dilation),
            BatchNorm(out_channels, eps, momentum),
            ReLU(),
            Conv3d(out_channels, out_channels, kernel_size, dilation=dilation),
            BatchNorm(out_channels, eps, momentum),
        )
        self.shortcut = Sequential()
        if as_triple("stride", stride) != (1, 1, 1):
            # The same window as the body's, so that both branches reach the same voxels.
            self.shortcut.append(
                Conv3d(in_channels, out_channels, kernel_size, stride, dilation=dilation)
            )
        elif in_channels != out_channels:
            self.shortcut.append(Conv3d(in_channels, out_channels, 1))
        if len(self.shortcut):
            self.shortcut.append(BatchNorm(out_channels, eps, momentum))
        self.relu = ReLU()

    def forward(self, x: SparseTensor) -> SparseTensor:
        return self._run(x)

    @whole_or_eager
    def _run(self, x: SparseTensor) -> SparseTensor:
        voxels_of(x)
        parts: Any = self._modules
        body, side, relu = parts["body"], parts["shortcut"], parts["relu"]
        if not is_plain(side, Sequential):
            shortcut = side(x)
        else:
            shortcut = _run(side, x) if side._modules else x
        if is_plain(body, Sequential) and is_plain_relu(relu):
            layers = list(body._modules.values())
            blocks = whole_blocks(layers, 0)
            if blocks and (last := blocks[-1]).end == len(layers) and not last.relu:
                blocks[-1] = Block(last.conv, last.norm, True, last.end)
                return run_blocks(blocks, x, shortcut)
        out = body(x) + shortcut
        return out.replace_feats(relu(out.feats)) if _takes_plain_tensors(relu) else relu(out)
