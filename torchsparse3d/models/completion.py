"""A sparse encoder and a generative decoder that complete a partial scan of an object."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .. import nn as spnn
from .._checks import as_int, check_fits_in_memory, check_same_device, check_tensor
from ..nn import functional as F
from ..nn.functional.points._clouds import as_clouds
from ..tensor import SparseTensor
from ._refinement import Refinement
from .minkunet import conv_block, scaled

__all__ = ["CompletionNet"]

# By the side of a level's grid.
_CHANNELS = {4: 192, 8: 128, 16: 96, 32: 48, 64: 32, 128: 16}
_COARSEST = 4
# The grid reaches this many of the scan's radii from the scan's centre.
_REACH = 1.5
# The far side of an object is uncertain, so a voxel survives on a low chance of being occupied.
_LEAST_CHANCE = 0.05
# Points go to voxels by this power of their chances; at 1, unlikely voxels make a haze.
_SHARPNESS = 1.5
# Refinement cannot take a stray point away, so it starts from the surer voxels.
_SEED_CHANCE, _SEED_SHARPNESS = 0.1, 2
# A level keeps at most this many voxels for each on a face of its grid.
_MOST_FACES = 4


class Completion(NamedTuple):
    points: Tensor  # [B, num_points, 3], in the scan's frame
    occupancy: tuple[SparseTensor, ...]  # the logits of each level before pruning, coarsest first
    center: Tensor  # [B, 1, 3]: the grid spans center - reach to center + reach
    reach: Tensor  # [B, 1, 1]

    def occupancy_loss(self, complete: Tensor) -> Tensor:
        """The cross-entropy that teaches the pruning, given the true shapes `[B, M, 3]`."""
        check_tensor("complete", complete, (len(self.points), "M", 3))
        check_same_device(points=self.points, complete=complete)
        positions = ((complete - self.center) / self.reach).flatten(0, 1)
        batch = _batch_column(len(complete), complete.shape[1], complete.device)
        losses = []
        for logits in self.occupancy:
            assert logits.spatial_shape is not None
            side = logits.spatial_shape[0]
            cells = ((positions + 1) * (side / 2)).nan_to_num(-1).floor().clamp(-1, side)
            rows = F.lookup(logits, torch.cat([batch[:, None], cells.long()], 1))
            scores = logits.feats[:, 0].float()
            occupied = scores.new_zeros(len(scores) + 1).index_fill(0, rows + 1, 1)[1:]
            losses.append(nn.functional.binary_cross_entropy_with_logits(scores, occupied))
        return torch.stack(losses).mean()


class _DecoderStage(nn.Module):
    """Splits each voxel in eight, adds the encoder's voxels, and keeps those that seem occupied."""

    def __init__(self, in_channels: int, channels: int) -> None:
        super().__init__()
        up = spnn.Conv3d(in_channels, channels, 2, 2, transposed=True, generative=True)
        self.up = spnn.Sequential(*conv_block(up))
        self.block = spnn.ResidualBlock(channels, channels)
        self.occupancy = spnn.Linear(channels, 1)

    def forward(self, x: SparseTensor, skip: SparseTensor) -> tuple[SparseTensor, SparseTensor]:
        x = self.block(self.up(x) + skip)
        return x, self.occupancy(x)


