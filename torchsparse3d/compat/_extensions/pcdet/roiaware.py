"""`roiaware_pool3d_cuda`."""

import torch
from torch import Tensor

from ....backend.pairs import box_pairs
from ....backend.segment import segment_argmax
from ....nn import functional as F
from ....nn.functional._links import Links
from ....nn.functional.boxes._arguments import checked_scene
from ._boxes import finite, samples_of

__all__ = ["backward", "forward", "points_in_boxes_cpu", "points_in_boxes_gpu"]

_MAX = 0  # the other method is the mean
_OWN_MARGIN = 1e-5  # that our test has at a box's four sides
_CPU_MARGIN = 1e-2
# The peer's is +1e-5. Part-A2 then gets targets outside [0, 1], which today's torch refuses.
_GPU_MARGIN = -1e-5


def points_in_boxes_gpu(boxes: Tensor, points: Tensor, out: Tensor) -> int:
    """`[B, R, 7]` and `[B, P, 3]` give `[B, P]`: each point's first box in its sample, or -1."""
    batches = {"point_batch": samples_of(points), "box_batch": samples_of(boxes)}
    flat = _with_margin(boxes.flatten(0, 1), _GPU_MARGIN)
    rows = F.points_in_boxes(points.flatten(0, 1), flat, **batches)
    out.copy_(torch.where(rows >= 0, rows % max(boxes.shape[1], 1), -1).view_as(out))
    return 1


def points_in_boxes_cpu(boxes: Tensor, points: Tensor, out: Tensor) -> int:
    """`[R, 7]` and `[P, 3]` give the mask `[R, P]`."""
    out.copy_(F.points_in_boxes_mask(points, _with_margin(boxes, _CPU_MARGIN)).T)
    return 1


def _with_margin(boxes: Tensor, margin: float) -> Tensor:
    boxes = finite(boxes)
    boxes[:, 3:5] += 2 * (margin - _OWN_MARGIN)
    return boxes


@torch.no_grad()
def forward(
    rois: Tensor,
    points: Tensor,
    feats: Tensor,
    argmax: Tensor,
    contents: Tensor,
    pooled: Tensor,
    method: int,
) -> int:
    """`contents` is `[R, ox, oy, oz, cap]`: a bin's count, then its first `cap - 1` points."""
    table = contents.flatten(0, 3)
    scene = checked_scene(points, finite(rois), None, None)
    _, bins, rows = box_pairs(*scene, contents.shape[1:4])
    entries, starts = Links(bins.long()[:, None], len(table)).by_column()
    bins, rows = bins[entries].long(), rows[entries].long()
    slots = torch.arange(1, len(bins) + 1, device=bins.device) - starts[bins]
    kept = slots < table.shape[1]
    table[bins, slots * kept] = rows.to(table.dtype)  # the rest go to the count, written next
    table[:, 0] = starts.diff().clamp(max=table.shape[1] - 1)
    if method == _MAX:
        best = segment_argmax(feats, rows.where(kept, -1), starts, len(table))
        argmax.copy_(best.view_as(argmax))
        if len(feats):
            pooled.copy_(feats.gather(0, best.clamp(min=0)).where(best >= 0, 0).view_as(pooled))
    else:
        occupied, means = _means(table, len(feats))
        pooled.flatten(0, 3)[occupied] = means.gather(feats, pooled.dtype)
    return 1


@torch.no_grad()
def backward(
    contents: Tensor, argmax: Tensor, grad_out: Tensor, grad_in: Tensor, method: int
) -> int:
    grads, table = grad_out.flatten(0, 3), contents.flatten(0, 3)
    if method == _MAX:
        occupied = table[:, 0].nonzero()[:, 0]
        grad_in.scatter_add_(0, argmax.flatten(0, 3)[occupied].long(), grads[occupied])
    else:
        occupied, means = _means(table, len(grad_in))
        grad_in += means.scatter(grads[occupied])
    return 1


def _means(table: Tensor, point_count: int) -> tuple[Tensor, Links]:
    """The bins that hold a point, and the links that average their points."""
    occupied = table[:, 0].nonzero()[:, 0]
    width = int(table[:, 0].max()) if len(occupied) else 0
    counts, members = table[occupied, :1], table[occupied, 1 : 1 + width].long()
    members = members.where(torch.arange(width, device=table.device) < counts, -1)
    return occupied, Links(members, point_count, (1 / counts.double()).expand_as(members))
