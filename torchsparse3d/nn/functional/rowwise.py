"""Functions that treat each voxel alone, as their namesakes in `torch.nn.functional` do."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as plain

from ..._checks import check_same_device, check_tensor
from ...tensor import SparseTensor, on_rows, on_voxels, voxels_of
from ._layer_norm import normalized_rows

__all__ = [
    "dropout",
    "elu",
    "gelu",
    "layer_norm",
    "leaky_relu",
    "log_softmax",
    "relu",
    "rms_norm",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "tanh",
]


def relu(x: SparseTensor, inplace: bool = False) -> SparseTensor:
    """torch's `relu` of the features.

    Args:
        inplace: overwrites x's features.

    Returns:
        `[N, C]` features on x's voxels.
    """
    return _mapped(x, lambda feats: plain.relu(feats, inplace))


def leaky_relu(
    x: SparseTensor, negative_slope: float = 0.01, inplace: bool = False
) -> SparseTensor:
    """torch's `leaky_relu` of the features.

    Args:
        negative_slope: multiplies negative features.
        inplace: overwrites x's features.

    Returns:
        `[N, C]` features on x's voxels.
    """
    return _mapped(x, lambda feats: plain.leaky_relu(feats, negative_slope, inplace))


def elu(x: SparseTensor, alpha: float = 1.0, inplace: bool = False) -> SparseTensor:
    """torch's `elu` of the features.

    Args:
        alpha: the result tends to `-alpha` for very negative features.
        inplace: overwrites x's features.

    Returns:
        `[N, C]` features on x's voxels.
    """
    return _mapped(x, lambda feats: plain.elu(feats, alpha, inplace))


def gelu(x: SparseTensor, approximate: str = "none") -> SparseTensor:
    """torch's `gelu` of the features.

    Args:
        approximate: "none" or "tanh".

    Returns:
        `[N, C]` features on x's voxels.
    """
    return _mapped(x, lambda feats: plain.gelu(feats, approximate=approximate))


def silu(x: SparseTensor, inplace: bool = False) -> SparseTensor:
    """torch's `silu` of the features.

    Args:
        inplace: overwrites x's features.

    Returns:
        `[N, C]` features on x's voxels.
    """
    return _mapped(x, lambda feats: plain.silu(feats, inplace))


def softplus(x: SparseTensor, beta: float = 1.0, threshold: float = 20.0) -> SparseTensor:
    """torch's `softplus` of the features.

    Args:
        beta: the result is `log(1 + exp(beta * x)) / beta`.
        threshold: where `beta * x` is above it, the result is x.

    Returns:
        `[N, C]` features on x's voxels.
    """
    return _mapped(x, lambda feats: plain.softplus(feats, beta, threshold))


def sigmoid(x: SparseTensor) -> SparseTensor:
    """torch's `sigmoid` of the features.

    Args:
        x: has features `[N, C]`.

    Returns:
        `[N, C]` features on x's voxels.
    """
    return _mapped(x, lambda feats: feats.sigmoid())


def tanh(x: SparseTensor) -> SparseTensor:
    """torch's `tanh` of the features.

    Args:
        x: has features `[N, C]`.

    Returns:
        `[N, C]` features on x's voxels.
    """
    return _mapped(x, lambda feats: feats.tanh())


def softmax(x: SparseTensor) -> SparseTensor:
    """Over the channels of each voxel.

    Args:
        x: has features `[N, C]`.

    Returns:
        `[N, C]` features on x's voxels.
    """
    return _mapped(x, lambda feats: feats.softmax(1))


def log_softmax(x: SparseTensor) -> SparseTensor:
    """Over the channels of each voxel.

    Args:
        x: has features `[N, C]`.

    Returns:
        `[N, C]` features on x's voxels.
    """
    return _mapped(x, lambda feats: feats.log_softmax(1))


def dropout(
    x: SparseTensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> SparseTensor:
    """torch's `dropout` of the features.

    Args:
        p: how often a feature is zeroed. The others are divided by `1 - p`.
        training: without it nothing changes.
        inplace: overwrites x's features.

    Returns:
        `[N, C]` features on x's voxels.
    """
    return _mapped(x, lambda feats: plain.dropout(feats, p, training, inplace))


def layer_norm(
    x: SparseTensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    residual: SparseTensor | None = None,
    dtype: torch.dtype | None = None,
) -> SparseTensor:
    """Normalises the channels of each voxel. On CUDA it is one kernel with the sum and the cast.

    Args:
        weight, bias: `[C]`.
        residual: is added to the result.
        dtype: which that is then cast to.

    Returns:
        `[N, C]` features on x's voxels.
    """
    _checked_channels(x, weight=weight, bias=bias)
    return normalized_rows(x, weight, bias, eps, residual, dtype)


def rms_norm(
    x: SparseTensor, weight: Tensor | None = None, eps: float | None = None
) -> SparseTensor:
    """Divides the channels of each voxel by their root mean square.

    Args:
        weight: `[C]`.

    Returns:
        `[N, C]` features on x's voxels.
    """
    shape = _checked_channels(x, weight=weight)
    return on_rows(lambda feats: torch.rms_norm(feats, shape, weight, eps), x)


def _mapped(x: SparseTensor, function: Callable[[Tensor], Tensor]) -> SparseTensor:
    _checked_channels(x)
    return on_voxels(function(x._feats), x._voxels)


def _checked_channels(x: SparseTensor, **vectors: Tensor | None) -> list[int]:
    voxels_of(x)
    check_tensor("x.feats", x._feats, ("N", "C"))
    shape = [x._feats.shape[1]]
    for name, vector in vectors.items():
        if vector is not None:
            check_tensor(name, vector, shape)
    check_same_device(x=x._feats, **vectors)
    return shape
