"""The tensors and settings of a module that a graph bakes in."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..backend.conv import convolutions_use_tf32


class ModuleState:
    def __init__(self, module: nn.Module) -> None:
        self._layers = list(module.modules())
        self._norms = [m for m in self._layers if isinstance(m, nn.modules.batchnorm._BatchNorm)]
        self._dropouts = [m for m in self._layers if isinstance(m, nn.Dropout)]
        self._children = [(m._modules, dict(m._modules)) for m in self._layers if m._modules]
        self._parameter_slots = _slots([layer._parameters for layer in self._layers])
        self._buffer_slots = _slots([layer._buffers for layer in self._layers])

    def has_same_layers(self) -> bool:
        return all([now == then for now, then in self._children])  # noqa: C419

    def parameters(self) -> list[Tensor]:
        return [holder[name] for holder, name in self._parameter_slots]

    def buffers(self) -> list[Tensor]:
        return [holder[name] for holder, name in self._buffer_slots]

    def is_training(self) -> bool:
        return any(layer.training for layer in self._layers)

    def signature(self, parameters: list[Tensor], feats: Tensor) -> list[Any]:
        """Equal for two calls if one graph serves both."""
        return [
            feats.dtype,
            torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
            feats.dtype == torch.float32 and convolutions_use_tf32(),
            torch.is_grad_enabled() and [tensor.requires_grad for tensor in (feats, *parameters)],
            [layer.training for layer in self._layers],
            [norm.momentum for norm in self._norms],
            [dropout.p for dropout in self._dropouts],
            list(map(Tensor.data_ptr, parameters + self.buffers())),
        ]

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[list[Tensor]]:
        """Swaps in new leaves on the parameters' memory, then puts back every trace of the runs.

        The real parameters' hooks and gradient accumulators belong to the user's streams.
        """
        originals, buffers = self.parameters(), self.buffers()
        values = [buffer.clone() for buffer in buffers]
        leaves = [nn.Parameter(p.detach(), p.requires_grad) for p in originals]
        _fill(self._parameter_slots, leaves)
        try:
            with torch.random.fork_rng([torch.cuda.current_device()]):
                yield list(leaves)
            if any(now is not then for now, then in zip(self.buffers(), buffers)):
                raise RuntimeError(
                    "a module that assigns new tensors to its buffers cannot be captured"
                )
        finally:
            _fill(self._parameter_slots, originals)
            _fill(self._buffer_slots, buffers)
            copy_all(buffers, values)


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """One launch for each dtype."""
    for dtype in {target.dtype for target in targets}:
        pairs = [(t.data, s) for t, s in zip(targets, sources) if t.dtype == dtype]
        torch._foreach_copy_([t for t, _ in pairs], [s for _, s in pairs])


def _slots(holders: list[dict[str, Any]]) -> list[tuple[dict[str, Any], str]]:
    return [(holder, name) for holder in holders for name in holder if holder[name] is not None]


def _fill(slots: list[tuple[dict[str, Any], str]], tensors: list[Any]) -> None:
    for (holder, name), tensor in zip(slots, tensors):
        holder[name] = tensor
