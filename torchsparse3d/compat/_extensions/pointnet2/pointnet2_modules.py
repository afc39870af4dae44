"""`pointnet2_ops.pointnet2_modules`: PointNet++'s layers, with the peer's state-dict keys."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from ....nn import functional as F
from .pointnet2_utils import GroupAll, QueryAndGroup, furthest_point_sample

__all__ = ["PointnetFPModule", "PointnetSAModule", "PointnetSAModuleMSG", "build_shared_mlp"]


def build_shared_mlp(mlp_spec: Sequence[int], bn: bool = True) -> nn.Sequential:
    mlp = nn.Sequential()
    for before, after in pairwise(mlp_spec):
        norm = [nn.BatchNorm2d(after)] if bn else []
        mlp.extend([nn.Conv2d(before, after, 1, bias=not bn), *norm, nn.ReLU(inplace=True)])
    return mlp


class PointnetSAModuleMSG(nn.Module):
    """Set abstraction at several radii. Without `npoint`, over the whole cloud."""

    def __init__(
        self,
        npoint: int | None,
        radii: Sequence[float],
        nsamples: Sequence[int],
        mlps: Sequence[Sequence[int]],
        bn: bool = True,
        use_xyz: bool = True,
    ) -> None:
        super().__init__()
        self.npoint = npoint
        self.groupers = nn.ModuleList(
            GroupAll(use_xyz) if npoint is None else QueryAndGroup(radius, nsample, use_xyz)
            for radius, nsample, _ in zip(radii, nsamples, mlps, strict=True)
        )
        self.mlps = nn.ModuleList(
            build_shared_mlp([first + 3 * use_xyz, *others], bn) for first, *others in mlps
        )

    def forward(self, xyz: Tensor, features: Tensor | None) -> tuple[Tensor | None, Tensor]:
        centres = None
        if self.npoint is not None:
            centres = F.gather_points(xyz, furthest_point_sample(xyz, self.npoint))
        scales = zip(self.groupers, self.mlps)
        pooled = [mlp(group(xyz, centres, features)).max(3).values for group, mlp in scales]
        return centres, torch.cat(pooled, 1)


class PointnetSAModule(PointnetSAModuleMSG):
    """Set abstraction at one radius."""

    def __init__(
        self,
        mlp: Sequence[int],
        npoint: int | None = None,
        radius: float = 0.0,
        nsample: int = 0,
        bn: bool = True,
        use_xyz: bool = True,
    ) -> None:
        super().__init__(npoint, [radius], [nsample], [mlp], bn, use_xyz)


class PointnetFPModule(nn.Module):
    """Feature propagation from the `known` points to the `unknown` ones."""

    def __init__(self, mlp: Sequence[int], bn: bool = True) -> None:
        super().__init__()
        self.mlp = build_shared_mlp(mlp, bn)

    def forward(
        self,
        unknown: Tensor,
        known: Tensor | None,
        unknow_feats: Tensor | None,
        known_feats: Tensor,
    ) -> Tensor:
        if known is None:
            spread = known_feats.expand(-1, -1, unknown.shape[1])
        else:
            spread = F.three_interpolate(unknown, known, known_feats.mT).mT
        joined = spread if unknow_feats is None else torch.cat([spread, unknow_feats], 1)
        return self.mlp(joined[..., None].contiguous())[..., 0]
