"""Point Transformer V3's block, which runs as one autograd node where it has kernels."""

from typing import Any

from torch import Tensor, nn

from ..._checks import as_int, as_real
from ...backend import accumulator_dtype, layer_norm
from ...backend.attention import HEAD_WIDTHS
from ...tensor import SparseTensor, on_voxels, voxels_of
from ..functional import gelu
from ..functional._transformer_block import LINEARS, NORMS, Settings, transformer_block
from ..functional.attention import CurveOrder, Scope, attention, has_kernel
from ._hooks import is_plain
from .conv import Conv3d
from .norm import LayerNorm
from .rowwise import Dropout, Linear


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
        sites = voxels_of(x).sites
        if context is not None and voxels_of(context, "context").sites is not sites:
            raise ValueError("context must be on x's voxels: make it with x.replace_feats")
        if x.feats.shape[1] != self.channels:
            raise ValueError(f"x has {x.feats.shape[1]} channels, but the block {self.channels}")
        convolved = self.conv(x if context is None else context)
        gates = self._draw_gates(x.feats) if self.training and self.drop_path else None
        layers: list[Any] = [self._modules[name] for name in (*LINEARS, *NORMS)]
        if self._has_kernels(convolved.feats) and _may_fuse(layers):
            out, cast = self._fused(x, convolved.feats, order, gates, layers)
        else:
            out = cast = self._in_turn(x, convolved, order, gates)
        return (out, cast) if with_cast else out

    def _draw_gates(self, feats: Tensor) -> Tensor:
        """`[2, N]`: 0 where a branch is dropped, and elsewhere what makes up for that."""
        kept = 1 - self.drop_path
        gates = feats.new_empty(2, len(feats), dtype=accumulator_dtype(feats.dtype))
        return gates.bernoulli_(kept).div_(kept or 1)

    def _has_kernels(self, convolved: Tensor) -> bool:
        width = convolved.shape[1] // self.heads
        if not (has_kernel(convolved, width) and width in HEAD_WIDTHS and len(convolved)):
            return False
        drops = (self.dropout is not None and self.dropout.training) or (
            self.training and self.attn_drop
        )
        return self.pre_norm and not drops and (self.scale or 1) > 0 and layer_norm.takes(convolved)

    def _fused(
        self,
        x: SparseTensor,
        convolved: Tensor,
        order: str | CurveOrder,
        gates: Tensor | None,
        layers: list[Any],
    ) -> tuple[SparseTensor, SparseTensor]:
        voxels = voxels_of(x)
        groups = Scope.checked(None, 0, self.patch, order, None).groups(voxels)
        scale = self.scale or (convolved.shape[1] // self.heads) ** -0.5
        epsilons = [float(norm.eps) for norm in layers[len(LINEARS) :]]
        settings = Settings(voxels.sites, groups, self.heads, scale, epsilons)
        parameters = [tensor for layer in layers for tensor in (layer.weight, layer.bias)]
        out, narrow = transformer_block(x.feats, convolved, gates, settings, *parameters)
        return on_voxels(out, voxels), on_voxels(narrow, voxels)

    def _in_turn(
        self,
        x: SparseTensor,
        convolved: SparseTensor,
        order: str | CurveOrder,
        gates: Tensor | None,
    ) -> SparseTensor:
        gate1, gate2 = (None, None) if gates is None else gates
        positions = self.conv_proj(convolved)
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


def _may_fuse(layers: list[Any]) -> bool:
    """Not if a hook watches one of a block's layers, or the user has put another in its place."""
    linears, norms = layers[: len(LINEARS)], layers[len(LINEARS) :]
    return all(is_plain(each, Linear) and each.out_features % 8 == 0 for each in linears) and all(
        is_plain(each, LayerNorm) and each.bias is not None for each in norms
    )
