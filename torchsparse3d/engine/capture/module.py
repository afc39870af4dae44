"""The captured module: picks or makes the graphs for a call, or runs it eagerly."""

import math
import sys
import threading
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ..._eager import never_compiled
from ..._torch import is_nvidia
from ..._warn import warn
from .call import Call, is_sparse
from .graphs import Graphs
from .state import ModuleState

_MOST_MODES = 4
_MANY_RECORDINGS = 12

sys.modules["torchsparse3d._capture.module"] = sys.modules[__name__]  # as older pickles name it


def capture(module: nn.Module, examples: Any, *, headroom: float = 1.25) -> nn.Module:
    """A module with the same call, parameters and autograd, replayed from CUDA graphs.

    Map building is part of the graph, and the voxel count may differ from call to call. Results
    have their true row count and outlive the next call. An input that does not fit changes no
    state and runs eagerly, with a warning. On other devices the module simply runs.

    Args:
        module: takes a sparse tensor, native or a stand-in's, and returns tensors and sparse
            tensors, which may be in tuples, lists and dicts.
        examples: a typical input, or a list of them, of one stride, spatial shape and batch size.
            For a module of several arguments each is a tuple, such as `(x, time_step)`.
        headroom: each level holds this many times the most voxels that an example gives it.

    Returns:
        The module to call in place of `module`.

    The current mode (training, gradients, autocast) is captured now, and others at their first
    call. That raises `RuntimeError` if an op of the module reads across padding rows.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, got {type(module).__name__}")
    if not 1 <= headroom < math.inf:
        raise ValueError(f"headroom must be at least 1, got {headroom}")
    kept = [_own_copy(example, i) for i, example in enumerate(_listed(examples))]
    if not kept:
        raise ValueError("examples must hold at least one SparseTensor")
    captured = Captured(module, kept, headroom)
    first = captured._calls[0]
    for position, call in enumerate(captured._calls):
        if call.layout() != first.layout():
            raise ValueError(
                "examples must agree in channels, other shapes, stride, spatial_shape and device, "
                f"but examples[{position}] has {call.layout()} and the first {first.layout()}"
            )
    if is_nvidia(first.tensors[0]):
        captured._record(first)
    return captured


def _listed(examples: Any) -> list[Any]:
    """A tuple is the arguments of one call, unless each of its items could be an example."""
    if isinstance(examples, tuple):
        is_one = not all(is_sparse(item) or isinstance(item, tuple) for item in examples)
    else:
        is_one = is_sparse(examples) or not isinstance(examples, Iterable)
    return [examples] if is_one else list(examples)


def _own_copy(example: Any, position: int) -> tuple[Any, ...]:
    if not is_sparse(example) and not isinstance(example, tuple):
        raise TypeError(
            f"examples[{position}] must be a SparseTensor (ours, spconv's or torchsparse's) or a "
            f"tuple of arguments, got {type(example).__module__}.{type(example).__name__}"
        )
    call = Call.of(example if isinstance(example, tuple) else (example,))
    voxels = call.voxels.with_storage(call.voxels.sites.coords, call.voxels.device, None)
    with torch.inference_mode(False):  # a later mode may want their gradients
        tensors = [tensor.detach().clone() for tensor in call.tensors]
    return call._replace(voxels=voxels).with_tensors(tensors).arguments()


def _on_shared_voxels(example: Any) -> tuple[Any, ...]:
    """Pickling gives each sparse argument its own voxels. Older pickles hold no tuples."""
    args = example if isinstance(example, tuple) else (example,)
    first = next(filter(is_sparse, args))
    return tuple(
        first.replace_feats(arg.feats) if is_sparse(arg) and arg is not first else arg
        for arg in args
    )


class Captured(nn.Module):
    def __init__(self, module: nn.Module, examples: list[Any], headroom: float) -> None:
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
        self._calls = list(map(Call.of, self._examples))
        self._layout = self._calls[0].layout()
        self._state = ModuleState(self._module)
        self._modes: list[tuple[list[Any], Graphs]] = []
        self._latest: Graphs | None = None
        self._recordings = 0
        self._lock = threading.Lock()

    @never_compiled
    def forward(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        outcome = self._replay((x, *args), kwargs)
        if not isinstance(outcome, str):
            return outcome[0]
        out = self._module(x, *args, **kwargs)  # first, so that invalid input raises
        if outcome:
            warn(f"a call of a captured module ran eagerly: {outcome}")
        return out

    def _replay(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any] | str:
        """The result, or the reason to run eagerly. It is empty where there are no graphs."""
        try:
            if kwargs:
                raise TypeError("it has keyword arguments")
            call = Call.of(args)
        except (TypeError, ValueError) as error:
            return str(error) if is_nvidia(self._calls[0].tensors[0]) else ""
        if not is_nvidia(call.tensors[0]):
            return ""
        if call.layout() != self._layout:
            return "its channels, shapes, stride, spatial_shape or device are not the examples'"
        with self._lock:
            # The launch comes first, so that the GPU works while the module's state is checked.
            started = self._latest
            if (
                started
                and started.can_start_on_a_guess(call, self._module.training)
                and started.fits(call)
            ):
                started.start(call)
            else:
                started = None
            if not self._state.is_current():
                self._state, self._modes = ModuleState(self._module), []
            parameters = self._state.parameters()
            signature = self._signature(call, parameters)
            graphs = next((graphs for known, graphs in self._modes if known == signature), None)
            if started and started is not graphs:
                started.undo()
            self._latest = graphs = graphs or self._record(call)
            if graphs is None:
                return "no example has its batch size"
            if graphs.is_busy():
                return "the call before it still awaits its backward pass"
            if graphs.fits(call):
                if graphs is not started:
                    graphs.start(call)
                if (counts := graphs.finish(call)) is not None:
                    return (graphs.result(counts, call, parameters),)
        return "it has more voxels at some level, or other samples, than the examples allow" + (
            ", or duplicates" if call.form else ""
        )

    def _samples(self, call: Call) -> int:
        # Where the call has not stated its batch size, the replay checks this guess.
        samples = call.voxels.known_batch_size
        return self._calls[0].voxels.batch_size if samples is None else samples

    def _signature(self, call: Call, parameters: list[Tensor]) -> list[Any]:
        return [self._samples(call), call.places, *self._state.signature(parameters, call.tensors)]

    def _record(self, call: Call) -> Graphs | None:
        examples = [
            call._replace(voxels=e.voxels).with_tensors(
                list(map(Tensor.to, e.tensors, call.tensors))
            )
            for e in self._calls
            if e.voxels.batch_size == self._samples(call)
        ]
        if not examples:
            return None
        del self._modes[_MOST_MODES - 1 :]
        input_grad = [torch.is_grad_enabled() and t.requires_grad for t in call.tensors]
        with torch.cuda.device(call.voxels.device):
            graphs = Graphs(self._module, self._state, examples, self._headroom, input_grad)
        # Taken afterwards, because the module's own code may have set attributes.
        self._modes.insert(0, (self._signature(call, self._state.parameters()), graphs))
        self._recordings += 1
        if self._recordings == _MANY_RECORDINGS:
            warn(
                "a captured module keeps being recorded again, which is slow: one of its "
                "attributes or arguments keeps changing. Pass that value as a tensor, or hold it "
                "in a buffer and change it in place",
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
        graphs = ("_calls", "_layout", "_state", "_modes", "_latest", "_lock")
        return {name: value for name, value in self.__dict__.items() if name not in graphs}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._examples = list(map(_on_shared_voxels, self._examples))
        self._forget_graphs()


def _run_inner_post_hooks(captured: Captured, keys: Any) -> None:
    for hook in captured._module._load_state_dict_post_hooks.values():
        hook(captured._module, keys)
