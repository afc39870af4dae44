"""Layers that treat each voxel alone. They take the arguments of their torch namesakes."""

import math
from collections.abc import Callable

from torch import Tensor, nn

from ..._torch import is_nvidia
from ...geometry import POINTWISE
from ...tensor import SparseTensor, on_voxels, voxels_of
from ..functional._amp import autocast_dtype
from ..functional.conv import ConvSettings, apply_conv

_POINTWISE = ConvSettings.checked(POINTWISE, 1, False, False, 0)


def on_rows(layer: Callable[[Tensor], Tensor], x: SparseTensor) -> SparseTensor:
    """Applies a row-wise layer, keeping a captured graph's padding from its parameter gradients."""
    used = voxels_of(x).used_rows()
    if used is None:
        return x.replace_feats(layer(x.feats))
    # NaN, so that the check at capture still sees a later op that reads the padding.
    return x.replace_feats(layer(x.feats.where(used[:, None], 0)).where(used[:, None], math.nan))


class Linear(nn.Linear):
    def forward(self, x: SparseTensor) -> SparseTensor:  # type: ignore[override]
        voxels_of(x)
        feats = x.feats
        if feats.shape[1] != self.in_features:
            raise ValueError(
                f"x has {feats.shape[1]} channels, but the layer takes {self.in_features}"
            )
        # Our kernel is faster on tall, narrow matrices. float32 keeps to torch's matmul precision.
        if is_nvidia(feats) and (autocast_dtype(feats) or feats.dtype).itemsize == 2:
            return apply_conv(x, self.weight[:, :, None, None, None], self.bias, _POINTWISE)
        return on_rows(super().forward, x)


class _OnFeatures(nn.Module):
    def forward(self, x: SparseTensor) -> SparseTensor:
        voxels = voxels_of(x)
        return on_voxels(super().forward(x.feats), voxels)


class Dropout(_OnFeatures, nn.Dropout):  # type: ignore[misc]
    pass


class ReLU(_OnFeatures, nn.ReLU):  # type: ignore[misc]
    pass


class LeakyReLU(_OnFeatures, nn.LeakyReLU):  # type: ignore[misc]
    pass


class SiLU(_OnFeatures, nn.SiLU):  # type: ignore[misc]
    pass


class GELU(_OnFeatures, nn.GELU):  # type: ignore[misc]
    pass


class ELU(_OnFeatures, nn.ELU):  # type: ignore[misc]
    pass
