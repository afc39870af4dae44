"""Point Transformer V3 (Wu et al., 2024): a U-Net of attention within patches along curves."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from .. import nn as spnn
from .._checks import ORDERS, as_int, as_real, check_choice
from ..nn import functional as F
from ..tensor import SparseTensor, cat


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
        block = functools.partial(
            spnn.PointTransformerBlock,
            mlp_ratio=mlp_ratio,
            qkv_bias=qkv_bias,
            qk_scale=qk_scale,
            attn_drop=attn_drop,
            proj_drop=proj_drop,
            pre_norm=pre_norm,
        )
        drop_path = as_real("drop_path", drop_path, 0, 1)

        self.stem = _activated(spnn.Conv3d(in_channels, enc_channels[0], 5), enc_channels[0])
        self.enc = nn.ModuleList()
        for level, drops in enumerate(_rising(drop_path, enc_depths)):
            sizes = (enc_channels[level], enc_num_head[level], enc_patch_size[level])
            stage = nn.ModuleDict()
            if level:
                stage["down"] = _pooling(enc_channels[level - 1], sizes[0], stride[level - 1])
            stage["blocks"] = nn.ModuleList(block(*sizes, drop_path=drop) for drop in drops)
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
                stage["blocks"] = nn.ModuleList(block(*sizes, drop_path=d) for d in reversed(drops))
                self.dec.append(stage)
        has_head = as_int("num_classes", num_classes, 0) > 0
        self.head = spnn.Linear(width, num_classes) if has_head else nn.Identity()

    def forward(self, x: SparseTensor) -> Tensor:
        if not isinstance(x, SparseTensor):
            raise TypeError(f"x must be a SparseTensor, got {type(x).__name__}")
        x = x.unbounded()  # or pooling would drop the voxels at an odd border
        coarsest = _coarsest_level(x, self.stride)
        # Layers with weights read `narrow`, which a fused block has already cast for them.
        x = narrow = self.stem(x)
        skips: list[tuple[SparseTensor, Any]] = []
        orders: Any = self.order
        parts: Any
        for parts in self.enc:
            if "down" in parts:
                x = narrow = parts["down"](narrow)
            orders = F.curve_orders(x, orders, shuffle=self.shuffle_orders)
            for block, order in zip(parts["blocks"], itertools.cycle(orders)):
                x, narrow = block(x, order, narrow, with_cast=True)
            skips.append((narrow if self.dec else x, orders))
        del coarsest

        for level in reversed(range(len(self.stride))):
            skip, orders = skips[level]
            if not self.dec:
                x = cat([skip, F.upsample(x, self.stride[level], target=skip)])
                continue
            parts = self.dec[level]
            unpooled = F.upsample(parts["up"](narrow), self.stride[level], target=skip)
            context = parts["skip"](skip)
            x = narrow = context + unpooled
            for block, order in zip(parts["blocks"], itertools.cycle(orders)):
                # As in Pointcept, the first convolution reads the skip alone.
                x, narrow = block(x, order, context, with_cast=True)
                context = narrow
        return self.head(x).feats


def _coarsest_level(x: SparseTensor, strides: Sequence[int]) -> SparseTensor:
    """While it lives, all the levels stay cached for the poolings.

    The host waits for the size of each. Later, it would wait for all the layers before it too.
    """
    x = x.replace_feats(x.feats.new_empty(len(x.feats), 0))
    for stride in strides:
        x = F.max_pool3d(x, stride, padding=0)
    return x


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
