"""`spconv.pytorch.modules`: the container, and layers that take either kind of tensor."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from ..._eager import never_compiled
from ..._pending import state
from ...engine.recorder import IDENTITY, NORM, RELU, SEQUENCE, Interface, Recorder, record_container
from ...nn.modules.norm import apply_norm
from ._base import SparseModule
from .conv import SparseConvolution, apply_layer
from .core import SparseConvTensor

__all__ = [
    "SparseBatchNorm",
    "SparseIdentity",
    "SparseModule",
    "SparseReLU",
    "SparseSequential",
    "SparseSyncBatchNorm",
    "assign_name_for_sparse_modules",
    "is_sparse_conv",
    "is_spconv_module",
]

# Without rows these still run: one sets the channel count, and other ranks wait for the other.
_NEVER_SKIPPED = (nn.Linear, nn.SyncBatchNorm)


class _EitherTensor(nn.Module):
    def forward(self, input: Any) -> Any:
        if isinstance(input, SparseConvTensor):
            return input.replace_feature(super().forward(input.features))
        return super().forward(input)


class SparseBatchNorm(_EitherTensor, nn.BatchNorm1d):
    pass


class SparseSyncBatchNorm(_EitherTensor, nn.SyncBatchNorm):
    pass


class SparseReLU(_EitherTensor, nn.ReLU):
    pass


class SparseIdentity(_EitherTensor, nn.Identity):
    pass


def is_spconv_module(module: nn.Module) -> bool:
    """Whether `SparseSequential` passes it the sparse tensor."""
    return isinstance(module, (SparseModule, SparseBatchNorm, SparseReLU))


def is_sparse_conv(module: nn.Module) -> bool:
    return isinstance(module, SparseConvolution)


def assign_name_for_sparse_modules(module: nn.Module) -> None:
    for name, layer in module.named_modules():
        if isinstance(layer, SparseModule):
            layer._sparse_unique_name = name


class SparseSequential(SparseModule):
    """Applies layers in turn: `SparseModule`s to the tensor, and any other to its features.

    It takes layers by position, in an ordered dict or by keyword. Runs of convolution,
    `BatchNorm1d` and `ReLU` are fused, across nested containers too; a layer that has a hook is
    called on its own.
    """

    def __init__(self, *args: Any, **kwargs: nn.Module) -> None:
        super().__init__()
        is_named = len(args) == 1 and isinstance(args[0], Mapping)
        for name, layer in args[0].items() if is_named else enumerate(args):
            self.add_module(str(name), layer)
        for name, layer in kwargs.items():
            if name in self._modules:
                raise ValueError(f"there is a layer named {name!r} already")
            self.add_module(name, layer)

    def add(self, module: nn.Module, name: str | None = None) -> None:
        if name is None:
            name = str(len(self))
            if name in self._modules:
                raise KeyError(f"there is a layer named {name!r} already")
        self.add_module(name, module)

    def __len__(self) -> int:
        return len(self._modules)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._modules.values())

    def __getitem__(self, idx: int) -> Any:
        return list(self._modules.values())[idx]

    @never_compiled
    def forward(self, input: Any) -> Any:
        if state.recorder or any(isinstance(layer, _FUSED) for layer in self._modules.values()):
            return record_container(_in_turn, self, input)
        return _in_turn(self, input, None)  # a recorder would only cost time


def _in_turn(container: nn.Module, x: Any, recorder: Recorder | None) -> Any:
    if recorder:
        return recorder.add_container(container, SEQUENCE, x, _INTERFACE)
    for layer in tuple(container._modules.values()):
        x = _call(layer, x)
    return x


def _split(x: Any) -> tuple[Tensor, SparseConvTensor, None] | None:
    return (x._features, x, None) if isinstance(x, SparseConvTensor) else None


def _apply(layer: Any, x: Any, recorder: Recorder) -> tuple[Any, bool]:
    if isinstance(x, SparseConvTensor) and recorder.may_skip(layer):
        if type(layer).forward is SparseConvolution.forward:
            return apply_layer(layer, x), True
        if type(layer) is nn.Identity:  # like any dense layer, it gives a new tensor
            return x._with(x._features), False
    return recorder.call_other(_call, layer, x), False


def _call(layer: Any, x: Any) -> Any:
    if is_spconv_module(layer) or not isinstance(x, SparseConvTensor):
        return layer(x)
    if type(layer) is nn.BatchNorm1d:
        return x._with(apply_norm(layer, x._features)) if x._features.shape[0] else x
    if not isinstance(layer, _NEVER_SKIPPED) and x._features.shape[0] == 0:
        return x
    return x.replace_feature(layer(x._features))


_FUSED = (SparseConvolution, nn.BatchNorm1d, SparseSequential)
_KINDS: dict[type, int] = {
    nn.BatchNorm1d: NORM,
    SparseBatchNorm: NORM,
    nn.ReLU: RELU,
    SparseReLU: RELU,
    SparseIdentity: IDENTITY,
    SparseSequential: SEQUENCE,
}
_INTERFACE = Interface(_KINDS, _split, lambda feats, x: x._with(feats), _apply)
