"""The layers that every version has alike."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from ...nn.functional import group_norm
from ...nn.modules.norm import record_or_normalize
from .functions import global_avg_pool, global_max_pool, samples_of, spcrop
from .tensors import AnyTensor, TensorBase, checked_input, fapply

__all__ = [
    "BatchNorm",
    "GlobalAvgPool",
    "GlobalMaxPool",
    "GroupNorm",
    "InstanceNorm",
    "LeakyReLU",
    "ReLU",
    "SiLU",
    "SparseCrop",
]


class _OnFeatures(nn.Module):
    def forward(self, input: Any) -> Any:
        return fapply(input, super().forward)


class ReLU(_OnFeatures, nn.ReLU):
    pass


class LeakyReLU(_OnFeatures, nn.LeakyReLU):
    pass


class SiLU(_OnFeatures, nn.SiLU):
    pass


class InstanceNorm(_OnFeatures, nn.InstanceNorm1d):
    """As in torchsparse, torch's layer gets `[N, C]`, so it normalises each row on its own."""


class BatchNorm(nn.BatchNorm1d):
    def forward(self, input: Any) -> Any:
        x = checked_input(input, TensorBase)
        return x._with(record_or_normalize(self, x.feats))


class GroupNorm(nn.GroupNorm):
    """Normalises each sample on its own."""

    def forward(self, input: Any) -> Any:
        out = group_norm(samples_of(input), self.num_groups, self.weight, self.bias, self.eps)
        return input._with(out.feats)


class GlobalAvgPool(nn.Module):
    def forward(self, input: TensorBase) -> Tensor:
        return global_avg_pool(input)


class GlobalMaxPool(nn.Module):
    def forward(self, input: TensorBase) -> Tensor:
        return global_max_pool(input)


class SparseCrop(nn.Module):
    def __init__(
        self,
        coords_min: Sequence[int] | Tensor | None = None,
        coords_max: Sequence[int] | Tensor | None = None,
    ) -> None:
        super().__init__()
        self.coords_min = coords_min
        self.coords_max = coords_max

    def forward(self, input: AnyTensor) -> AnyTensor:
        return spcrop(input, self.coords_min, self.coords_max)
