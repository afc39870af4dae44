"""Layers made of layers."""

from typing import Any

from torch import nn

from ..._checks import Size3, as_triple
from ..._eager import whole_or_eager
from ...engine import second_order
from ...engine.recorder import CONV3D, NORM, NORM_HOLDER, RELU, Recorder, record_container
from ...tensor import SparseTensor, on_rows, on_voxels, voxels_of
from ..functional.conv import apply_conv
from .conv import Conv3d
from .norm import BatchNorm, apply_norm
from .rowwise import GELU, Linear, ReLU

_KINDS = {Conv3d: CONV3D, BatchNorm: NORM_HOLDER, nn.BatchNorm1d: NORM, ReLU: RELU, nn.ReLU: RELU}
_ROWWISE_WITH_PARAMETERS = (nn.Linear, nn.LayerNorm, nn.RMSNorm, nn.PReLU)


class Sequential(nn.Sequential):
    """Applies layers in turn. Plain `torch.nn` layers are applied to the features.

    Runs of `Conv3d` or our `Linear`, batch norm (ours or `BatchNorm1d`) and ReLU are fused.
    Results, running statistics and state-dict keys are those of the separate layers, and a layer
    that has a hook is called on its own.
    """

    def forward(self, x: Any) -> Any:
        return _run(self, x)


@whole_or_eager
def _run(sequence: nn.Module, x: Any) -> Any:
    return record_container(_in_turn, sequence, x)


def _in_turn(sequence: nn.Module, x: Any, recorder: Recorder | None) -> Any:
    layers = tuple(sequence._modules.values())
    position, is_spare = 0, False  # whether nothing else refers to x
    while position < len(layers):
        if recorder and type(x) is SparseTensor and type(layers[position]) in _KINDS:
            voxels = x._voxels if is_spare else voxels_of(x)
            run = (layers, position, _KINDS, is_spare)
            feats, position = recorder.add_layers(x._feats, voxels.sites, *run)
            if feats is not x._feats:
                x, is_spare = on_voxels(feats, voxels), True
            if position == len(layers):
                break
        x, is_spare = _apply(layers[position], x, recorder)
        position += 1
    return x


def _apply(layer: Any, x: Any, recorder: Recorder | None) -> tuple[Any, bool]:
    """A layer's result, and whether nothing else refers to it."""
    if recorder is None:
        return _call(layer, x), False
    kind = type(layer)
    if type(x) is SparseTensor and recorder.may_skip(layer):
        if kind is Sequential:
            return _in_turn(layer, x, recorder), False
        if kind is ResidualBlock:
            return _add_branches(layer, x, recorder), False
        if kind is Conv3d:
            return apply_conv(x, *layer._operands()), True
        if kind is Linear:
            return layer.forward(x), True
        if kind is GELU and layer.approximate == "none":
            feats = recorder.activate(x._feats, second_order.GELU, 1, False)
            if feats is not None:
                return on_voxels(feats, x._voxels), True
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
    layers = block._modules
    # The shortcut comes first, so that the sum joins the body's last kernel.
    shortcut, _ = _apply(layers["shortcut"], x, recorder)
    x, _ = _apply(layers["body"], x, recorder)
    is_aligned = type(x) is type(shortcut) is SparseTensor and x._voxels is shortcut._voxels
    feats = recorder.add(x._feats, shortcut._feats, False) if recorder and is_aligned else None
    if recorder is None or feats is None:
        return _apply(layers["relu"], x + shortcut, recorder)[0]
    feats, is_done = recorder.add_layers(feats, x._voxels.sites, (layers["relu"],), 0, _KINDS, True)
    x = on_voxels(feats, x._voxels)
    return x if is_done else _apply(layers["relu"], x, recorder)[0]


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
