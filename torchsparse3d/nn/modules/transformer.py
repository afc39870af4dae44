"""Point Transformer V3's block, which runs as one autograd node where it has kernels."""

from typing import Any

from torch import Tensor, nn

from ..._checks import as_int, as_real
from ...backend import accumulator_dtype, layer_norm
from ...backend.attention import HEAD_WIDTHS
from ...geometry import CoordinateSet, KernelMap, Window
from ...tensor import SparseTensor, on_voxels, voxels_of
from ..functional import gelu
from ..functional._amp import autocast_dtype
from ..functional._transformer_block import LINEARS, NORMS, Settings, transformer_block
from ..functional.attention import CurveOrder, Scope, attention, has_kernel
from ..functional.conv import ConvSettings
from ._hooks import has_global_hooks, is_watched
from .conv import Conv3d
from .norm import LayerNorm
from .rowwise import Dropout, Linear

_KINDS: dict[str, Any] = {
    **dict.fromkeys(LINEARS, Linear),
    **dict.fromkeys(NORMS, LayerNorm),
    "conv": Conv3d,
}
_CONV = ConvSettings.checked(Window.checked(3, 1, None, 1), 1, False, False, 0, True)


class PointTransformerBlock(nn.Module):
    """A convolution that encodes positions, attention in patches and an MLP, each added to x.

    Args:
        channels: of the input and the result.
        heads, patch, qk_scale: the `heads`, `patch` and `scale` of `functional.attention`.
        mlp_ratio: the MLP's hidden channels, over `channels`.
        attn_drop, proj_drop: dropout of the attention weights, and after the linear layers.
        drop_path: how often a branch is dropped, voxel by voxel, in training.
        pre_norm: normalises before each branch, and not after its sum.
    """

    def __init__(
        self,
        channels: int,
        heads: int,
        patch: int,
        *,
        mlp_ratio: float = 4,
        qkv_bias: bool = True,
        qk_scale: float | None = None,
        attn_drop: float = 0.0,
        proj_drop: float = 0.0,
        drop_path: float = 0.0,
        pre_norm: bool = True,
    ) -> None:
        super().__init__()
        self.channels, self.heads = as_int("channels", channels), as_int("heads", heads)
        if channels % heads:
            raise ValueError(f"the {heads} heads must divide the {channels} channels")
        self.patch, self.pre_norm = as_int("patch", patch), pre_norm
        self.scale = as_real("qk_scale", qk_scale) if qk_scale else None
        self.attn_drop = as_real("attn_drop", attn_drop, 0, 1)
        self.drop_path = as_real("drop_path", drop_path, 0, 1)
        hidden = int(channels * as_real("mlp_ratio", mlp_ratio, 0))
        self.conv = Conv3d(channels, channels, bias=True)
        self.conv_proj = Linear(channels, channels)
        self.conv_norm = LayerNorm(channels)
        self.norm1 = LayerNorm(channels)
        self.qkv = Linear(channels, 3 * channels, qkv_bias)
        self.proj = Linear(channels, channels)
        self.norm2 = LayerNorm(channels)
        self.fc1 = Linear(channels, hidden)
        self.fc2 = Linear(hidden, channels)
        self.dropout = Dropout(proj_drop) if as_real("proj_drop", proj_drop, 0, 1) else None

    def forward(
        self,
        x: SparseTensor,
        order: str | CurveOrder = "z",
        context: SparseTensor | None = None,
        *,
        with_cast: bool = False,
    ) -> Any:
        """The convolution reads `context`, on x's voxels, or else x.

        Under autocast the sums stay wide. `with_cast` gives a pair, whose second is the result in
        the dtype of the products where that comes for free: the next block's `context`.
        """
        voxels = voxels_of(x)
        if context is None:
            context = x
        elif voxels_of(context, "context").sites is not voxels.sites:
            raise ValueError("context must be on x's voxels: make it with x.replace_feats")
        feats = x.feats
        if feats.shape[1] != self.channels:
            raise ValueError(f"x has {feats.shape[1]} channels, but the block {self.channels}")
        gates = self._draw_gates(feats) if self.training and self.drop_path else None
        fused = self._fused(feats, context.feats, voxels, order, gates)
        if fused is None:
            out = self._in_turn(x, context, order, gates)
            return (out, out) if with_cast else out
        out = on_voxels(fused[0], voxels)
        return (out, on_voxels(fused[1], voxels)) if with_cast else out

    def _draw_gates(self, feats: Tensor) -> Tensor:
        """`[2, N]`: 0 where a branch is dropped, and elsewhere what makes up for that."""
        kept = 1 - self.drop_path
        gates = feats.new_empty(2, len(feats), dtype=accumulator_dtype(feats.dtype))
        return gates.bernoulli_(kept).div_(kept or 1)

    def _fused(
        self,
        feats: Tensor,
        context: Tensor,
        voxels: CoordinateSet,
        order: str | CurveOrder,
        gates: Tensor | None,
    ) -> tuple[Tensor, Tensor] | None:
        """None if the layers must run in turn, which is also where wrong input is reported."""
        width, cast = self.channels // self.heads, autocast_dtype(context)
        scale, dtype = self.scale or width**-0.5, cast or context.dtype
        dropout = self.dropout
        drops = dropout is not None and (dropout.training or is_watched(dropout))
        drops = drops or bool(self.training and self.attn_drop)
        if drops or not (self.pre_norm and scale > 0 and width in HEAD_WIDTHS and voxels.rows):
            return None
        if not (has_kernel(context, dtype) and layer_norm.takes(feats)):
            return None
        parameters, epsilons = _operands(self._modules)
        if not parameters or context.shape != feats.shape or not context.is_floating_point():
            return None
        weight = parameters[-2]
        if weight.device != context.device or not (cast or weight.dtype is dtype):
            return None
        groups = Scope.of_patches(self.patch, order).groups(voxels)
        kernel_map = KernelMap(voxels.sites, voxels.sites, _CONV.window, False)
        settings = Settings(kernel_map, groups, self.heads, scale, epsilons)
        context = context if context.dtype is dtype else context.to(dtype)
        return transformer_block(feats, context, gates, settings, parameters)

    def _in_turn(
        self,
        x: SparseTensor,
        context: SparseTensor,
        order: str | CurveOrder,
        gates: Tensor | None,
    ) -> SparseTensor:
        gate1, gate2 = (None, None) if gates is None else gates
        positions = self.conv_proj(self.conv(context))
        narrow = positions.dtype  # what autocast would cast each norm's result to
        x = self.conv_norm(positions, residual=x)
        qkv = self.qkv(self.norm1(x, dtype=narrow) if self.pre_norm else x)
        dropout = self.attn_drop if self.training else 0.0
        attended = attention(
            qkv, self.heads, patch=self.patch, order=order, scale=self.scale, dropout=dropout
        )
        x = self._plus(x, self.proj(attended), gate1)
        x = x if self.pre_norm else self.norm1(x)
        hidden = gelu(self.fc1(self.norm2(x, dtype=narrow) if self.pre_norm else x))
        x = self._plus(x, self.fc2(self.dropout(hidden) if self.dropout else hidden), gate2)
        return x if self.pre_norm else self.norm2(x)

    def _plus(self, x: SparseTensor, branch: SparseTensor, gate: Tensor | None) -> SparseTensor:
        branch = self.dropout(branch) if self.dropout else branch
        if gate is None:
            return x + branch
        return x.replace_feats(x.feats.addcmul(branch.feats, gate[:, None].to(x.dtype)))


def _operands(layers: dict[str, Any]) -> tuple[list[Any], list[float]]:
    """The parameters and the norms' epsilons, or nothing if a layer is watched or was replaced."""
    parameters: list[Any] = []
    for name, kind in _KINDS.items():
        layer = layers[name]
        if type(layer) is not kind or is_watched(layer):
            return [], []
        own = layer._parameters  # a tenth of the time of Module.__getattr__
        parameters += (
            own.values() if tuple(own) == ("weight", "bias") else (layer.weight, layer.bias)
        )
        if kind is LayerNorm and parameters[-1] is None:
            return [], []
    conv = layers["conv"]
    if conv._settings != _CONV or conv.out_channels != conv.in_channels:
        return [], []
    if has_global_hooks() or layers["fc1"].out_features % 8:
        return [], []
    return parameters, [layers[name].eps for name in NORMS]
