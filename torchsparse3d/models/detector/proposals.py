"""The first stage: boxes from a bird's-eye feature map."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from ... import nn as spnn
from ..._checks import as_int, check_tensor, require_all
from ...nn import functional as F
from .bev_network import BevNetwork
from .constant import Constant, kept
from .detections import BoxTargets, Detections, check_near_origin, checked_targets, finite_numbers

# A box is six residuals, then (cos, sin) of twice the heading and of the heading. The first pair
# fixes the box's axis even where front and back look alike; the second only chooses the front.
_CODE_WEIGHTS = (4, 4, 2, 2, 2, 2, 1, 1, 0.2, 0.2)
_PRIOR_SCORE = 0.01


class Predictions(NamedTuple):
    """A slot is one class at one cell of one sample; its number indexes these, flattened."""

    logits: Tensor  # [B, X, Y, classes]
    codes: Tensor  # [slots, 10]


class _Layout(NamedTuple):
    anchors: tuple[tuple[float, ...], ...]
    origin: tuple[float, ...]
    cell_size: tuple[float, ...]


@kept
def _anchor_of_each_slot(layout: _Layout, shape: tuple[int, ...], device: torch.device) -> Tensor:
    """`[X * Y * classes, 7]`, for one sample."""
    boxes = torch.zeros(*shape, 7, dtype=torch.float32)
    x, y = (
        low + size * (torch.arange(cells, dtype=torch.float64) + 0.5)
        for low, size, cells in zip(layout.origin, layout.cell_size, shape)
    )
    boxes[..., 0], boxes[..., 1] = x[:, None, None], y[:, None]
    boxes[..., 2:6] = torch.tensor(layout.anchors)
    return boxes.flatten(0, 2).to(device)


class BevProposalHead(nn.Module):
    """A two-level 2D network that scores each cell and class, and fits a box at the best.

    The nine cells around an object's centre learn its box, and a score that falls with their
    distance from it.

    Args:
        in_channels: of the map `[B, C, X, Y]`, as `F.to_bev` gives it.
        anchors: for each class, a typical (z, dx, dy, dz).
        origin: the map's low corner (x, y), in metres.
        cell_size: (x, y), in metres.
    """

    def __init__(
        self,
        in_channels: int,
        anchors: Sequence[Sequence[float]],
        origin: Sequence[float],
        cell_size: Sequence[float],
        channels: int = 128,
    ) -> None:
        super().__init__()
        typical = finite_numbers("anchors", anchors, (-1, 4), "a (z, dx, dy, dz) for each class")
        low = finite_numbers("origin", origin, (2,), "(x, y)")
        cell = finite_numbers("cell_size", cell_size, (2,), "(x, y)")
        require_all("anchors", typical, (typical[:, 1:] > 0).all(1), "of positive size")
        require_all("cell_size", cell, cell > 0, "positive")
        check_near_origin("origin", low.tolist(), cell.tolist())
        self.in_channels, self.num_classes = as_int("in_channels", in_channels), len(typical)
        rows = tuple(map(tuple, typical.tolist()))
        self._layout = _Layout(rows, tuple(low.tolist()), tuple(cell.tolist()))
        self.origin, self.cell_size = Constant(low), Constant(cell)
        self.code_weights = Constant(_CODE_WEIGHTS)
        self.network = BevNetwork(in_channels, as_int("channels", channels))
        pointwise = functools.partial(spnn.Conv3d, kernel_size=1, bias=True)
        self.score = pointwise(channels, self.num_classes)
        last = pointwise(2 * channels, self.num_classes * len(_CODE_WEIGHTS))
        self.box = spnn.Sequential(pointwise(channels, 2 * channels), spnn.ReLU(), last)
        nn.init.constant_(cast(Tensor, self.score.bias), math.log(_PRIOR_SCORE))
        nn.init.normal_(last.weight, std=1e-3)
        nn.init.zeros_(cast(Tensor, last.bias))

    def forward(
        self, bev: Tensor, targets: BoxTargets | None = None, *, candidates: int = 1024
    ) -> tuple[Detections, dict[str, Tensor]]:
        """Each sample's best `candidates` boxes, before NMS, and the losses on any targets."""
        check_tensor("bev", bev, ("B", self.in_channels, "X", "Y"))
        return self._propose(self._predict(bev), targets, candidates)

    def _predict(self, bev: Tensor) -> Predictions:
        cells = self.network(bev)
        logits = self.score(cells).feats.view(bev.shape[0], *bev.shape[2:], self.num_classes)
        return Predictions(logits, self.box(cells).feats.view(-1, len(_CODE_WEIGHTS)))

    def _propose(
        self, predicted: Predictions, targets: BoxTargets | None, candidates: int
    ) -> tuple[Detections, dict[str, Tensor]]:
        logits, codes = predicted
        samples, size = logits.shape[0], math.prod(logits.shape[1:])
        count = min(as_int("candidates", candidates), size)
        anchors, losses = _anchor_of_each_slot(self._layout, logits.shape[1:], logits.device), {}
        if targets is not None:
            targets = checked_targets(targets, self.num_classes, samples, logits)
            losses = self._losses(predicted, anchors, targets)
        # An overflowed cell scores 0, so it must not take a good one's place.
        ranks = logits.detach().flatten(1).nan_to_num(-math.inf, -math.inf, -math.inf)
        best, slots = ranks.topk(count, sorted=False)
        chosen = anchors.index_select(0, slots.flatten())
        if samples > 1:
            slots = slots + torch.arange(0, samples * size, size, device=slots.device)[:, None]
        slots = slots.flatten()
        outputs = torch.cat([codes.index_select(0, slots), best.view(-1, 1)], 1).float()
        boxes, scores = F.decode_detections(outputs, chosen)
        return Detections(boxes, scores, slots % self.num_classes, slots // size), losses

    def _losses(
        self, predicted: Predictions, anchors: Tensor, targets: BoxTargets
    ) -> dict[str, Tensor]:
        """Shapes depend on the number of targets alone, so nothing is read back."""
        logits, codes = predicted
        _, width, depth, _ = logits.shape
        steps = torch.arange(-1, 2, device=logits.device)
        around = torch.cartesian_prod(steps, steps).repeat(len(targets.boxes), 1)
        boxes, classes, batch = (field.repeat_interleave(9, 0) for field in targets)
        position = (boxes[:, :2] - self.origin.value) / self.cell_size.value
        cells = position.floor().long() + around
        usable = (
            (classes >= 0) & (cells >= 0).all(1) & (cells[:, 0] < width) & (cells[:, 1] < depth)
        )
        nearness = (-(cells - position + 0.5).square().sum(1) / 2).exp() * usable
        rows = (batch * width + cells[:, 0]) * depth + cells[:, 1]
        slots = (rows * self.num_classes + classes) * usable
        logits = logits.flatten().float()
        wanted = torch.zeros_like(logits).scatter_reduce_(0, slots, nearness, "amax")
        weights = nearness * (nearness == wanted[slots])  # a shared cell serves the nearer object
        total = weights.sum().clamp(min=1)

        # The quality focal loss (Li et al., 2020).
        entropy = nn.functional.binary_cross_entropy_with_logits(logits, wanted, reduction="none")
        score_loss = (entropy * (logits.sigmoid() - wanted).square()).sum() / total
        heading = boxes[:, 6:]
        angles = [(2 * heading).cos(), (2 * heading).sin(), heading.cos(), heading.sin()]
        residuals = F.encode_boxes(boxes, anchors[slots % len(anchors)])[:, :6]
        errors = (codes.index_select(0, slots).float() - torch.cat([residuals, *angles], 1)).abs()
        box_loss = (errors * self.code_weights.value * weights[:, None]).sum() / total
        return {"proposal_score": 2 * score_loss, "proposal_box": box_loss}
