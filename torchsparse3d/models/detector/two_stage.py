"""The whole detector."""

import copy
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..._checks import Length3, as_int, as_lengths, as_real, check_tensor
from ...engine.capture import capture
from ...nn import functional as F
from ...tensor import SparseTensor
from ..minkunet import scaled
from ..second import SecondBackbone
from .axes import along, axes_of
from .constant import Constant
from .detections import BoxTargets, CheckedProposals, Detections, checked_range, checked_targets
from .pooling import centres_of, samples_of
from .proposals import BevProposalHead, Predictions
from .refinement import RefinementHead

KITTI_RANGE = (0, -40, -3, 70.4, 40, 1)
KITTI_ANCHORS = ((-1.0, 3.9, 1.6, 1.56), (-0.9, 0.8, 0.6, 1.73), (-0.9, 1.76, 0.6, 1.73))
_BEV_STRIDE = 8
_POOLED = slice(2, 4)  # the levels at strides 4 and 8
FEWEST_LAYERS = 24  # with fewer, the backbone's four steps down in z would leave none


class TwoStageDetector(nn.Module):
    """From raw points to rotated boxes. The defaults suit KITTI's Car, Pedestrian and Cyclist.

    Points are voxelized for a `SecondBackbone`. A `BevProposalHead` and rotated NMS make proposals,
    which a `RefinementHead` corrects and scores from the sparse features in each.

    Args:
        in_channels: the columns of the points: x, y, z and any others.
        anchors: for each class, a typical (z, dx, dy, dz).
        point_range, voxel_size: as for `F.voxelize`. The backbone's strides need one more layer
            of voxels on top, and the points in that layer are used too.
        width: scales every channel count.
        pooling: "aware" or "grid".
        proposals: the most that a sample hands to the second stage.
        score_threshold: detections score above this.
        nms_threshold: the largest BEV IoU of two detections.
    """

    def __init__(
        self,
        in_channels: int = 4,
        *,
        anchors: Sequence[Sequence[float]] = KITTI_ANCHORS,
        point_range: Sequence[float] = KITTI_RANGE,
        voxel_size: Length3 = (0.05, 0.05, 0.1),
        width: float = 1.0,
        pooling: str = "aware",
        proposals: int = 100,
        score_threshold: float = 0.1,
        nms_threshold: float = 0.1,
    ) -> None:
        super().__init__()
        self.in_channels = as_int("in_channels", in_channels, 3)
        self.voxel_size = as_lengths("voxel_size", voxel_size)
        self.point_range = checked_range(point_range, self.voxel_size)
        self.proposals = as_int("proposals", proposals)
        self.score_threshold = as_real("score_threshold", score_threshold, 0, 1)
        self.nms_threshold = as_real("nms_threshold", nms_threshold, 0, 1)
        layers = math.ceil((self.point_range[5] - self.point_range[2]) / self.voxel_size[2] - 1e-4)
        if layers < FEWEST_LAYERS:
            raise ValueError(
                f"point_range must be at least {FEWEST_LAYERS} voxels high, got {layers}"
            )
        self._grid_range = (*self.point_range[:5], self.point_range[5] + self.voxel_size[2])

        self.backbone = SecondBackbone(in_channels + 4, width)
        for layer in self.backbone.modules():
            if isinstance(layer, nn.BatchNorm1d):
                layer.momentum = 0.1  # at SECOND's 0.01, a short run ends with stale statistics
        bev_channels, roi_channels = scaled((128, 32), width)
        self.proposal_head = BevProposalHead(
            self.backbone.out_channels[-1] * ((layers - 8) // 16),
            anchors,
            self.point_range[:2],
            [_BEV_STRIDE * size for size in self.voxel_size[:2]],
            bev_channels,
        )
        self.refinement_head = RefinementHead(
            self.backbone.out_channels[_POOLED],
            len(anchors),
            self.voxel_size,
            self._grid_range,
            pooling=pooling,
            channels=roi_channels,
        )
        spread = [0.06, 0.08, 0.05, 0.06, 0.05, 0.05, 0.08]  # shares of the size, and radians
        self.jitter = Constant(spread)
        self.scales = Constant(
            [*[1 / self.voxel_size[0]] * 3, 1 / 40, 1 / 40, *[1] * (in_channels - 1)]
        )
        self.one = Constant(1)
        self._replay: Any = None

    def forward(
        self,
        points: Tensor,
        batch: Tensor | None = None,
        batch_size: int | None = None,
        *,
        targets: BoxTargets | None = None,
        refine: bool = True,
    ) -> Detections | dict[str, Tensor]:
        """The detections, best first; with `targets`, the named losses, which are to be summed.

        `points` is `[P, in_channels]` and `batch` `[P]` is each one's sample. Points that are out
        of range or not finite are left out. `refine=False` skips the second stage.
        """
        means = self._voxel_means(points, batch, batch_size)
        if targets is not None:
            classes = self.proposal_head.num_classes
            targets = checked_targets(targets, classes, means.batch_size, means.feats)
        levels, predicted = self._maps(means) if self._replay is None else self._replay(means)
        found, losses = self.proposal_head._propose(predicted, targets, 8 * self.proposals)
        if refine:
            found = found.select(self._survivors(found, 0.7 if targets is None else 0.8))
            if targets is not None and len(targets.boxes):
                extra = self._jittered(targets, means.batch_size * self.proposals // 2)
                found = Detections(*map(torch.cat, zip(found, extra)))
            surface = {"points": means.feats[:, :3], "point_batch": samples_of(means)}
            found, more = self.refinement_head(levels, CheckedProposals(*found), targets, **surface)
            losses |= more
        if targets is not None:
            return losses
        if means.batch_size > 1 or len(means.feats) == 0:
            # In a sample with no points the head sees only its own biases.
            scanned = found.scores.new_zeros(means.batch_size)
            scanned.index_fill_(0, means.coords[:, 0].long(), 1)
            found = found._replace(scores=found.scores * scanned[found.batch])
        found = found.select(self._survivors(found, self.nms_threshold))
        count = sum(score > self.score_threshold for score in found.scores.tolist())
        return Detections(*(field[:count] for field in found))

    def capture(
        self, examples: Iterable[Tensor | tuple[Any, ...]], *, headroom: float = 1.25
    ) -> "TwoStageDetector":
        """A detector on the same parameters, whose convolutions are replayed from CUDA graphs.

        Each example is typical `points`, or `(points, batch, batch_size)`. The rules are those of
        `torchsparse3d.capture`: a scan that does not fit runs eagerly, with a warning.
        """
        calls = [examples] if isinstance(examples, Tensor) else examples
        voxels = [self._voxel_means(*(c if isinstance(c, tuple) else (c,))) for c in calls]
        twin = copy.copy(self)
        # Not a child, or each parameter would have two names.
        vars(twin)["_replay"] = capture(_Maps(self), voxels, headroom=headroom)
        return twin

    def _maps(self, means: SparseTensor) -> tuple[Sequence[SparseTensor], Predictions]:
        levels = self.backbone(self._features(means))
        return levels[_POOLED], self.proposal_head._predict(F.to_bev(levels[-1]))

    def _survivors(self, found: Detections, overlap: float) -> Tensor:
        boxes, scores, _, batch = found
        return F.nms_bev(boxes, scores, overlap, groups=batch, max_keep=self.proposals)

    def _voxel_means(
        self, points: Tensor, batch: Tensor | None = None, batch_size: int | None = None
    ) -> SparseTensor:
        check_tensor("points", points, ("P", self.in_channels), (torch.float32, torch.float64))
        return F.voxelize(
            points[:, :3] + 0 * points.sum(1, keepdim=True),  # NaN, if any column is
            points.float(),
            self.voxel_size,
            batch=batch,
            batch_size=batch_size,
            point_range=self._grid_range,
        ).voxels

    def _features(self, x: SparseTensor) -> SparseTensor:
        """Offsets and small numbers, because bfloat16 rounds 60 m by up to 12 cm."""
        offsets = x.feats[:, :3] - centres_of(x, self.voxel_size, self._grid_range)
        columns = torch.cat([offsets, x.feats, self.one.value.expand(len(offsets), 1)], 1)
        dtype = self.proposal_head.score.weight.dtype
        return x.replace_feats((columns * self.scales.value).to(dtype))

    def _jittered(self, targets: BoxTargets, count: int) -> Detections:
        """Disturbed true boxes, so that the second stage learns before the first can propose."""
        rows = torch.randint(len(targets.boxes), (count,), device=targets.boxes.device)
        boxes = targets.boxes[rows]
        noise = torch.randn_like(boxes) * self.jitter.value * (0.3 + torch.rand_like(boxes[:, :1]))
        boxes[:, :3] += along(axes_of(boxes[:, 6]).mT, noise[:, :3] * boxes[:, 3:6])
        boxes[:, 3:6] *= noise[:, 3:6].exp()
        boxes[:, 6] += noise[:, 6]
        classes = targets.classes[rows].clamp(min=0)
        return Detections(boxes, torch.ones_like(boxes[:, 0]), classes, targets.batch[rows])


class _Maps(nn.Module):
    """The part of a detector whose work does not depend on what it finds."""

    def __init__(self, detector: TwoStageDetector) -> None:
        super().__init__()
        self.backbone, self.proposal_head = detector.backbone, detector.proposal_head
        self.scales, self.one = detector.scales, detector.one
        self.function = detector._maps
        self.training = False  # only its layers have modes

    def forward(self, means: SparseTensor) -> tuple[Sequence[SparseTensor], Predictions]:
        return self.function(means)