class CompletionNet(nn.Module):
    """Completes partial scans `[B, N, 3]` of any position and scale, with optional `lengths`.

    Non-finite points are ignored. The result has `.points`, `[B, num_points, 3]`, for chamfer and
    EMD losses, and `.occupancy_loss(complete)`, which training must add to them.

    Args:
        num_points: it can be changed after training.
        resolution: voxels along a side of the finest grid: 16, 32, 64 or 128.
        width: scales every channel count.
        refine: rounds that move the points onto the surface and space them evenly. With 0, each
            voxel spreads its points into a patch, which is quicker and much rougher.
    """

    def __init__(
        self, num_points: int = 16384, *, resolution: int = 64, width: float = 1.0, refine: int = 0
    ) -> None:
        super().__init__()
        self.num_points = as_int("num_points", num_points)
        self.resolution = as_int("resolution", resolution)
        if resolution not in (16, 32, 64, 128):
            raise ValueError(f"resolution must be 16, 32, 64 or 128, got {resolution}")
        widths = tuple(count for side, count in _CHANNELS.items() if side <= resolution)
        channels = scaled(widths, width)
        coarse, fine = channels[0], channels[-1]
        self.embed = nn.Sequential(nn.Linear(6, fine), nn.ReLU(), nn.Linear(fine, fine))
        self.stem = spnn.Sequential(*conv_block(spnn.Conv3d(fine, fine)))
        self.encoder = nn.ModuleList(
            spnn.Sequential(
                *conv_block(spnn.Conv3d(before, after, 2, 2)),
                *conv_block(spnn.Conv3d(after, after)),
            )
            for before, after in zip(channels[::-1], channels[-2::-1])
        )
        self.places = nn.Parameter(0.1 * torch.randn(_COARSEST**3, coarse))
        self.summary = nn.Linear(coarse, coarse)
        self.middle = spnn.Sequential(*(spnn.ResidualBlock(coarse, coarse) for _ in range(2)))
        self.decoder = nn.ModuleList(map(_DecoderStage, channels, channels[1:]))
        if as_int("refine", refine, 0):
            self.refinement = Refinement(fine, 2 * fine, refine)
        else:
            self.patch = nn.Linear(2, fine)
            self.offset = nn.Sequential(nn.Linear(fine, fine), nn.ReLU(), nn.Linear(fine, 3))

    def forward(
        self, partial: Tensor, lengths: Tensor | None = None, *, refined: int | None = None
    ) -> Completion:
        """With `refined`, only the first so many clouds are refined, which makes training quick."""
        check_tensor("partial", partial, ("B", "N", 3))
        clouds = as_clouds("partial", partial, lengths, "lengths")
        usable = clouds.mask() & clouds.points.isfinite().all(2)
        if not len(partial) or not usable.any(1).all():
            raise ValueError("partial must hold at least one cloud, and each a finite point")
        center, reach = _frame(clouds.points.detach(), usable)

        scan = (clouds.points - center) / reach
        x = self.stem(self._voxels(scan, usable))
        size_in_bytes = len(partial) * self.num_points * 4 * x.feats.shape[1]
        check_fits_in_memory(f"num_points={self.num_points}", size_in_bytes, partial.device)
        skips = []
        for stage in self.encoder:
            skips.append(x)
            x = stage(x)
        x = self.middle(self._filled(x))
        occupancy = []
        for stage in self.decoder:
            x, logits = stage(x, skips.pop())
            occupancy.append(logits)
            chances = logits.feats.detach()[:, 0].float().sigmoid().nan_to_num(0)
            keep = _survivors(logits, chances)
            if skips:
                x = F.prune(x, keep)
        if not hasattr(self, "refinement"):
            cells = self._patches(x, self._dealt(x, chances**_SHARPNESS, keep))
        else:
            weights = (chances - _SEED_CHANCE).clamp(min=0) ** _SEED_SHARPNESS
            seeds = self._seeds(x, self._dealt(x, weights, keep))
            scan = (scan.detach().masked_fill(~usable[..., None], math.nan) + 1) * (
                self.resolution / 2
            )
            count = len(seeds) if refined is None else as_int("refined", refined)
            moved = self.refinement(x, seeds[:count], scan[:count].to(seeds.dtype))
            cells = torch.cat([moved, seeds[count:]])
        positions = cells * (2 / self.resolution) - 1
        return Completion(center + reach * positions, tuple(occupancy), center, reach)

    def _voxels(self, positions: Tensor, usable: Tensor) -> SparseTensor:
        """The mean embedding of each voxel's points. Positions run from -1 to 1."""
        count, size, _ = positions.shape
        points = positions.masked_fill(~usable[..., None], -2).flatten(0, 1)
        cells = (points + 1) * (self.resolution / 2)
        voxels, rows = F.voxelize(
            cells.detach(),
            cells.new_ones(len(cells), 1),
            1,
            batch=_batch_column(count, size, points.device),
            batch_size=count,
            point_range=(0, 0, 0, *[self.resolution] * 3),
            reduce="sum",
        )
        feats = self.embed(torch.cat([2 * points, 2 * cells.frac() - 1], 1).to(self.places.dtype))
        return voxels.replace_feats(F.spvoxelize(feats, rows, voxels.feats[:, 0].long()))

    def _filled(self, x: SparseTensor) -> SparseTensor:
        """Every voxel of the coarsest grid, told its place and a summary of its whole scan."""
        axes = (torch.arange(size, device=x.device) for size in (x.batch_size, *[_COARSEST] * 3))
        feats = self.summary(F.global_max_pool(x))[:, None] + self.places
        grid = SparseTensor(
            feats.flatten(0, 1).to(x.dtype),
            torch.cartesian_prod(*axes),
            x.stride,
            spatial_shape=_COARSEST,
            batch_size=x.batch_size,
        )
        return grid + x

    def _dealt(self, x: SparseTensor, weights: Tensor, keep: Tensor) -> Tensor:
        """`[B * num_points]`, sorted: each point's voxel, in proportion to the weights."""
        shares = ((4096 * weights).long() + 1) * keep
        edges = nn.functional.pad(shares.cumsum(0), (1, 0))
        bounds = edges[_sample_starts(x)]
        slots = torch.arange(self.num_points, device=x.device)
        marks = bounds[:-1, None] + bounds.diff()[:, None] * slots // self.num_points
        return torch.searchsorted(edges, marks.flatten(), right=True) - 1

    def _seeds(self, x: SparseTensor, rows: Tensor) -> Tensor:
        """Any run of the R3 sequence fills a voxel evenly, and no two voxels get the same run."""
        dtype = torch.promote_types(self.places.dtype, torch.float32)
        slots = torch.arange(self.num_points, device=x.device, dtype=torch.float64)
        within = torch.stack([(0.5 + slots * 1.2207440846**-n).frac() for n in (1, 2, 3)], 1)
        return x.coords[rows, 1:].view(x.batch_size, -1, 3) + within.to(dtype)

    def _patches(self, x: SparseTensor, rows: Tensor) -> Tensor:
        copy = torch.arange(len(rows), device=x.device) - torch.searchsorted(rows, rows)
        # The R2 sequence covers the unit square evenly, however many copies there are.
        code = torch.stack([(0.5 + copy * step).frac() for step in (0.7548777, 0.5698403)], 1)
        feats = x.feats.index_select(0, rows) + self.patch((4 * code - 2).to(self.places.dtype))
        cells = x.coords[rows, 1:] + 0.5 + self.offset(feats).to(self.places.dtype)
        return cells.view(x.batch_size, self.num_points, 3)


