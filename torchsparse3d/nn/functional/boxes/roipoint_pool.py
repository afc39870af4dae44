"""RoI point pooling, as in PointRCNN."""

from typing import Any, NamedTuple

from torch import Tensor

from ...._checks import Length3, as_int, as_real, check_same_device, check_tensor, per_axis
from ....backend import pairs as native
from .._amp import amp_function, refuse_second_derivative, wants_grad
from ._arguments import checked_scene, detached
from ._pairs import check_output_fits


class RoIPoints(NamedTuple):
    """What `roipoint_pool3d` gathers: S points for each of R boxes.

    Attributes:
        points: `[R, S, 3]`, in the world's frame.
        feats: `[R, S, C]`.
        indices: int64 `[R, S]`, rows of the input; -1 in an empty box.
        empty: bool `[R]`.
    """

    points: Tensor
    feats: Tensor
    indices: Tensor
    empty: Tensor


def roipoint_pool3d(
    points: Tensor,
    feats: Tensor,
    boxes: Tensor,
    num_points: int = 512,
    *,
    extra_width: Length3 = 0.0,
    point_batch: Tensor | None = None,
    box_batch: Tensor | None = None,
) -> RoIPoints:
    """Gathers the first `num_points` points in each box. Gradients reach `points` and `feats`.

    Args:
        points, feats, boxes: `[P, 3]`, `[P, C]` and `[R, 7]`.
        extra_width: is first added to each box's full size.
        point_batch, box_batch: as for `points_in_boxes`.

    Returns:
        Each box's `points`, `feats` and `indices`, and whether it is `empty`. A box with fewer
        points repeats them in order; an empty one gets zeros and indices of -1.
    """
    scene = checked_scene(points, boxes, point_batch, box_batch)
    check_tensor("feats", feats, (points.shape[0], "C"))
    check_same_device(points=points, feats=feats)
    slots = as_int("num_points", num_points)
    check_output_fits(feats if feats.shape[1] > 3 else points, (boxes.shape[0], slots))
    extra = [as_real("extra_width", w, 0, 1e9) for w in per_axis("extra_width", extra_width)]
    if any(extra):
        scene = scene._replace(boxes=scene.boxes + scene.boxes.new_tensor([0, 0, 0, *extra, 0]))
    offsets, targets, sources = native.box_pairs(*scene, (1, 1, 1))
    indices, empty, *cycles = native.cycle_points(targets, sources, boxes.shape[0], slots)
    points, feats = (
        _gather(values, indices, offsets, targets, *cycles)
        if wants_grad(values)
        else native.fill_slots(detached(values), indices)
        for values in (points, feats)
    )
    return RoIPoints(points, feats, indices, empty)


class _RoIPointPool:
    @staticmethod
    def forward(ctx: Any, values: Tensor, indices: Tensor, *lists: Tensor) -> Tensor:
        ctx.save_for_backward(*lists)
        return native.fill_slots(values, indices)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("roipoint_pool3d")
        return native.uncycle(grad, *ctx.saved_tensors), *[None] * 5


_gather = amp_function(_RoIPointPool)
