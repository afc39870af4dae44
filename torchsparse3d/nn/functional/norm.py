"""Normalisation within each sample."""

import torch
from torch import Tensor

from ..._checks import as_int, as_real, check_same_device, check_tensor
from ...backend import accumulator_dtype
from ...tensor import SparseTensor, on_voxels, voxels_of
from .pool import sample_links


def group_norm(
    x: SparseTensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> SparseTensor:
    """Normalises each group of channels over each sample.

    Args:
        num_groups: it must divide the channel count.
        weight, bias: `[C]`.

    Returns:
        `[N, C]` features on x's voxels.
    """
    voxels = voxels_of(x)
    check_tensor("x.feats", x.feats, ("N", "C"))
    channels = x.feats.shape[1]
    if channels % as_int("num_groups", num_groups):
        raise ValueError(f"num_groups must divide x's {channels} channels, got {num_groups}")
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is not None:
            check_tensor(name, tensor, (channels,))
    check_same_device(x=x.feats, weight=weight, bias=bias)
    eps = as_real("eps", eps, 0)
    spread = sample_links(voxels, channels)
    average = spread.averaging()
    size = channels // num_groups

    def group_mean(values: Tensor) -> Tensor:
        means = average.scatter(values).unflatten(1, (num_groups, size)).mean(2)
        return means.repeat_interleave(size, 1)

    used = voxels.used_rows()
    feats = x.feats.to(accumulator_dtype(x.dtype))
    feats = feats if used is None else feats.where(used[:, None], 0)
    centred = feats - spread.gather(group_mean(feats))
    out = centred * spread.gather((group_mean(centred * centred) + eps).rsqrt())
    out = out if weight is None else out * weight
    out = out if bias is None else out + bias
    out = out if used is None else out.where(used[:, None], torch.nan)
    return on_voxels(out.to(x.dtype), voxels)
