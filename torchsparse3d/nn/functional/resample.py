"""Ops that move features to other voxels without weights."""

import torch
from torch import Tensor

from ..._checks import (
    Size3,
    Triple,
    as_triple,
    check_choice,
    check_fits_in_memory,
    check_same_device,
    check_tensor,
)
from ..._eager import never_compiled, whole_or_eager
from ...geometry import CoordinateSet, Sites, Window
from ...tensor import SparseTensor, on_voxels, voxels_of
from ._grid import constant
from ._links import Links
from .conv import ConvSettings
from .devoxelize import trilinear_links


@never_compiled
def prune(x: SparseTensor, keep: Tensor) -> SparseTensor:
    """Drops voxels. The link to the finer level stays.

    Args:
        keep: bool `[N]`.

    Returns:
        The rows of x where `keep` is set.
    """
    voxels = voxels_of(x)
    voxels.require_exact_rows("prune")
    check_tensor("keep", keep, (voxels.rows,), (torch.bool,))
    check_same_device(x=x.feats, keep=keep)
    voxels.sites.index()
    coords = voxels.sites.coords
    rows = keep.to(coords.device).nonzero()[:, 0]
    kept = voxels.with_sites(Sites(coords[rows]))
    return on_voxels(x.feats.index_select(0, rows.to(x.device)), kept)


def upsample(
    x: SparseTensor,
    scale_factor: Size3 = 2,
    *,
    mode: str = "nearest",
    generative: bool = False,
    target: SparseTensor | None = None,
) -> SparseTensor:
    """Reads x at the voxels of a finer level, chosen as for a transposed `conv3d`.

    Args:
        mode: "nearest" gives a voxel the value of the one that holds it, and 0 if there is none.
            "trilinear" interpolates at its centre, as `devoxelize` does.
        generative, target: as for `conv3d`.

    Returns:
        `[M, C]` features on the finer voxels.
    """
    voxels = voxels_of(x)
    check_tensor("x.feats", x.feats, ("N", "C"))
    check_choice("mode", mode, ("nearest", "trilinear"))
    scale = as_triple("scale_factor", scale_factor)
    out, links = _upsampling_links(voxels, scale, mode, generative, target)
    return on_voxels(links.gather(x.feats), out)


@whole_or_eager
def _upsampling_links(
    voxels: CoordinateSet, scale: Triple, mode: str, generative: bool, target: SparseTensor | None
) -> tuple[CoordinateSet, Links]:
    settings = ConvSettings.checked(Window.checked(scale, scale, 0, 1), 1, True, generative, 0)
    out, kernel_map = settings.route(voxels, target)
    if mode == "nearest":
        return out, Links(kernel_map.parents().to(voxels.device), voxels.rows)
    coords = out.checked_coords().to(voxels.sites.coords.device)
    position = (coords[:, 1:].double() + 0.5) / constant(scale, coords) - 0.5
    corner = torch.cat([coords[:, :1], position.floor().long()], 1).int()
    return out, trilinear_links(voxels, position, corner)


def to_bev(x: SparseTensor, mode: str = "stack") -> Tensor:
    """A dense bird's-eye view of a tensor that has a `spatial_shape`.

    Args:
        mode: "stack", or "sum", "mean" or "max" to reduce the voxels of each column.

    Returns:
        `[B, C * Z, X, Y]` for "stack", with channel `c * Z + z`, and else `[B, C, X, Y]`. It is in
        channels-last memory format.
    """
    voxels = voxels_of(x)
    check_tensor("x.feats", x.feats, ("N", "C"))
    check_choice("mode", mode, ("stack", "sum", "mean", "max"))
    if voxels.spatial_shape is None:
        raise ValueError("to_bev needs a tensor with a spatial_shape")
    width, depth, height = voxels.spatial_shape
    channels = x.feats.shape[1]
    columns = voxels.batch_size * width * depth
    stacked = height if mode == "stack" else 1
    column_bytes = channels * stacked * x.feats.element_size() + (0 if mode == "stack" else 16)
    check_fits_in_memory("to_bev", columns * column_bytes, x.device)
    voxels.sites.index()
    batch, i, j, k = voxels.sites.coords.to(x.device, torch.int64).unbind(1)
    column = (batch * width + i) * depth + j
    used = voxels.used_rows()
    if mode == "stack":
        # One spare column takes the padding rows of a captured graph.
        spare = int(used is not None)
        if used is not None:
            column, k = column.where(used, columns), k.where(used, 0)
        cells = x.feats.new_zeros(columns + spare, channels, height)
        cells[column, :, k] = x.feats
        cells = cells[:columns] if spare else cells
    else:
        links = Links((column if used is None else column.where(used, -1))[:, None], columns)
        if mode == "mean":
            links = links.averaging()
        cells = links.scatter_max(x.feats) if mode == "max" else links.scatter(x.feats)
    return cells.view(voxels.batch_size, width, depth, channels * stacked).permute(0, 3, 1, 2)
