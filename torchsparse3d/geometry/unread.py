"""Finds the voxels that a strided layer drops only because its default padding is not 0."""

import functools

import torch
from torch import Tensor

from .._checks import Triple
from .._eager import outside_modes
from .._warn import warn
from .coordinate_set import CoordinateSet
from .window import Window


def warn_of_unread_voxels(voxels: CoordinateSet, window: Window) -> None:
    shape = voxels.spatial_shape
    if voxels.sites.count is None and _may_drop(window, shape) and _drops(voxels, window):
        warn(
            f"with kernel size {window.kernel} and stride {window.stride}, the default padding "
            f"{window.padding} leaves voxels unread that padding=0 would read. Pass padding=0, or "
            "give this padding if it is meant"
        )


@functools.lru_cache(maxsize=1024)
def _may_drop(window: Window, shape: Triple | None) -> bool:
    """Spares the usual layers a look at their voxels."""
    for axis, (kernel, stride, padding, dilation) in enumerate(zip(*window)):
        if padding == 0 or stride == 1:
            continue
        if dilation > 1 or kernel < stride:
            return True
        if shape is not None:
            last, unpadded_last = (
                (shape[axis] + 2 * p - kernel) // stride * stride - p for p in (padding, 0)
            )
            if last < unpadded_last:
                return True
    return False


@outside_modes
def _drops(voxels: CoordinateSet, window: Window) -> bool:
    coords, shape = voxels.checked_coords(), voxels.spatial_shape
    unpadded = window._replace(padding=(0, 0, 0))
    return bool((_is_read(coords, unpadded, shape) & ~_is_read(coords, window, shape)).any())


def _is_read(coords: Tensor, window: Window, shape: Triple | None) -> Tensor:
    read = torch.ones_like(coords[:, 0], dtype=torch.bool)
    for axis, (kernel, stride, padding, dilation) in enumerate(zip(*window)):
        taps = dilation * torch.arange(kernel, device=coords.device)
        starts = coords[:, axis + 1, None] + padding - taps  # of the windows that would hold it
        hits = starts % stride == 0
        if shape is not None:
            hits &= (starts >= 0) & (starts < shape[axis] + 2 * padding - dilation * (kernel - 1))
        read &= hits.any(1)
    return read
