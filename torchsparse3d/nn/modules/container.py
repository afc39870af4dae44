"""Layers made of layers."""

from typing import Any

import torch
from torch import Tensor, nn

from ..._checks import Size3, as_triple
from ..._eager import whole_or_eager
from ...engine import recorder as kinds
from ...engine.recorder import Interface, Recorder, record_container
from ...geometry import CoordinateSet, Sites
from ...tensor import SparseTensor, on_rows, on_voxels, voxels_of
from ..functional.conv import apply_conv
from .conv import Conv3d
from .norm import BatchNorm, apply_norm
from .pool import MaxPool3d
from .rowwise import GELU, Linear, ReLU

_ROWWISE_WITH_PARAMETERS = (nn.Linear, nn.LayerNorm, nn.RMSNorm, nn.PReLU)


class Sequential(nn.Sequential):
    """Applies layers in turn. Plain `torch.nn` layers are applied to the features.

    Runs of `Conv3d` or our `Linear`, batch norm (ours or `BatchNorm1d`) and ReLU are fused.
    Results, running statistics and state-dict keys are those of the separate layers, and a layer
    that has a hook is called on its own.

    Args:
        args: the layers in order, or one `OrderedDict` of them by name.
    """

    def forward(self, x: Any) -> Any:
        """The last layer's result."""
        return _run(self, x)


@whole_or_eager
def _run(sequence: nn.Module, x: Any) -> Any:
    return record_container(_in_turn, sequence, x)


def _in_turn(sequence: nn.Module, x: Any, recorder: Recorder | None) -> Any:
    if recorder:
        return recorder.add_container(sequence, kinds.SEQUENCE, x, _INTERFACE)
    for layer in tuple(sequence._modules.values()):
        x = _call(layer, x)
    return x


def _split(x: Any) -> tuple[Tensor, CoordinateSet, Sites] | None:
    if type(x) is not SparseTensor:
        return None
    voxels = voxels_of(x)
    return x._feats, voxels, voxels.sites


def _apply(layer: Any, x: Any, recorder: Recorder) -> tuple[Any, bool]:
    kind = type(layer)
    if type(x) is SparseTensor and recorder.may_skip(layer):
        if kind is Conv3d:
            return apply_conv(x, *layer._operands()), True
        if kind is MaxPool3d and not torch.is_grad_enabled():
            return layer.forward(x), True
    return recorder.call_other(_call, layer, x), False


def _call(layer: Any, x: Any) -> Any:
    if not isinstance(x, SparseTensor):
        return layer(x)
    if type(layer) in _ROWWISE_WITH_PARAMETERS:
        return on_rows(layer, x)
    if type(layer) in (nn.BatchNorm1d, nn.SyncBatchNorm):
        return x.replace_feats(apply_norm(layer, x.feats, voxels_of(x).sites.count))
    return x.replace_feats(layer(x.feats)) if _takes_plain_tensors(layer) else layer(x)


def _add_branches(block: nn.Module, x: SparseTensor, recorder: Recorder | None) -> SparseTensor:
    if recorder:
        return recorder.add_container(block, kinds.RESIDUAL, x, _INTERFACE)
    layers = block._modules
    shortcut = _call(layers["shortcut"], x)
    return _call(layers["relu"], _call(layers["body"], x) + shortcut)


def _takes_plain_tensors(layer: nn.Module) -> bool:
    """Whether its `forward` is one of torch's own. Any other layer gets the SparseTensor."""
    if isinstance(layer, nn.Sequential) and type(layer).forward is nn.Sequential.forward:
        return all(map(_takes_plain_tensors, layer))
    return type(layer).forward.__module__.startswith("torch.nn.")


class ResidualBlock(nn.Module):
    """`relu(body(x) + shortcut(x))`, fused into the body's last layer.

    The body is convolution, batch norm, ReLU, convolution, batch norm. The shortcut is x itself,
    or a convolution and a batch norm if the channel count or the stride changes.

    Args:
        kernel_size, stride, dilation: as for `Conv3d`.
        eps, momentum: as for `BatchNorm`.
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
        return record_container(_add_branches, self, x)


_KINDS = {
    Conv3d: kinds.CONV3D,
    Linear: kinds.LINEAR,
    GELU: kinds.GELU,
    BatchNorm: kinds.HOLDER,
    nn.BatchNorm1d: kinds.NORM,
    ReLU: kinds.RELU,
    nn.ReLU: kinds.RELU,
    Sequential: kinds.SEQUENCE,
    ResidualBlock: kinds.RESIDUAL,
}
_INTERFACE = Interface(_KINDS, _split, on_voxels, _apply)
