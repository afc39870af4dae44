"""Layers that treat each voxel alone. They take the arguments of their torch namesakes."""

from torch import nn

from ..._pending import channels_of, current_recorder
from ..._torch import is_nvidia
from ...geometry import POINTWISE
from ...tensor import SparseTensor, on_rows, on_voxels, voxels_of
from ..functional._amp import autocast_dtype
from ..functional.conv import CHANNELS_LAST, ConvSettings, apply_conv
from ..functional.rowwise import log_softmax, softmax

_POINTWISE = ConvSettings.checked(POINTWISE, 1, False, False, 0)


class Rowwise(nn.Module):
    """Applies any torch module to the features. It must keep their rows.

    Args:
        module: gets the features `[N, C]`, and any further arguments of a call.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        if not isinstance(module, nn.Module):
            raise TypeError(f"module must be a torch.nn.Module, got {type(module).__name__}")
        self.module = module

    def forward(self, x: SparseTensor, *args: object, **kwargs: object) -> SparseTensor:
        return on_rows(lambda feats: self.module(feats, *args, **kwargs), x)


class Linear(nn.Linear):
    """torch's `Linear` of each voxel's features.

    Args:
        in_features, out_features: the channels of the input and of the result.
        bias: learns one for each channel of the result.
    """

    def forward(self, x: SparseTensor) -> SparseTensor:  # type: ignore[override]
        """`[N, out_features]` features on x's voxels."""
        voxels, feats = voxels_of(x), x.feats
        if channels_of(feats) != self.in_features:
            raise ValueError(
                f"x has {feats.shape[1]} channels, but the layer takes {self.in_features}"
            )
        if recorder := current_recorder():
            out = recorder.multiply(feats, self.weight, self.bias, voxels.sites, CHANNELS_LAST)
            if out is not None:
                return on_voxels(out, voxels)
        # Our kernel is faster on tall, narrow matrices. float32 keeps to torch's matmul precision.
        if is_nvidia(feats) and (autocast_dtype(feats) or feats.dtype).itemsize == 2:
            return apply_conv(x, self.weight[:, :, None, None, None], self.bias, _POINTWISE)
        return on_rows(super().forward, x)


class _OnFeatures(nn.Module):
    def forward(self, x: SparseTensor) -> SparseTensor:
        voxels = voxels_of(x)
        return on_voxels(super().forward(x.feats), voxels)


class Dropout(_OnFeatures, nn.Dropout):  # type: ignore[misc]
    """torch's `Dropout` of the features, on the same voxels.

    Args:
        p: how often a feature is zeroed, in training.
        inplace: overwrites x's features.
    """


class ReLU(_OnFeatures, nn.ReLU):  # type: ignore[misc]
    """torch's `ReLU` of the features, on the same voxels.

    Args:
        inplace: overwrites x's features.
    """


class LeakyReLU(_OnFeatures, nn.LeakyReLU):  # type: ignore[misc]
    """torch's `LeakyReLU` of the features, on the same voxels.

    Args:
        negative_slope: multiplies negative features.
        inplace: overwrites x's features.
    """


class SiLU(_OnFeatures, nn.SiLU):  # type: ignore[misc]
    """torch's `SiLU` of the features, on the same voxels.

    Args:
        inplace: overwrites x's features.
    """


class GELU(_OnFeatures, nn.GELU):  # type: ignore[misc]
    """torch's `GELU` of the features, on the same voxels.

    Args:
        approximate: "none" or "tanh".
    """


class ELU(_OnFeatures, nn.ELU):  # type: ignore[misc]
    """torch's `ELU` of the features, on the same voxels.

    Args:
        alpha: the result tends to `-alpha` for very negative features.
        inplace: overwrites x's features.
    """


class ReLU6(_OnFeatures, nn.ReLU6):  # type: ignore[misc]
    """torch's `ReLU6` of the features, on the same voxels.

    Args:
        inplace: overwrites x's features.
    """


class Hardswish(_OnFeatures, nn.Hardswish):  # type: ignore[misc]
    """torch's `Hardswish` of the features, on the same voxels.

    Args:
        inplace: overwrites x's features.
    """


class Mish(_OnFeatures, nn.Mish):  # type: ignore[misc]
    """torch's `Mish` of the features, on the same voxels.

    Args:
        inplace: overwrites x's features.
    """


class Sigmoid(_OnFeatures, nn.Sigmoid):  # type: ignore[misc]
    """torch's `Sigmoid` of the features, on the same voxels."""


class Softplus(_OnFeatures, nn.Softplus):  # type: ignore[misc]
    """torch's `Softplus` of the features, on the same voxels.

    Args:
        beta: the result is `log(1 + exp(beta * x)) / beta`.
        threshold: where `beta * x` is above it, the result is x.
    """


class Tanh(_OnFeatures, nn.Tanh):  # type: ignore[misc]
    """torch's `Tanh` of the features, on the same voxels."""


class PReLU(nn.PReLU):
    """torch's `PReLU` of the features, on the same voxels.

    Args:
        num_parameters: how many slopes are learned: 1, or the channel count.
        init: their first value.
    """

    def forward(self, x: SparseTensor) -> SparseTensor:  # type: ignore[override]
        return on_rows(super().forward, x)


class Softmax(nn.Module):
    """Over the channels of each voxel.

    Args:
        dim: 1, -1 or None, which all mean the channels.
    """

    _function = staticmethod(softmax)

    def __init__(self, dim: int | None = 1) -> None:
        super().__init__()
        if dim not in (1, -1, None):
            raise ValueError(f"dim must be 1 or -1, the channels, got {dim}")

    def forward(self, x: SparseTensor) -> SparseTensor:
        """`[N, C]` features on x's voxels."""
        return self._function(x)


class LogSoftmax(Softmax):
    """The logarithm of `Softmax`.

    Args:
        dim: 1, -1 or None, which all mean the channels.
    """

    _function = staticmethod(log_softmax)
