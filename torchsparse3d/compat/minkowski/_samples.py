"""The layers that act on whole samples: global pools, broadcasts and instance norm."""

import enum

import torch
from torch import Tensor, nn

from ..._eager import never_compiled
from ...nn import functional as F
from ...tensor import on_voxels
from ._rows import FeatureRows, Self
from ._tensors import SparseTensor
from ._windows import MinkowskiModuleBase

__all__ = [
    "MinkowskiBroadcast",
    "MinkowskiBroadcastAddition",
    "MinkowskiBroadcastConcatenation",
    "MinkowskiBroadcastMultiplication",
    "MinkowskiGlobalAvgPooling",
    "MinkowskiGlobalMaxPooling",
    "MinkowskiGlobalPooling",
    "MinkowskiGlobalSumPooling",
    "MinkowskiInstanceNorm",
    "PoolingMode",
]

_MODES = [
    f"GLOBAL_{kind}_POOLING_{method}"
    for method in ("DEFAULT", "KERNEL", "PYTORCH_INDEX")
    for kind in ("SUM", "AVG", "MAX")
]
PoolingMode = enum.Enum("PoolingMode", _MODES, module=__name__)  # type: ignore[misc]


class MinkowskiGlobalPooling(MinkowskiModuleBase):
    """A row for each sample, in the order of the batch indices. By default, the mean."""

    _KIND = "AVG"

    def __init__(self, mode: enum.Enum | None = None) -> None:
        super().__init__()
        self.pooling_mode = mode or PoolingMode[f"GLOBAL_{self._KIND}_POOLING_DEFAULT"]

    @never_compiled
    def forward(self, input: FeatureRows) -> SparseTensor:
        key = input._manager.origin()
        links, mode = input._samples_in(key), self.pooling_mode.name
        links = links.averaging() if "AVG" in mode else links
        pooled = links.scatter_max(input.F) if "MAX" in mode else links.scatter(input.F)
        return SparseTensor(pooled, coordinate_map_key=key, coordinate_manager=input._manager)


class MinkowskiGlobalAvgPooling(MinkowskiGlobalPooling):
    pass


class MinkowskiGlobalMaxPooling(MinkowskiGlobalPooling):
    _KIND = "MAX"


class MinkowskiGlobalSumPooling(MinkowskiGlobalPooling):
    _KIND = "SUM"


class MinkowskiBroadcast(MinkowskiModuleBase):
    """Gives each row its sample's features from `input_glob`, a global pool's result."""

    @never_compiled
    def forward(self, input: Self, input_glob: SparseTensor) -> Self:
        if input_glob._manager is not input._manager or any(input_glob._level().stride):
            raise ValueError("input_glob must come from a global pool, with the input's manager")
        spread = input._samples_in(input_glob.coordinate_key).gather(input_glob.F)
        return input._with(self._joined(input.F, spread))

    def _joined(self, own: Tensor, spread: Tensor) -> Tensor:
        return spread


class MinkowskiBroadcastAddition(MinkowskiBroadcast):
    def _joined(self, own: Tensor, spread: Tensor) -> Tensor:
        return own + spread


class MinkowskiBroadcastMultiplication(MinkowskiBroadcast):
    def _joined(self, own: Tensor, spread: Tensor) -> Tensor:
        return own * spread


class MinkowskiBroadcastConcatenation(MinkowskiBroadcast):
    def _joined(self, own: Tensor, spread: Tensor) -> Tensor:
        return torch.cat([own, spread], 1)


class MinkowskiInstanceNorm(MinkowskiModuleBase):
    """`weight` and `bias` are `[1, C]`, and eps is 1e-8."""

    def __init__(self, num_features: int) -> None:
        super().__init__()
        self.num_features = num_features
        self.weight = nn.Parameter(torch.ones(1, num_features))
        self.bias = nn.Parameter(torch.zeros(1, num_features))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        nn.init.zeros_(self.bias)

    @never_compiled
    def forward(self, input: SparseTensor) -> SparseTensor:
        x = on_voxels(input.F, input._level().voxels)
        out = F.group_norm(x, self.num_features, self.weight[0], self.bias[0], eps=1e-8)
        return input._with(out.feats)
