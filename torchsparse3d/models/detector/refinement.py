"""The second stage: better boxes and scores from the sparse features inside each proposal."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..._checks import Length3, as_int, as_lengths, check_choice
from ...nn import functional as F
from ...tensor import SparseTensor
from .constant import Constant
from .detections import (
    BoxTargets,
    Detections,
    check_detections,
    checked_range,
    checked_targets,
    decoded,
    turned,
    without_overflow,
)
from .pooling import AwarePooling, GridPooling, SurfacePooling

_POOLINGS: dict[str, type[AwarePooling | GridPooling]] = {
    "aware": AwarePooling,
    "grid": GridPooling,
}
_MARGIN = 0.4  # metres on every side: a face that lies outside its proposal must still be seen
_REGRESS_ABOVE = 0.35
_CODE_WEIGHTS = (4, 4, 2, 2, 2, 2, 2)
_CODE_SCALE = 0.1  # corrections are small, and the layers learn best at unit scale


class RefinementHead(nn.Module):
    """Pools sparse features in each proposal, corrects the box, and predicts how well it fits.

    Args:
        in_channels: of each level to pool, finest first; usually those at strides 2, 4 and 8.
        num_classes: of the proposals.
        voxel_size, point_range: as given to `F.voxelize`.
        pooling: "aware" (`F.roiaware_pool3d`) or "grid" (`spnn.RoIGridPool`).
        channels: pooled from each level.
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
        self.num_levels, self.num_classes = len(in_channels), as_int("num_classes", num_classes)
        self.voxel_size = as_lengths("voxel_size", voxel_size)
        self.point_range = checked_range(point_range)
        self.pool: AwarePooling | GridPooling = _POOLINGS[pooling](
            in_channels, as_int("channels", channels), self.voxel_size, self.point_range
        )
        self.surface = SurfacePooling(self.pool.shape)
        hidden = 8 * channels
        self.bins = nn.Sequential(
            nn.Linear(self.pool.out_channels + self.surface.out_channels, channels),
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
        if len(levels) != self.num_levels:
            raise ValueError(f"levels must be {self.num_levels} SparseTensors, got {len(levels)}")
        check_detections("proposals", proposals)
        if targets is not None:
            samples = levels[0].batch_size
            targets = checked_targets(targets, self.num_classes, samples, levels[0].feats)
        if points is None:
            points = F.voxel_centers(levels[0], self.voxel_size, point_range=self.point_range)
            point_batch = levels[0].coords[:, 0]
        elif point_batch is None:
            raise ValueError("points and point_batch must be given together")
        rois = proposals.boxes.detach().float()
        centre, size, heading = rois[:, :3], rois[:, 3:6], rois[:, 6]
        wider = torch.cat([centre, size + 2 * _MARGIN, rois[:, 6:]], 1)
        # Which faces can be seen depends on where the sensor is, in the RoI's axes.
        sensor = turned(-centre[:, :2], -heading)
        distance = sensor.norm(dim=1, keepdim=True).clamp(min=1)
        kind = proposals.classes[:, None] == torch.arange(self.num_classes, device=rois.device)
        context = torch.cat([sensor / distance, distance / 30, size - 1.5, kind], 1)
        feats = self.pool(levels, wider, proposals.batch)
        surface = self.surface(points, point_batch, wider, proposals.batch).to(feats.dtype)
        hidden = self.bins(torch.cat([feats, surface], 2)) + self.context(context.to(feats.dtype))
        output = self.predict(hidden).float()
        codes, logits = output[:, :7] * _CODE_SCALE, output[:, 7]

        own_frame = nn.functional.pad(size, (3, 1))
        with torch.no_grad():
            boxes = turned(decoded(codes, own_frame), heading)
            boxes[:, :3] += centre
            boxes[:, 6] = (boxes[:, 6] + heading + math.pi) % math.tau - math.pi
            scores = (proposals.scores * logits.sigmoid()).sqrt()
            refined = without_overflow(proposals._replace(boxes=boxes, scores=scores))
        if targets is None:
            return refined, {}

        overlap, refined_overlap, truth = _match(
            proposals._replace(boxes=rois), refined.boxes, targets
        )
        local = turned(torch.cat([truth[:, :3] - centre, truth[:, 3:6]], 1), -heading)
        # A proposal that faces backwards is the same box, so it is not turned round.
        turn = (truth[:, 6] - heading + math.pi / 2) % math.pi - math.pi / 2
        wanted = F.encode_boxes(torch.cat([local, turn[:, None]], 1), own_frame)
        close = overlap > _REGRESS_ABOVE
        errors = ((codes - wanted).abs() * self.code_weights.value).where(close[:, None], 0)
        fit = ((refined_overlap - 0.25) / 0.6).clamp(0, 1)
        entropy = nn.functional.binary_cross_entropy_with_logits(logits, fit, reduction="sum")
        return refined, {
            "refined_score": entropy / max(len(rois), 1),
            "refined_box": errors.sum() / close.sum().clamp(min=1),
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
