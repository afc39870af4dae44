"""Pooling over windows and over whole samples. Only the voxels that exist take part."""

import math

import torch
from torch import Tensor

from ..._checks import Size3, check_fits_in_memory, check_same_device, check_tensor
from ..._eager import is_eager, whole_or_eager
from ..._pending import Pending, current_recorder
from ...geometry import CoordinateSet, Window
from ...tensor import SparseTensor, on_voxels, voxels_of
from ._amp import wants_grad
from ._links import Links
from .conv import ConvSettings


def max_pool3d(
    x: SparseTensor,
    kernel_size: Size3,
    stride: Size3 | None = None,
    *,
    padding: Size3 | None = None,
    dilation: Size3 = 1,
) -> SparseTensor:
    """The maximum of each window's voxels. Ties go to the first tap, and a NaN wins.

    Args:
        kernel_size, stride: one number or three. `stride` defaults to `kernel_size`.
        padding, dilation: as for `conv3d`.

    Returns:
        `[M, C]` features on the voxels that `conv3d` would give.
    """
    recorder, voxels = current_recorder(), voxels_of(x)
    if recorder and type(x.feats) is Pending:
        out, kernel_map = _settings(kernel_size, stride, padding, dilation).route(voxels, None)
        if (feats := recorder.max_pool(x.feats, kernel_map)) is not None:
            return on_voxels(feats, out)
    elif is_eager() and not x.feats.shape[1] and not wants_grad(x.feats):  # for its voxels alone
        out, _ = _settings(kernel_size, stride, padding, dilation).route(voxels, None)
        return on_voxels(x.feats.new_empty(out.rows, 0), out)
    out, rows, overlap = _windows(x, kernel_size, stride, padding, dilation)
    # A captured graph's padding rows are empty windows, which must hand back no gradient.
    is_partition = not (wants_grad(x.feats) and out.sites.count is not None) and not overlap
    return on_voxels(Links(rows, x.feats.shape[0]).gather_max(x.feats, is_partition), out)


def avg_pool3d(
    x: SparseTensor,
    kernel_size: Size3,
    stride: Size3 | None = None,
    *,
    padding: Size3 | None = None,
    dilation: Size3 = 1,
) -> SparseTensor:
    """The mean of each window's voxels.

    Args:
        kernel_size, stride, padding, dilation: as for `max_pool3d`.

    Returns:
        `[M, C]` features on the voxels that `conv3d` would give.
    """
    out, rows, _ = _windows(x, kernel_size, stride, padding, dilation)
    wide = torch.float64 if x.dtype == torch.float64 else torch.float32
    sums = Links(rows, x.feats.shape[0]).gather(x.feats, wide)
    return on_voxels((sums / (rows >= 0).sum(1, keepdim=True).clamp(1)).to(x.dtype), out)


def global_avg_pool(x: SparseTensor) -> Tensor:
    """The mean of each sample's voxels.

    Args:
        x: has floating-point features `[N, C]`.

    Returns:
        `[B, C]`, with 0 for an empty sample.
    """
    return sample_links(_floating_voxels(x), x.feats.shape[1]).averaging().scatter(x.feats)


def global_max_pool(x: SparseTensor) -> Tensor:
    """The maximum of each sample's voxels.

    Args:
        x: has floating-point features `[N, C]`.

    Returns:
        `[B, C]`, with 0 for an empty sample.
    """
    return sample_links(_floating_voxels(x), x.feats.shape[1]).scatter_max(x.feats)


def broadcast(values: Tensor, x: SparseTensor) -> SparseTensor:
    """Gives each voxel of x its sample's row of `values`.

    Args:
        values: `[B, C]`.

    Returns:
        `[N, C]` features on x's voxels.
    """
    voxels = voxels_of(x)
    check_tensor("values", values, (voxels.batch_size, "C"))
    check_same_device(x=x.feats, values=values)
    return on_voxels(sample_links(voxels, values.shape[1]).gather(values), voxels)


@whole_or_eager
def sample_links(voxels: CoordinateSet, channels: int) -> Links:
    """Links each row to its sample."""
    voxels.sites.index()
    samples = voxels.batch_size
    check_fits_in_memory(
        "a result for batch_size samples", samples * (32 + 8 * channels), voxels.device
    )
    batch = voxels.sites.coords[:, :1].to(voxels.device, torch.int64)
    used = voxels.used_rows()
    return Links(batch if used is None else batch.where(used[:, None], -1), samples)


def _floating_voxels(x: SparseTensor) -> CoordinateSet:
    voxels = voxels_of(x)
    check_tensor("x.feats", x.feats, ("N", "C"))
    return voxels


def _settings(
    kernel_size: Size3, stride: Size3 | None, padding: Size3 | None, dilation: Size3
) -> ConvSettings:
    window = Window.checked(
        kernel_size, kernel_size if stride is None else stride, padding, dilation
    )
    return ConvSettings.checked(window, 1, False, False, 0, padding is None)


@whole_or_eager
def _windows(
    x: SparseTensor,
    kernel_size: Size3,
    stride: Size3 | None,
    padding: Size3 | None,
    dilation: Size3,
) -> tuple[CoordinateSet, Tensor, bool]:
    """The output voxels, the rows in the window of each, and whether windows can overlap."""
    settings = _settings(kernel_size, stride, padding, dilation)
    window = settings.window
    out, kernel_map = settings.route(_floating_voxels(x), None)
    check_fits_in_memory("these windows", 12 * out.rows * math.prod(window.kernel), x.device)
    return out, kernel_map.neighbors().to(x.device), window.fan_out(False) > 1
