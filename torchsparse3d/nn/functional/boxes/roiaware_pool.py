"""RoI-aware pooling, as in Part-A2."""

from typing import Any

from torch import Tensor

from ...._checks import Size3, Triple, check_choice, check_same_device, check_tensor
from ...._eager import never_compiled
from ....backend import pairs as native
from ....geometry.coordinate_set import UNIT, CoordinateSet, geometry_device
from ....geometry.sites import distinct_sites
from ....tensor import SparseTensor, on_voxels
from ._arguments import Scene, checked_scene
from ._pairs import Pairs, check_output_fits, checked_bins, pool_pairs


def roiaware_pool3d(
    points: Tensor,
    feats: Tensor,
    boxes: Tensor,
    output_size: Size3,
    *,
    mode: str = "max",
    point_batch: Tensor | None = None,
    box_batch: Tensor | None = None,
    sparse: bool = False,
) -> Any:
    """Pools point features into a grid of bins in each box's own axes.

    Args:
        points: `[P, 3]`. A point feeds every box that holds it.
        feats: `[P, C]`. Only these get gradients.
        boxes: `[R, 7]`.
        output_size: the bins along, across and up each box.
        mode: "max" (the first point on ties) or "mean", over all the points of a bin.
        point_batch: `[P]`, and with it
        box_batch: `[R]`: a box holds only points of its own sample.
        sparse: whether to return the occupied bins alone.

    Returns:
        `[R, C, ox, oy, oz]`, channels-last in memory, with 0 in empty bins. With `sparse`, a sorted
        `SparseTensor` with `batch_size=R` and `spatial_shape=output_size`.
    """
    scene = checked_scene(points, boxes, point_batch, box_batch)
    check_tensor("feats", feats, (points.shape[0], "C"))
    check_same_device(points=points, feats=feats)
    check_choice("mode", mode, ("max", "mean"))
    reduction = native.MAX if mode == "max" else native.MEAN
    return pool_scene(scene, feats, output_size, reduction, sparse)


def pool_scene(
    scene: Scene, feats: Tensor, output_size: Size3, reduction: int, sparse: bool
) -> Any:
    boxes = scene.boxes.shape[0]
    sizes = checked_bins("output_size", output_size, boxes)
    shape = (boxes, *sizes)
    if not sparse:
        check_output_fits(feats, shape)
    pairs = Pairs(*native.box_pairs(*scene, sizes))
    if sparse:
        return _pool_occupied(feats, pairs, boxes, sizes, reduction)
    return pool_pairs(feats, pairs, shape, reduction)


@never_compiled
def _pool_occupied(
    feats: Tensor, pairs: Pairs, boxes: int, sizes: Triple, reduction: int
) -> SparseTensor:
    coords = native.bin_coords(pairs.targets.to(geometry_device(feats.device)), sizes)
    voxels = CoordinateSet(distinct_sites(coords), feats.device, UNIT, sizes, boxes)
    pairs = pairs._replace(targets=voxels.sites.find(coords)[0].to(feats.device))
    return on_voxels(pool_pairs(feats, pairs, (voxels.rows,), reduction), voxels)
