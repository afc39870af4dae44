"""`spconv.pytorch.modules`: the container, and layers that take either kind of tensor."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from ..._eager import never_compiled
from ...nn.modules._hooks import is_plain
from ...nn.modules.norm import normalize
from ._base import SparseModule
from .conv import SparseConvolution, run_blocks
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
        layers = _flattened(self)
        x, position = input, 0
        while position < len(layers):
            layer = layers[position]
            if not isinstance(x, SparseConvTensor):
                x, position = layer(x), position + 1
                continue
            blocks, end = _find_blocks(layers, position)
            if blocks:
                x = run_blocks(blocks, x)
            elif _is_norm(layer):
                relu = end + 1 < len(layers) and _is_relu(layers[end + 1])
                x, end = x._with(normalize(layer, x._features, None, None, relu)), end + 1 + relu
            else:
                x, end = _call(layer, x), end + 1
            position = end
        return x


def _call(layer: nn.Module, x: SparseConvTensor) -> Any:
    if is_spconv_module(layer):
        return layer(x)
    if x._features.shape[0] == 0 and not isinstance(layer, _NEVER_SKIPPED):
        return x
    return x.replace_feature(layer(x._features))


def _flattened(container: Any) -> list[Any]:
    layers = []
    for layer in container._modules.values():
        if type(layer) is SparseSequential and is_plain(layer, SparseSequential):
            layers += _flattened(layer)
        else:
            layers.append(layer)
    return layers


def _is_norm(layer: nn.Module) -> bool:
    return is_plain(layer, nn.BatchNorm1d, SparseBatchNorm)


def _is_relu(layer: nn.Module) -> bool:
    return is_plain(layer, nn.ReLU, SparseReLU)


def _find_blocks(layers: list[Any], position: int) -> tuple[list[Any], int]:
    """Consecutive (convolution, norm, relu), and the position after them.

    A convolution without a norm stands alone, so that it does not keep the others from chaining.
    """
    blocks: list[Any] = []
    count = len(layers)
    while position < count:
        conv = layers[position]
        kind = type(conv)
        is_ours = getattr(kind, "forward", None) is SparseConvolution.forward
        if not is_ours or conv.conv1x1 or not is_plain(conv, kind):
            break
        end = position + 1
        norm = layers[end] if end < count and _is_norm(layers[end]) else None
        if norm is None and blocks:
            break
        end += norm is not None
        relu = end < count and _is_relu(layers[end])
        blocks.append((conv, norm, relu))
        position = end + relu
        if norm is None:
            break
    return blocks, position
