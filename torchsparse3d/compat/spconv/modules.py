"""`spconv.pytorch.modules`: the container, and layers that take either kind of tensor."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from ..._eager import never_compiled
from ...nn.modules._hooks import has_global_hooks, is_watched
from ...nn.modules.norm import normalize
from ._base import SparseModule
from .conv import SparseConvolution, run_block, run_blocks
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


_NORMS = (nn.BatchNorm1d, SparseBatchNorm)
_RELUS = (nn.ReLU, SparseReLU)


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
        parts: list[Any] = []
        if has_global_hooks():
            parts += self._modules.values()
        else:
            _add_parts(self, parts)
        x, run = input, []
        for part in parts:
            is_block = type(part) is list
            is_whole = is_block and part[0] is not None and part[1] is not None
            if is_whole and not part[0].inverse and isinstance(x, SparseConvTensor):
                run.append(part)
                continue
            if run:
                x, run = run_blocks(run, x), []
            x = _call_block(part, x) if is_block else _call(part, x)
        return run_blocks(run, x) if run else x


def _add_parts(container: Any, parts: list[Any]) -> None:
    """A part is a layer to call, or a block: [convolution, norm, has a ReLU, that ReLU]."""
    block: Any = None  # the last part, while it can take more layers
    for layer in container._modules.values():
        kind = None if is_watched(layer) else type(layer)
        if kind in _NORMS:
            if block is None or block[1] is not None:
                parts.append(block := [None, None, False, None])
            block[1] = layer
        elif kind in _RELUS and block is not None:
            block[2], block[3], block = True, layer, None
        elif kind is SparseSequential:
            block = None
            _add_parts(layer, parts)
        elif getattr(kind, "forward", None) is SparseConvolution.forward and not layer.conv1x1:
            parts.append(block := [layer, None, False, None])
        else:
            block = None
            parts.append(layer)


def _call_block(block: list[Any], x: Any) -> Any:
    conv, norm, relu, activation = block
    if not isinstance(x, SparseConvTensor):
        for layer in (conv, norm, activation):
            x = x if layer is None else layer(x)
        return x
    if conv is None:
        return x._with(normalize(norm, x._features, None, None, relu))
    return run_block(conv, norm, relu, x)


def _call(layer: nn.Module, x: Any) -> Any:
    if is_spconv_module(layer) or not isinstance(x, SparseConvTensor):
        return layer(x)
    if x._features.shape[0] == 0 and not isinstance(layer, _NEVER_SKIPPED):
        return x
    return x.replace_feature(layer(x._features))
