"""The second stage: better boxes and scores from the sparse features inside each proposal."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..._checks import Length3, as_int, as_lengths, check_choice
from ...backend.detector import describe_rois, refined_boxes
from ...nn import functional as F
from ...tensor import SparseTensor
from .constant import Constant
from .detections import (
    BoxTargets,
    Detections,
    along,
    axes_of,
    check_proposals,
    checked_range,
    checked_targets,
)
from .pooling import AwarePooling, GridPooling, mean_points, samples_of

_POOLINGS: dict[str, type[AwarePooling | GridPooling]] = {
    "aware": AwarePooling,
    "grid": GridPooling,
}
_MARGIN = 0.4  # metres on every side: a face that lies outside its proposal must still be seen
_SURFACE_CHANNELS = 8
_REGRESS_ABOVE = 0.35
_CODE_WEIGHTS = (4, 4, 2, 2, 2, 2, 2)
_CODE_SCALE = 0.1  # corrections are small, and the layers learn best at unit scale


class RefinementHead(nn.Module):
    """Pools sparse features in each proposal, corrects the box, and predicts how well it fits.

    Args:
        in_channels: of each level to pool, finest first; usually those at strides 4 and 8.
        num_classes: of the proposals.
        voxel_size, point_range: as given to `F.voxelize`.
        pooling: "aware" (`F.roiaware_pool3d`) or "grid" (`spnn.RoIGridPool`).
        channels: of each bin; the layers after them have eight times as many.
    """

    def __init__(
        self,
        in_channels: Sequence[int],
        num_classes: int,
        voxel_size: Length3,
        point_range: Sequence[float],
        *,
        pooling: str = "aware",
        channels: int = 32,
    ) -> None:
        super().__init__()
        check_choice("pooling", pooling, tuple(_POOLINGS))
        self.in_channels = tuple(as_int("in_channels", count) for count in in_channels)
        self.num_classes = as_int("num_classes", num_classes)
        self.voxel_size = as_lengths("voxel_size", voxel_size)
        self.point_range = checked_range(point_range)
        self.pool: AwarePooling | GridPooling = _POOLINGS[pooling](
            in_channels, as_int("channels", channels), self.voxel_size, self.point_range
        )
        hidden = 8 * channels
        self.bins = nn.Sequential(
            nn.Linear(self.pool.out_channels + _SURFACE_CHANNELS, channels),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(math.prod(self.pool.shape) * channels, hidden),
            nn.LayerNorm(hidden),
        )
        self.context = nn.Linear(6 + num_classes, hidden)
        last = nn.Linear(hidden, 8)
        self.predict = nn.Sequential(
            nn.ReLU(), nn.Linear(hidden, hidden), nn.LayerNorm(hidden), nn.ReLU(), last
        )
        nn.init.normal_(last.weight, std=1e-3)
        nn.init.zeros_(last.bias)
        self.code_weights = Constant(_CODE_WEIGHTS)
        self.widening = Constant([0, 0, 0, *[2 * _MARGIN] * 3, 0])

    def forward(
        self,
        levels: Sequence[SparseTensor],
        proposals: Detections,
        targets: BoxTargets | None = None,
        *,
        points: Tensor | None = None,
        point_batch: Tensor | None = None,
    ) -> tuple[Detections, dict[str, Tensor]]:
        """The refined proposals, in their order, and the losses if there are targets.

        A score is the geometric mean of the proposal's and this stage's. `points` `[P, 3]`, with
        their samples `point_batch`, show the surfaces; by default the finest level's centres do.
        """
        if (given := tuple(level.feats.shape[1] for level in levels)) != self.in_channels:
            raise ValueError(f"levels must have {self.in_channels} channels, got {given}")
        limits = (self.num_classes, levels[0].batch_size, levels[0].feats)
        check_proposals(proposals, *limits)
        if targets is not None:
            targets = checked_targets(targets, *limits)
        if points is None:
            points = F.voxel_centers(levels[0], self.voxel_size, point_range=self.point_range)
            point_batch = samples_of(levels[0])
        elif point_batch is None and levels[0].batch_size > 1:
            raise ValueError("the points of several samples need point_batch")
        rois = proposals.boxes.detach().float()
        wider = rois + self.widening.value
        feats = self.pool(levels, wider, proposals.batch)
        means = mean_points(points, point_batch, wider, proposals.batch, self.pool.shape)
        surface, context = describe_rois(means, wider, proposals.classes.long(), self.num_classes)
        hidden = self.bins(torch.cat([feats, surface.to(feats.dtype)], 4))
        outputs = self.predict(hidden + self.context(context.to(feats.dtype))).float()
        scores = proposals.scores.detach().float()
        boxes, scores = refined_boxes(outputs.detach(), rois, scores, _CODE_SCALE)
        refined = Detections(boxes, scores, proposals.classes, proposals.batch)
        if targets is None:
            return refined, {}
        return refined, self._losses(outputs, proposals._replace(boxes=rois), boxes, targets)

    def _losses(
        self, outputs: Tensor, proposals: Detections, refined: Tensor, targets: BoxTargets
    ) -> dict[str, Tensor]:
        overlap, refined_overlap, truth = _match(proposals, refined, targets)
        centre, size, heading = proposals.boxes.split(3, 1)
        local = along(axes_of(heading[:, 0]), truth[:, :3] - centre)
        # A proposal that faces backwards is the same box, so it is not turned round.
        turn = (truth[:, 6:] - heading + math.pi / 2) % math.pi - math.pi / 2
        own_frame = nn.functional.pad(size, (3, 1))
        wanted = F.encode_boxes(torch.cat([local, truth[:, 3:6], turn], 1), own_frame)
        close = overlap > _REGRESS_ABOVE
        errors = (outputs[:, :7] * _CODE_SCALE - wanted).abs() * self.code_weights.value
        fit = ((refined_overlap - 0.25) / 0.6).clamp(0, 1)
        entropy = nn.functional.binary_cross_entropy_with_logits(
            outputs[:, 7], fit, reduction="sum"
        )
        return {
            "refined_score": entropy / max(len(refined), 1),
            "refined_box": errors.where(close[:, None], 0).sum() / close.sum().clamp(min=1),
        }


def _match(
    proposals: Detections, refined: Tensor, targets: BoxTargets
) -> tuple[Tensor, Tensor, Tensor]:
    """The best IoU before and after refinement, and the true box that each proposal fits best."""
    count = len(refined)
    if len(targets.boxes) == 0:
        return refined.new_zeros(count), refined.new_zeros(count), proposals.boxes
    related = proposals.batch[:, None] == targets.batch
    related &= proposals.classes[:, None] == targets.classes
    overlaps = F.box_iou3d(torch.cat([proposals.boxes, refined]), targets.boxes)
    best, match = (overlaps.unflatten(0, (2, count)) * related).max(2)
    return best[0], best[1], targets.boxes[match[0]]
