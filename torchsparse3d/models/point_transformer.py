"""Point Transformer V3 (Wu et al., 2024): a U-Net of attention within patches along curves."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from .. import nn as spnn
from .._checks import as_int, as_real, check_choice
from .._eager import never_compiled
from ..backend import accumulator_dtype, layer_norm
from ..backend.attention import HEAD_WIDTHS
from ..geometry import CoordinateSet, Window
from ..geometry.groups import ORDERS
from ..nn import functional as F
from ..nn.functional._transformer_block import LINEARS, NORMS, Settings, transformer_block
from ..nn.functional.attention import CurveOrder, Scope, has_kernel
from ..nn.modules._hooks import is_plain
from ..tensor import SparseTensor, cat, on_voxels, voxels_of

_Pair = tuple[SparseTensor, SparseTensor]


class PointTransformerV3(nn.Module):
    """Point Transformer V3: a SparseTensor to class scores `[N, num_classes]`, in its row order.

    The options are those of Pointcept's `PT-v3m1`, whose checkpoints load through
    `compat.convert_state_dict`. Those that start with `enc_` have an entry for each level, finest
    first; `stride` and those that start with `dec_` have one fewer.

    Args:
        num_classes: with 0, the result is the last features.
        order: the curves that a level's blocks take in turn; see `functional.serialize`.
        stride: each pooling's, a power of two.
        dec_patch_size: as in Pointcept, a decoder level reuses the encoder's patches, so this
            counts only where the encoder has no block.
        drop_path: the most that a block's branch is dropped, voxel by voxel, in training.
        shuffle_orders: draws a new sequence of the curves at each level, in evaluation too.
        enc_mode: leaves out the decoder. The last features are then those of all levels.
    """

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        *,
        order: str | Sequence[str] = ("z", "z-trans"),
        stride: Sequence[int] = (2, 2, 2, 2),
        enc_depths: Sequence[int] = (2, 2, 2, 6, 2),
        enc_channels: Sequence[int] = (32, 64, 128, 256, 512),
        enc_num_head: Sequence[int] = (2, 4, 8, 16, 32),
        enc_patch_size: Sequence[int] = (48, 48, 48, 48, 48),
        dec_depths: Sequence[int] = (2, 2, 2, 2),
        dec_channels: Sequence[int] = (64, 64, 128, 256),
        dec_num_head: Sequence[int] = (4, 4, 8, 16),
        dec_patch_size: Sequence[int] = (48, 48, 48, 48),
        mlp_ratio: float = 4,
        qkv_bias: bool = True,
        qk_scale: float | None = None,
        attn_drop: float = 0.0,
        proj_drop: float = 0.0,
        drop_path: float = 0.3,
        pre_norm: bool = True,
        shuffle_orders: bool = True,
        enc_mode: bool = False,
    ) -> None:
        super().__init__()
        self.order = (order,) if isinstance(order, str) else tuple(order)
        for name in self.order or ("",):
            check_choice("order", name, ORDERS)
        self.shuffle_orders = shuffle_orders
        levels = max(len(enc_depths), 1)
        _check_counts(levels, 0, enc_depths=enc_depths)
        _check_counts(levels, 1, enc_channels=enc_channels, enc_num_head=enc_num_head)
        _check_counts(levels, 1, enc_patch_size=enc_patch_size)
        _check_counts(levels - 1, 1, stride=stride)
        if any(step & (step - 1) for step in stride):
            raise ValueError(f"stride must hold powers of two, got {tuple(stride)}")
        self.stride = tuple(map(int, stride))
        style = _Style(
            as_real("mlp_ratio", mlp_ratio, 0),
            qkv_bias,
            as_real("qk_scale", qk_scale) if qk_scale else None,
            as_real("attn_drop", attn_drop, 0, 1),
            as_real("proj_drop", proj_drop, 0, 1),
            pre_norm,
        )
        drop_path = as_real("drop_path", drop_path, 0, 1)

        self.stem = _activated(spnn.Conv3d(in_channels, enc_channels[0], 5), enc_channels[0])
        self.enc = nn.ModuleList()
        for level, drops in enumerate(_rising(drop_path, enc_depths)):
            sizes = (enc_channels[level], enc_num_head[level], enc_patch_size[level])
            stage = nn.ModuleDict()
            if level:
                stage["down"] = _pooling(enc_channels[level - 1], sizes[0], stride[level - 1])
            stage["blocks"] = nn.ModuleList(_Block(*sizes, drop, style) for drop in drops)
            self.enc.append(stage)

        self.dec = nn.ModuleList()
        width = sum(enc_channels)
        if not enc_mode:
            _check_counts(levels - 1, 0, dec_depths=dec_depths)
            _check_counts(levels - 1, 1, dec_channels=dec_channels, dec_num_head=dec_num_head)
            _check_counts(levels - 1, 1, dec_patch_size=dec_patch_size)
            widths = (*dec_channels, enc_channels[-1])
            width = widths[0]
            for level, drops in enumerate(_rising(drop_path, dec_depths)):
                patch = (enc_patch_size if enc_depths[level] else dec_patch_size)[level]
                sizes = (widths[level], dec_num_head[level], patch)
                stage = nn.ModuleDict()
                for name, inputs in (("up", widths[level + 1]), ("skip", enc_channels[level])):
                    stage[name] = _activated(spnn.Linear(inputs, sizes[0]), sizes[0])
                stage["blocks"] = nn.ModuleList(_Block(*sizes, d, style) for d in reversed(drops))
                self.dec.append(stage)
        has_head = as_int("num_classes", num_classes, 0) > 0
        self.head = spnn.Linear(width, num_classes) if has_head else nn.Identity()

    def forward(self, x: SparseTensor) -> Tensor:
        voxels_of(x)
        x = x.unbounded()  # or pooling would drop the voxels at an odd border
        coarsest = _derive_levels(x._voxels, self.stride)
        # Layers with weights read `narrow`, which a fused block has already cast for them.
        x = narrow = self.stem(x)
        skips: list[tuple[SparseTensor, Any]] = []
        orders: Any = self.order
        for stage in self.enc.children():
            parts = dict(stage.named_children())
            if "down" in parts:
                x = narrow = parts["down"](narrow)
            orders = F.curve_orders(x, orders, shuffle=self.shuffle_orders)
            for block, order in zip(parts["blocks"].children(), itertools.cycle(orders)):
                x, narrow = block(x, narrow, order)
            skips.append((narrow if self.dec else x, orders))
        del coarsest

        for level in reversed(range(len(self.stride))):
            skip, orders = skips[level]
            if not self.dec:
                x = cat([skip, F.upsample(x, self.stride[level], target=skip)])
                continue
            parts = dict(self.dec[level].named_children())
            unpooled = F.upsample(parts["up"](narrow), self.stride[level], target=skip)
            context = parts["skip"](skip)
            x = narrow = context + unpooled
            for block, order in zip(parts["blocks"].children(), itertools.cycle(orders)):
                # As in Pointcept, the first convolution reads the skip alone.
                x, narrow = block(x, context, order)
                context = narrow
        return self.head(x).feats


@never_compiled
def _derive_levels(voxels: CoordinateSet, strides: Sequence[int]) -> CoordinateSet:
    """The coarsest level, which keeps the others cached for the poolings.

    The host waits for the size of each. Later, it would wait for all the layers before it too.
    """
    for stride in strides if voxels.sites.budget is None else ():
        window = Window.checked(stride, stride, 0, 1)
        voxels, _ = voxels.through(window, False, False, (0, 0, 0), None)
    return voxels


class _Style(NamedTuple):
    mlp_ratio: float
    qkv_bias: bool
    qk_scale: float | None
    attn_drop: float
    proj_drop: float
    pre_norm: bool


class _Block(nn.Module):
    """A convolution that encodes positions, attention and an MLP, each added to the features."""

    def __init__(self, channels: int, heads: int, patch: int, drop: float, style: _Style) -> None:
        super().__init__()
        if channels % heads:
            raise ValueError(f"a level's {heads} heads must divide its {channels} channels")
        self.heads, self.patch, self.drop_path = heads, patch, drop
        self.scale, self.attn_drop, self.pre_norm = style.qk_scale, style.attn_drop, style.pre_norm
        hidden = int(channels * style.mlp_ratio)
        self.conv = spnn.Conv3d(channels, channels, bias=True)
        self.conv_proj = spnn.Linear(channels, channels)
        self.conv_norm = spnn.LayerNorm(channels)
        self.norm1 = spnn.LayerNorm(channels)
        self.qkv = spnn.Linear(channels, 3 * channels, style.qkv_bias)
        self.proj = spnn.Linear(channels, channels)
        self.norm2 = spnn.LayerNorm(channels)
        self.fc1 = spnn.Linear(channels, hidden)
        self.fc2 = spnn.Linear(hidden, channels)
        self.dropout = spnn.Dropout(style.proj_drop) if style.proj_drop else None

    def forward(self, x: SparseTensor, context: SparseTensor, order: CurveOrder) -> _Pair:
        """The result, and the same in the dtype of the products if that comes for free."""
        convolved = self.conv(context)
        gates = self._draw_gates(x.feats) if self.training and self.drop_path else None
        if self._has_kernels(convolved.feats):
            layers: list[Any] = [self._modules[name] for name in (*LINEARS, *NORMS)]
            if _may_fuse(layers):
                return self._fused(x, convolved.feats, order, gates, layers)
        x = self._in_turn(x, convolved, order, gates)
        return x, x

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
        order: CurveOrder,
        gates: Tensor | None,
        layers: list[Any],
    ) -> _Pair:
        voxels = voxels_of(x)
        groups = Scope(None, (0, 0, 0), self.patch, order).groups(voxels)
        scale = self.scale or (convolved.shape[1] // self.heads) ** -0.5
        epsilons = [float(norm.eps) for norm in layers[len(LINEARS) :]]
        settings = Settings(voxels.sites, groups, self.heads, scale, epsilons)
        parameters = [tensor for layer in layers for tensor in (layer.weight, layer.bias)]
        out, narrow = transformer_block(x.feats, convolved, gates, settings, *parameters)
        return on_voxels(out, voxels), on_voxels(narrow, voxels)

    def _in_turn(
        self, x: SparseTensor, convolved: SparseTensor, order: CurveOrder, gates: Tensor | None
    ) -> SparseTensor:
        gate1, gate2 = (None, None) if gates is None else gates
        positions = self.conv_proj(convolved)
        narrow = positions.dtype  # what autocast would cast each norm's result to
        x = self.conv_norm(positions, residual=x)
        qkv = self.qkv(self.norm1(x, dtype=narrow) if self.pre_norm else x)
        dropout = self.attn_drop if self.training else 0.0
        attended = F.attention(
            qkv, self.heads, patch=self.patch, order=order, scale=self.scale, dropout=dropout
        )
        x = self._plus(x, self.proj(attended), gate1)
        x = x if self.pre_norm else self.norm1(x)
        hidden = F.gelu(self.fc1(self.norm2(x, dtype=narrow) if self.pre_norm else x))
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
    return all(
        is_plain(each, spnn.Linear) and each.out_features % 8 == 0 for each in linears
    ) and all(is_plain(each, spnn.LayerNorm) and each.bias is not None for each in norms)


def _pooling(in_channels: int, channels: int, stride: int) -> spnn.Sequential:
    pool = spnn.MaxPool3d(stride, padding=0)
    return spnn.Sequential(spnn.Linear(in_channels, channels), *_activated(pool, channels))


def _activated(layer: nn.Module, channels: int) -> spnn.Sequential:
    return spnn.Sequential(layer, spnn.BatchNorm(channels, eps=1e-3, momentum=0.01), spnn.GELU())


def _rising(most: float, depths: Sequence[int]) -> list[list[float]]:
    """From 0 to `most` over all the blocks, level by level."""
    rates = (most * block / max(sum(depths) - 1, 1) for block in itertools.count())
    return [list(itertools.islice(rates, depth)) for depth in depths]


def _check_counts(count: int, lowest: int, **options: Sequence[int]) -> None:
    for name, values in options.items():
        if not isinstance(values, Sequence) or len(values) != count:
            raise ValueError(f"{name} must have {count} entries to suit enc_depths, got {values}")
        for value in values:
            as_int(name, value, lowest)
