"""The second stage: better boxes and scores from the sparse features inside each proposal."""

import contextlib
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..._checks import (
    INTEGERS,
    Length3,
    as_int,
    as_lengths,
    check_choice,
    check_tensor,
    require_all,
)
from ...nn import functional as F
from ...tensor import SparseTensor
from .axes import along, axes_of
from .constant import Constant
from .detections import (
    BoxTargets,
    CheckedProposals,
    Detections,
    check_proposals,
    checked_range,
    checked_targets,
)
from .pooling import AwarePooling, GridPooling, centres_of, samples_of

_POOLINGS: dict[str, type[AwarePooling | GridPooling]] = {
    "aware": AwarePooling,
    "grid": GridPooling,
}
_MARGIN = 0.4  # metres on every side: a face that lies outside its proposal must still be seen
# These bring what `F.roi_geometry` gives to about unit size.
_BIN_SCALES = (6, 6, 6, 0.5, 0.5, 0.5, 1)
_VIEW_SCALES = (1, 1, 1 / 30)
_TYPICAL_SIDE = 2.3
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
        if not isinstance(in_channels, Sequence) or not in_channels:
            raise ValueError(f"in_channels must be a count for each level, got {in_channels!r}")
        self.in_channels = tuple(as_int("in_channels", count) for count in in_channels)
        self.num_classes = as_int("num_classes", num_classes)
        self.voxel_size = as_lengths("voxel_size", voxel_size)
        self.point_range = checked_range(point_range, self.voxel_size)
        self.pool: AwarePooling | GridPooling = _POOLINGS[pooling](
            in_channels, as_int("channels", channels), self.voxel_size, self.point_range
        )
        hidden = 8 * channels
        self.bins = nn.Sequential(
            nn.Linear(self.pool.out_channels + len(_BIN_SCALES), channels),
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
        self.one_hot = Constant(torch.eye(self.num_classes, device="cpu"))
        self.bin_scales = Constant(torch.tensor(_BIN_SCALES, device="cpu").view(-1, 1, 1, 1))
        self.view_scales = Constant(_VIEW_SCALES)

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

        Boxes are float32. A score is the geometric mean of the proposal's and this stage's.
        `points` `[P, 3]`, with their samples `point_batch`, show the surfaces; by default the
        finest level's centres do.
        """
        self._check_levels(levels)
        limits = (self.num_classes, levels[0].batch_size, levels[0].feats)
        check_proposals(proposals, *limits)
        if targets is not None:
            targets = checked_targets(targets, *limits)
        if not isinstance(proposals, CheckedProposals):
            _check_surface(points, point_batch, levels[0].batch_size)
        if points is None:
            points = centres_of(levels[0], self.voxel_size, self.point_range)
            point_batch = samples_of(levels[0])
        rois = proposals.boxes.detach().float()
        wider = rois + self.widening.value
        pooled = self.pool(levels, wider, proposals.batch)
        box_batch = None if point_batch is None else proposals.batch
        surfaces, view = F.roi_geometry(
            points, wider, self.pool.shape, point_batch=point_batch, box_batch=box_batch
        )
        kinds = self.one_hot.value.index_select(0, proposals.classes.long())
        summary = [view * self.view_scales.value, wider[:, 3:6] - _TYPICAL_SIDE, kinds]
        outputs = self._predict([*pooled, surfaces * self.bin_scales.value], summary)
        boxes, scores = F.decode_detections(
            outputs, rois, anchor_scores=proposals.scores, scale=_CODE_SCALE
        )
        refined = Detections(boxes, scores, proposals.classes, proposals.batch)
        if targets is None:
            return refined, {}
        return refined, self._losses(outputs, proposals._replace(boxes=rois), boxes, targets)

    def _predict(self, bins: list[Tensor], summary: list[Tensor]) -> Tensor:
        dtype = self.context.weight.dtype
        with _without_autocast(bins[0].device.type):
            hidden = self.bins(torch.cat(bins, 1).movedim(1, -1).to(dtype))
            return self.predict(hidden + self.context(torch.cat(summary, 1).to(dtype))).float()

    def _check_levels(self, levels: Sequence[SparseTensor]) -> None:
        if not isinstance(levels, Sequence) or not all(isinstance(x, SparseTensor) for x in levels):
            got = [type(x).__name__ for x in levels] if isinstance(levels, list) else type(levels)
            raise TypeError(f"levels must be a list of SparseTensors, got {got}")
        if (given := tuple(level.feats.shape[1] for level in levels)) != self.in_channels:
            raise ValueError(f"levels must have {self.in_channels} channels, got {given}")
        if len(set(samples := [level.batch_size for level in levels])) > 1:
            raise ValueError(f"levels must have one batch size, got {samples}")

    def _losses(
        self, outputs: Tensor, proposals: Detections, refined: Tensor, targets: BoxTargets
    ) -> dict[str, Tensor]:
        overlap, refined_overlap, truth = _match(proposals, refined, targets)
        rois = proposals.boxes
        local = along(axes_of(rois[:, 6]), truth[:, :3] - rois[:, :3])
        # A proposal that faces backwards is the same box, so it is not turned round.
        turn = (truth[:, 6:] - rois[:, 6:] + math.pi / 2) % math.pi - math.pi / 2
        own_frame = nn.functional.pad(rois[:, 3:6], (3, 1))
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


def _without_autocast(device_type: str) -> contextlib.AbstractContextManager[object]:
    """For small layers, whose casts take longer to launch than their products take to run."""
    if not torch.amp.is_autocast_available(device_type):
        return contextlib.nullcontext()
    return torch.autocast(device_type, enabled=False)


def _check_surface(points: Tensor | None, point_batch: Tensor | None, samples: int) -> None:
    if points is None:
        if point_batch is not None:
            raise ValueError("point_batch needs points")
        return
    check_tensor("points", points, ("P", 3))
    if point_batch is not None:
        check_tensor("point_batch", point_batch, (len(points),), INTEGERS)
        known = (point_batch >= 0) & (point_batch.long() < samples)
        require_all("point_batch", point_batch, known, f"from 0 to {samples - 1}")
    elif samples > 1:
        raise ValueError("the points of several samples need point_batch")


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
