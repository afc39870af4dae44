"""The captured module: picks or makes the graphs for a call, or runs it eagerly."""

import math
import threading
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ..._eager import never_compiled
from ..._torch import is_nvidia
from ..._warn import warn
from ...tensor import SparseTensor, on_voxels, voxels_of
from .graphs import Graphs
from .state import ModuleState

_MOST_MODES = 4
_MANY_RECORDINGS = 12


def capture(
    module: nn.Module, examples: SparseTensor | Iterable[SparseTensor], *, headroom: float = 1.25
) -> nn.Module:
    """A module with the same call, parameters and autograd, replayed from CUDA graphs.

    Map building is part of the graph, and the voxel count may differ from call to call. Results
    have their true row count and outlive the next call. An input that does not fit changes no
    state and runs eagerly, with a warning. On other devices the module simply runs.

    Args:
        module: takes one SparseTensor, and returns tensors and SparseTensors, which may be in
            tuples, lists and dicts.
        examples: typical inputs, of one stride, spatial shape and batch size.
        headroom: each level holds this many times the most voxels that an example gives it.

    The current mode (training, gradients, autocast) is captured now, and others at their first
    call. That raises `RuntimeError` if an op of the module reads across padding rows.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, got {type(module).__name__}")
    if not 1 <= headroom < math.inf:
        raise ValueError(f"headroom must be at least 1, got {headroom}")
    listed = [examples] if isinstance(examples, SparseTensor) else list(examples)
    if not listed:
        raise ValueError("examples must hold at least one SparseTensor")
    kept = []
    for position, example in enumerate(listed):
        voxels = voxels_of(example, f"examples[{position}]")
        own = voxels.with_storage(voxels.sites.coords, voxels.device, None)
        with torch.inference_mode(False):  # a later mode may want its gradient
            kept.append(on_voxels(example.feats.detach().clone(), own))
        if _layout(kept[-1]) != _layout(kept[0]):
            raise ValueError(
                "examples must agree in channels, stride, spatial_shape and device, but "
                f"examples[{position}] has {_layout(kept[-1])} and the first {_layout(kept[0])}"
            )
    captured = Captured(module, kept, headroom)
    if is_nvidia(kept[0].feats):
        captured._record(kept[0])
    return captured


class Captured(nn.Module):
    def __init__(self, module: nn.Module, examples: list[SparseTensor], headroom: float) -> None:
        super().__init__()
        # Sharing the module's own tables, instead of holding it as a child, keeps its keys.
        shared = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set")
        self.__dict__.update({name: module.__dict__[name] for name in shared}, _module=module)
        self.training = module.training
        self._examples = examples
        self._headroom = headroom
        self.register_load_state_dict_post_hook(_run_inner_post_hooks)
        self._forget_graphs()

    def _forget_graphs(self) -> None:
        self._state = ModuleState(self._module)
        self._modes: list[tuple[list[Any], Graphs]] = []
        self._latest: Graphs | None = None
        self._recordings = 0
        self._lock = threading.Lock()

    @never_compiled
    def forward(self, x: SparseTensor) -> Any:
        voxels_of(x)
        if not is_nvidia(x._feats):
            return self._module(x)
        if _layout(x) != _layout(self._examples[0]):
            return self._eagerly(
                x, "its channels, stride, spatial_shape or device are not the examples'"
            )
        with self._lock:
            # The launch comes first, so that the GPU works while the module's state is checked.
            started = self._latest
            if (
                started
                and started.can_start_on_a_guess(x, self._module.training)
                and started.fits(x)
            ):
                started.start(x)
            else:
                started = None
            if not self._state.is_current():
                self._state, self._modes = ModuleState(self._module), []
            parameters = self._state.parameters()
            signature = self._signature(x, parameters)
            graphs = next((graphs for known, graphs in self._modes if known == signature), None)
            if started and started is not graphs:
                started.undo()
            self._latest = graphs = graphs or self._record(x)
            if graphs is None:
                return self._eagerly(x, "no example has its batch size")
            if graphs.is_busy():
                return self._eagerly(x, "the call before it still awaits its backward pass")
            if graphs.fits(x):
                if graphs is not started:
                    graphs.start(x)
                if (counts := graphs.finish(x)) is not None:
                    return graphs.result(counts, x, parameters)
        return self._eagerly(
            x, "it has more voxels at some level, or other samples, than the examples allow"
        )

    def _eagerly(self, x: SparseTensor, reason: str) -> Any:
        out = self._module(x)  # first, because invalid coordinates should raise and not warn
        warn(f"a call of a captured module ran eagerly: {reason}")
        return out

    def _samples(self, x: SparseTensor) -> int:
        # Where x has not stated its batch size, the replay checks this guess.
        samples = x._voxels.known_batch_size
        return self._examples[0].batch_size if samples is None else samples

    def _signature(self, x: SparseTensor, parameters: list[Tensor]) -> list[Any]:
        return [self._samples(x), *self._state.signature(parameters, x._feats)]

    def _record(self, x: SparseTensor) -> Graphs | None:
        examples = [e.to(x.dtype) for e in self._examples if e.batch_size == self._samples(x)]
        if not examples:
            return None
        del self._modes[_MOST_MODES - 1 :]
        input_grad = torch.is_grad_enabled() and x._feats.requires_grad
        with torch.cuda.device(x.device):
            graphs = Graphs(self._module, self._state, examples, self._headroom, input_grad)
        # Taken afterwards, because the module's own code may have set attributes.
        self._modes.insert(0, (self._signature(x, self._state.parameters()), graphs))
        self._recordings += 1
        if self._recordings == _MANY_RECORDINGS:
            warn(
                "a captured module keeps being recorded again, which is slow: one of its "
                "attributes keeps changing. Hold that value in a buffer, and change it in place",
            )
        return graphs

    def train(self, mode: bool = True) -> "Captured":
        self._module.train(mode)
        self.training = mode
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_module" not in self.__dict__:
            raise AttributeError(name)
        return getattr(self.__dict__["_module"], name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_") or name in ("training", "forward"):
            super().__setattr__(name, value)
        else:
            setattr(self._module, name, value)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._module.state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._module._load_from_state_dict(*args, **kwargs)

    def __repr__(self) -> str:
        return f"Captured({self._module!r})"

    def __getstate__(self) -> dict[str, Any]:
        graphs = ("_state", "_modes", "_latest", "_lock")
        return {name: value for name, value in self.__dict__.items() if name not in graphs}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._forget_graphs()


def _run_inner_post_hooks(captured: Captured, keys: Any) -> None:
    for hook in captured._module._load_state_dict_post_hooks.values():
        hook(captured._module, keys)


def _layout(x: SparseTensor) -> tuple[Any, ...]:
    voxels = x._voxels
    return x._feats.shape[1], voxels.stride, voxels.spatial_shape, voxels.device
