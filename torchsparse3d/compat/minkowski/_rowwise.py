"""The layers that act on each row alone. Each holds torch's, under the peer's attribute name."""

from typing import Any

import torch
from torch import nn

from ...engine.recorder import HELD_KINDS
from ...engine.shortcuts import recorded
from ...nn.modules.norm import apply_norm
from ._rows import Self
from ._windows import MinkowskiModuleBase

__all__ = [
    "MinkowskiAlphaDropout",
    "MinkowskiBatchNorm",
    "MinkowskiCELU",
    "MinkowskiDropout",
    "MinkowskiELU",
    "MinkowskiGELU",
    "MinkowskiHardshrink",
    "MinkowskiHardsigmoid",
    "MinkowskiHardswish",
    "MinkowskiHardtanh",
    "MinkowskiLeakyReLU",
    "MinkowskiLinear",
    "MinkowskiLogSigmoid",
    "MinkowskiLogSoftmax",
    "MinkowskiNonlinearityBase",
    "MinkowskiPReLU",
    "MinkowskiRReLU",
    "MinkowskiReLU",
    "MinkowskiReLU6",
    "MinkowskiSELU",
    "MinkowskiSiLU",
    "MinkowskiSigmoid",
    "MinkowskiSinusoidal",
    "MinkowskiSoftmax",
    "MinkowskiSoftmin",
    "MinkowskiSoftplus",
    "MinkowskiSoftshrink",
    "MinkowskiSoftsign",
    "MinkowskiSyncBatchNorm",
    "MinkowskiTanh",
    "MinkowskiTanhshrink",
    "MinkowskiThreshold",
]


class MinkowskiLinear(nn.Module):
    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__()
        self.linear = nn.Linear(in_features, out_features, bias)

    def forward(self, input: Self) -> Self:
        return input._with(self.linear(input.F))


class MinkowskiBatchNorm(nn.Module):
    """Takes the arguments of `BatchNorm1d`."""

    _NORM: type[nn.Module] = nn.BatchNorm1d

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self.bn = self._NORM(*args, **kwargs)

    def forward(self, input: Self) -> Self:
        norm: Any = self._modules["bn"]
        out = recorded(norm, input._F, HELD_KINDS)
        return input._with(apply_norm(norm, input._F) if out is None else out)


class MinkowskiSyncBatchNorm(MinkowskiBatchNorm):
    _NORM = nn.SyncBatchNorm

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module, process_group: Any = None) -> nn.Module:
        """Replaces every `MinkowskiBatchNorm`, keeping its parameters and statistics."""
        if isinstance(module, MinkowskiBatchNorm):
            synced = cls(1).train(module.training)
            synced.bn = nn.SyncBatchNorm.convert_sync_batchnorm(module.bn, process_group)
            return synced
        for name, child in module.named_children():
            module.add_module(name, cls.convert_sync_batchnorm(child, process_group))
        return module


class MinkowskiSinusoidal(MinkowskiModuleBase):
    def __init__(self, in_channel: int, out_channel: int) -> None:
        super().__init__()
        self.kernel, self.bias, self.coef = (
            nn.Parameter(torch.rand(rows, out_channel)) for rows in (in_channel, 1, 1)
        )

    def forward(self, input: Self) -> Self:
        return input._with(self.coef * torch.addmm(self.bias, input.F, self.kernel).sin())


class MinkowskiNonlinearityBase(MinkowskiModuleBase):
    """Takes the arguments of its `MODULE`."""

    MODULE: type[nn.Module]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self.module = self.MODULE(*args, **kwargs)

    def forward(self, input: Self) -> Self:
        layer: Any = self._modules["module"]
        out = recorded(layer, input._F, HELD_KINDS)
        return input._with(layer(input._F) if out is None else out)


def _holding(layer: type[nn.Module]) -> type[MinkowskiNonlinearityBase]:
    members = {"MODULE": layer, "__module__": __name__}
    return type(f"Minkowski{layer.__name__}", (MinkowskiNonlinearityBase,), members)


MinkowskiAlphaDropout = _holding(nn.AlphaDropout)
MinkowskiCELU = _holding(nn.CELU)
MinkowskiDropout = _holding(nn.Dropout)
MinkowskiELU = _holding(nn.ELU)
MinkowskiGELU = _holding(nn.GELU)
MinkowskiHardshrink = _holding(nn.Hardshrink)
MinkowskiHardsigmoid = _holding(nn.Hardsigmoid)
MinkowskiHardswish = _holding(nn.Hardswish)
MinkowskiHardtanh = _holding(nn.Hardtanh)
MinkowskiLeakyReLU = _holding(nn.LeakyReLU)
MinkowskiLogSigmoid = _holding(nn.LogSigmoid)
MinkowskiLogSoftmax = _holding(nn.LogSoftmax)
MinkowskiPReLU = _holding(nn.PReLU)
MinkowskiRReLU = _holding(nn.RReLU)
MinkowskiReLU = _holding(nn.ReLU)
MinkowskiReLU6 = _holding(nn.ReLU6)
MinkowskiSELU = _holding(nn.SELU)
MinkowskiSiLU = _holding(nn.SiLU)
MinkowskiSigmoid = _holding(nn.Sigmoid)
MinkowskiSoftmax = _holding(nn.Softmax)
MinkowskiSoftmin = _holding(nn.Softmin)
MinkowskiSoftplus = _holding(nn.Softplus)
MinkowskiSoftshrink = _holding(nn.Softshrink)
MinkowskiSoftsign = _holding(nn.Softsign)
MinkowskiTanh = _holding(nn.Tanh)
MinkowskiTanhshrink = _holding(nn.Tanhshrink)
MinkowskiThreshold = _holding(nn.Threshold)
