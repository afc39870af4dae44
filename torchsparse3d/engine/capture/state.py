"""The tensors and settings of a module that a graph bakes in."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..._torch import GLOBAL_HOOKS, BatchNormBase, DropoutBase, copy_each, kernel_settings

_TABLES = ("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks")
_SETTINGS = (int, float, str, tuple, type(None))

_Slots = list[tuple[dict[str, Any], str]]


class ModuleState:
    def __init__(self, module: nn.Module) -> None:
        self._layers = list(module.modules())
        attributes = [vars(layer) for layer in self._layers]
        self._tables = attributes + [own[name] for own in attributes for name in _TABLES]
        self._children = [(m._modules, dict(m._modules)) for m in self._layers if m._modules]
        # With those that hold None, since filling or emptying one changes what the module does.
        self._named_slots = _slots(
            [own[name] for own in attributes for name in _TABLES[:2]], object
        )
        self._parameter_slots = _slots([layer._parameters for layer in self._layers], Tensor)
        self._buffer_slots = _slots([layer._buffers for layer in self._layers], Tensor)
        self._loose_slots = _slots(attributes, Tensor)
        self._setting_slots = [s for s in _slots(attributes, _SETTINGS) if s[1][0] != "_"]
        self._outline = self._current_outline()

    def _current_outline(self) -> tuple[list[int], list[bool]]:
        absent = [holder.get(name) is None for holder, name in self._named_slots]
        return list(map(len, self._tables)), absent

    def is_current(self) -> bool:
        """Whether the module still has the same layers, hooks and names of tensors."""
        return self._current_outline() == self._outline and all(
            [now == then for now, then in self._children]  # noqa: C419
        )

    def parameters(self) -> list[Tensor]:
        return [holder[name] for holder, name in self._parameter_slots]

    def buffers(self) -> list[Tensor]:
        return [holder[name] for holder, name in self._buffer_slots]

    def loose_tensors(self) -> list[Any]:
        """Plain attributes that held a tensor."""
        return [holder.get(name) for holder, name in self._loose_slots]

    def is_training(self) -> bool:
        return any(layer.training for layer in self._layers)

    def signature(self, parameters: list[Tensor], inputs: tuple[Tensor, ...]) -> list[Any]:
        """Equal for two calls if one graph serves both."""
        return [
            [tensor.dtype for tensor in inputs],
            torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
            kernel_settings(),
            list(map(len, GLOBAL_HOOKS)),
            torch.is_grad_enabled() and [tensor.requires_grad for tensor in (*inputs, *parameters)],
            [holder.get(name) for holder, name in self._setting_slots],
            list(map(id, self.loose_tensors())),
            list(map(Tensor.data_ptr, parameters + self.buffers())),
        ]

    @contextlib.contextmanager
    def without_noise(self) -> Iterator[None]:
        """Dropout and batch norm in eval mode, so that two right passes agree closely."""
        active = [
            m for m in self._layers if isinstance(m, (DropoutBase, BatchNormBase)) and m.training
        ]
        for layer in active:
            layer.training = False
        try:
            yield
        finally:
            for layer in active:
                layer.training = True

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
        copy_each([t for t, _ in pairs], [s for _, s in pairs])


def _slots(holders: list[dict[str, Any]], kinds: Any) -> _Slots:
    return [(own, name) for own in holders for name in own if isinstance(own[name], kinds)]


def _fill(slots: _Slots, tensors: list[Any]) -> None:
    for (holder, name), tensor in zip(slots, tensors):
        holder[name] = tensor
