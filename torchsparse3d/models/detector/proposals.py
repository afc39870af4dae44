"""The first stage: boxes from a bird's-eye feature map."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..._checks import as_int, check_tensor
from ...backend.detector import proposal_boxes
from ...nn import functional as F
from .constant import Constant
from .detections import BoxTargets, Detections, checked_targets

# A box is six residuals, then (cos, sin) of twice the heading and of the heading. The first pair
# fixes the box's axis even where front and back look alike; the second only chooses the front.
_CODE_WEIGHTS = (4, 4, 2, 2, 2, 2, 1, 1, 0.2, 0.2)
_PRIOR_SCORE = 0.01


def _layer(conv: nn.Conv2d | nn.ConvTranspose2d) -> list[nn.Module]:
    return [conv, nn.BatchNorm2d(conv.out_channels, eps=1e-3), nn.ReLU(inplace=True)]


def _layers(in_channels: int, channels: int, stride: int, count: int) -> list[nn.Module]:
    layers = _layer(nn.Conv2d(in_channels, channels, 3, stride, 1, bias=False))
    for _ in range(count - 1):
        layers += _layer(nn.Conv2d(channels, channels, 3, 1, 1, bias=False))
    return layers


class _BevNetwork(nn.Module):
    """`[B, C, X, Y]` to `[B, X, Y, channels]`, through two levels."""

    def __init__(self, in_channels: int, channels: int) -> None:
        super().__init__()
        self.fine = nn.Sequential(*_layers(in_channels, channels, 1, 2))
        up = nn.ConvTranspose2d(channels, channels, 2, 2, bias=False)
        self.coarse = nn.Sequential(*_layers(channels, channels, 2, 4), *_layer(up))
        self.merge = nn.Sequential(*_layers(channels, channels, 1, 1))

    def forward(self, bev: Tensor) -> Tensor:
        fine = self.fine(bev)
        coarse = self.coarse(fine)[:, :, : bev.shape[2], : bev.shape[3]]
        return self.merge(fine + coarse).permute(0, 2, 3, 1).contiguous()


class BevProposalHead(nn.Module):
    """A two-level 2D network that scores each cell and class, and fits a box at the best.

    The nine cells around an object's centre learn its box, and a score that falls with their
    distance from it. Boxes are computed only at the cells that need one.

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
        typical = torch.as_tensor(anchors, dtype=torch.float32)
        if typical.dim() != 2 or typical.shape[1] != 4 or not (typical[:, 1:] > 0).all():
            raise ValueError(f"anchors must be a (z, dx, dy, dz) for each class, got {anchors!r}")
        if len(origin) != 2 or len(cell_size) != 2 or not min(cell_size) > 0:
            raise ValueError(f"origin and cell_size must be (x, y), got {origin!r}, {cell_size!r}")
        self.in_channels, self.num_classes = as_int("in_channels", in_channels), len(typical)
        self.anchors, self.grid = Constant(typical), Constant([origin, cell_size])
        self.code_weights = Constant(_CODE_WEIGHTS)
        self.network = _BevNetwork(in_channels, as_int("channels", channels))
        self.score = nn.Linear(channels, self.num_classes)
        last = nn.Linear(2 * channels, self.num_classes * len(_CODE_WEIGHTS))
        self.box = nn.Sequential(nn.Linear(channels, 2 * channels), nn.ReLU(), last)
        nn.init.constant_(self.score.bias, math.log(_PRIOR_SCORE))
        nn.init.normal_(last.weight, std=1e-3)
        nn.init.zeros_(last.bias)

    def forward(
        self, bev: Tensor, targets: BoxTargets | None = None, *, candidates: int = 1024
    ) -> tuple[Detections, dict[str, Tensor]]:
        """Each sample's best `candidates` boxes, before NMS, and the losses on any targets."""
        check_tensor("bev", bev, ("B", self.in_channels, "X", "Y"))
        return self._propose(self.network(bev), targets, candidates)

    def _propose(
        self, feats: Tensor, targets: BoxTargets | None, candidates: int
    ) -> tuple[Detections, dict[str, Tensor]]:
        samples, width, depth, _ = feats.shape
        logits, losses = self.score(feats).float(), {}
        if targets is not None:
            targets = checked_targets(targets, self.num_classes, samples, feats)
            losses = self._losses(feats, logits, targets)
        with torch.no_grad():
            size = width * depth * self.num_classes
            count = min(as_int("candidates", candidates), size)
            best, slots = logits.flatten(1).topk(count, sorted=False)
            if samples > 1:
                slots += torch.arange(0, samples * size, size, device=feats.device)[:, None]
            slots = slots.flatten()
            codes = self._codes(feats, slots // self.num_classes)
        layout = (self.anchors.value, self.grid.value, (width, depth))
        return Detections(*proposal_boxes(codes, best.flatten(), slots, *layout)), losses

    def _codes(self, feats: Tensor, rows: Tensor) -> Tensor:
        return self.box(feats.flatten(0, 2).index_select(0, rows)).float()

    def _losses(self, feats: Tensor, logits: Tensor, targets: BoxTargets) -> dict[str, Tensor]:
        """Shapes depend on the number of targets alone, so nothing is read back."""
        _, width, depth, _ = logits.shape
        steps = torch.arange(-1, 2, device=feats.device)
        around = torch.cartesian_prod(steps, steps).repeat(len(targets.boxes), 1)
        boxes, classes, batch = (field.repeat_interleave(9, 0) for field in targets)
        origin, cell_size = self.grid.value
        position = (boxes[:, :2] - origin) / cell_size
        cells = position.floor().long() + around
        usable = (
            (classes >= 0) & (cells >= 0).all(1) & (cells[:, 0] < width) & (cells[:, 1] < depth)
        )
        nearness = (-(cells + 0.5 - position).square().sum(1) / 2).exp() * usable
        rows, classes = (
            ((batch * width + cells[:, 0]) * depth + cells[:, 1]) * usable,
            classes * usable,
        )
        slots = rows * self.num_classes + classes
        logits = logits.flatten()
        wanted = torch.zeros_like(logits).scatter_reduce_(0, slots, nearness, "amax")
        weights = nearness * (nearness == wanted[slots])  # a shared cell serves the nearer object
        total = weights.sum().clamp(min=1)

        # The quality focal loss (Li et al., 2020).
        entropy = nn.functional.binary_cross_entropy_with_logits(logits, wanted, reduction="none")
        score_loss = (entropy * (logits.sigmoid() - wanted).square()).sum() / total
        heading = boxes[:, 6:]
        angles = [(2 * heading).cos(), (2 * heading).sin(), heading.cos(), heading.sin()]
        anchors = torch.cat([origin + (cells + 0.5) * cell_size, self.anchors.value[classes]], 1)
        residuals = F.encode_boxes(boxes, nn.functional.pad(anchors, (0, 1)))[:, :6]
        codes = self._codes(feats, rows).unflatten(1, (self.num_classes, len(_CODE_WEIGHTS)))
        codes = codes.take_along_dim(classes[:, None, None], 1)[:, 0]
        errors = (codes - torch.cat([residuals, *angles], 1)).abs()
        box_loss = (errors * self.code_weights.value * weights[:, None]).sum() / total
        return {"proposal_score": 2 * score_loss, "proposal_box": box_loss}