def _batch_column(count: int, size: int, device: torch.device) -> Tensor:
    return torch.arange(count, device=device)[:, None].expand(count, size).flatten()


def _frame(points: Tensor, usable: Tensor) -> tuple[Tensor, Tensor]:
    """The grid's centre and half side, from the scan alone."""
    low = points.masked_fill(~usable[..., None], math.inf).amin(1, keepdim=True)
    high = points.masked_fill(~usable[..., None], -math.inf).amax(1, keepdim=True)
    center = low / 2 + high / 2
    radius = (points - center).norm(dim=2).masked_fill(~usable, 0).amax(1)[:, None, None]
    return center, _REACH * torch.where(radius > 0, radius, 1)


def _sample_starts(x: SparseTensor) -> Tensor:
    """`[B + 1]`: where each sample's rows start. The decoder's voxels are sorted."""
    samples = torch.arange(x.batch_size + 1, device=x.device, dtype=torch.int32)
    return torch.searchsorted(x.coords[:, 0].contiguous(), samples)


def _survivors(x: SparseTensor, chances: Tensor) -> Tensor:
    """The likely voxels: at least one a sample, and few enough to bound an untrained network."""
    assert x.spatial_shape is not None
    batch = x.coords[:, 0].long()
    order = (2 * batch - chances.double()).argsort(stable=True)
    ranks = torch.arange(len(batch), device=x.device) - _sample_starts(x)[batch]
    ranks = torch.empty_like(ranks).scatter(0, order, ranks)
    most = _MOST_FACES * x.spatial_shape[0] ** 2
    return (ranks == 0) | ((ranks < most) & (chances > _LEAST_CHANCE))
