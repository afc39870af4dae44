"""Records the ops of one call as programs, and runs each when something needs it."""

import operator
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from .. import _torch
from .._checks import Triple
from .._eager import is_eager
from .._pending import Pending, state
from ..backend import has_cuda
from ..backend._native import cpu
from ..geometry import POINTWISE, KernelMap, Sites, Window
from ..geometry.budget import count_for
from ..geometry.sites import PendingSites
from .run import Recorded, RowCheck, run

_Result = TypeVar("_Result")

# On CUDA a program runs once it has this many convolutions, so that the GPU works while Python
# records the next. Each later one may have twice as many.
_FIRST_CONVOLUTIONS = 12

# The kinds of layer in csrc/engine/layers_cpu.h.
NORM, TORCH_NORM = 0, 1  # a BatchNorm1d; the second refuses a single row
HOLDER = 2  # hands its features to its one child, which is among HELD_KINDS
RELU, IDENTITY, CONV3D, LINEAR, GELU = range(3, 8)
MATRIX_CONV = 8  # `_operands_on(level)` gives its weight, its map and if it is a product, or None
SEQUENCE, RESIDUAL = 9, 10
RESIDUAL_PARTS = 11  # a dict, which may hold lists of layers. It adds in place

HELD_KINDS: dict[type, int] = {nn.BatchNorm1d: NORM, nn.ReLU: RELU}


class Interface(NamedTuple):
    """What `add_container` needs to know of a library's layers and sparse tensors."""

    kinds: dict[type, int]
    # A tensor's features, level and sites, or None for anything else. The sites may be None.
    split: Callable[[Any], tuple[Tensor, Any, Sites | None] | None]
    join: Callable[[Tensor, Any], Any]  # features and a level
    # Runs a layer that was not recorded. It also tells whether nothing else holds the result.
    apply: Callable[[Any, Any, "Recorder"], tuple[Any, bool]]
    add: Callable[[Any, Any], Any] = operator.add  # for a residual sum that was not recorded


# Its ops are in csrc/engine/ops_cpu.h: `convolve`, `multiply`, `normalize`, `normalize_as_torch`,
# `relu`, `activate`, `max_pool`, `add` and `concatenate`. Each returns pending features, or None.
# `add_layer` and `add_container`, in layers_cpu.h, record modules.
NativeRecorder: Any = cpu.set_up_recorder(
    {
        "tensor_type": Tensor,
        "parameter_type": nn.Parameter,
        "held_kinds": HELD_KINDS,
        "pending_type": Pending,
        "pointwise": POINTWISE,
        "global_hooks": _torch.GLOBAL_HOOKS,
        "is_grad_enabled": torch.is_grad_enabled,
        "is_in_inference": torch.is_inference_mode_enabled,
        "edit_count": _torch.edit_count,
        "has_dispatch_mode": _torch.has_dispatch_mode,
        "has_saved_tensor_hooks": _torch.has_saved_tensor_hooks,
        "weak_reference_count": weakref.getweakrefcount,
        "current_stream": _torch.current_stream_handle,
        "is_autocast_enabled": torch.is_autocast_enabled,
        "autocast_dtype": torch.get_autocast_dtype,
        "uses_tf32": _torch.convolutions_use_tf32,
        "has_cuda": has_cuda(),
    }
)


class Report(NamedTuple):
    """What `explain` tells of a call."""

    # For each program: each step's kind with the id of a tensor of its layer, and what ended it.
    programs: list[tuple[list[tuple[str, int]], object]]
    is_whole: bool  # it has the programs of the module's children too


reports: "weakref.WeakKeyDictionary[nn.Module, Report]" = weakref.WeakKeyDictionary()


def record_container(
    layers: Callable[[Any, Any, Any], _Result], container: nn.Module, x: Any
) -> _Result:
    """Calls `layers(container, x, recorder)`, with no recorder where a tracer is watching."""
    if not is_eager():
        return layers(container, x, None)
    outer = state.recorder
    if outer is None:
        reports[container] = Report([], False)
    elif not _is_under_saved_tensor_hooks(outer) and (outer.is_open or outer.may_begin()):
        return layers(container, x, outer)
    else:
        outer.flush("a container that is checkpointed or transformed")
    recorder = state.recorder = Recorder(reports[container] if outer is None else outer.report)
    recorder.outer = outer
    try:
        return layers(container, x, recorder)
    finally:
        state.recorder = outer
        recorder.flush("the end of the container")


def _is_under_saved_tensor_hooks(recorder: "Recorder") -> object:
    """Its ops would then refuse, as `must_run_plainly` in ops_cpu.h explains."""
    return recorder.watches_torch and _torch.has_saved_tensor_hooks()


class Recorder(NativeRecorder):
    """This one serves a container. Only our own code may run while its results are pending."""

    outer: "Recorder | None" = None
    watches_torch = False
    count_for = staticmethod(count_for)  # for features whose sites are unknown

    def __init__(self, report: Report) -> None:
        super().__init__(_FIRST_CONVOLUTIONS, self.watches_torch)
        self.report = report
        self.row_checks: list[RowCheck] = []
        self._errors: dict[int, str] = {}  # by program
        self._lock = threading.RLock()  # another thread may look at a pending tensor

    def may_begin(self) -> bool:
        return not _torch.is_transforming() and not _torch.is_jit_tracing()

    def call_other(self, call: Callable[[Any, Any], _Result], layer: nn.Module, x: Any) -> _Result:
        """For a layer that may run anyone's code."""
        self.flush(layer.__class__)
        state.recorder = self.outer
        try:
            return call(layer, x)
        finally:
            state.recorder = self

    def derive(self, source: Sites, window: Window, clip: Triple | None) -> Sites | None:
        """The sites of a downsampling layer, or None if they must be built at once."""
        if source.budget is not None:
            self.flush("a new level of a captured module")  # whose stream then waits for it
            return None
        sites = PendingSites(self, source, window, clip)
        numbers = self.add_derived(sites, source, window, clip)
        if numbers is None:
            return None
        sites.generation, sites.numbers = self.generation, numbers
        return sites

    def find_table(self, fields: tuple[Any, ...]) -> Tensor | None:
        """A map's table, unless the program is to build it."""
        kernel_map = KernelMap._make(fields)
        for sites in fields[:2]:
            if type(sites) is PendingSites:  # of another call
                sites.index()
        table = kernel_map.cached_table()
        if table is None and (kernel_map.outputs.budget or kernel_map.inputs.budget):
            self.flush("a new map of a captured module")  # whose stream then waits for it
            table = kernel_map.table()
        return table and table.entries

    def flush(self, reason: object) -> None:
        """Runs what has been recorded."""
        if self.is_open:
            _torch.call_without_function_modes(self._flush, reason)

    def wait_for(self, generation: int, reason: object) -> None:
        """Returns once the program of that number has run, or has failed before."""
        with self._lock:
            if generation == self.generation:
                self.flush(reason)

    def finish(self, generation: int, reason: object) -> None:
        """For the features of the program of that number."""
        self.wait_for(generation, reason)
        if error := self._errors.get(generation):
            raise RuntimeError(f"the layers that were to make this failed: {error}")

    def _flush(self, reason: object) -> None:
        with self._lock:
            fields = self.end_program()
            if fields is None:
                return
            recorded, checks, self.row_checks = Recorded._make(fields), self.row_checks, []
            self.report.programs.append((recorded.labels, reason))
            current, state.recorder = state.recorder, None
            try:
                self._run(recorded, checks)
            except BaseException as error:
                self._errors[self.generation - 1] = repr(error)
                raise
            finally:
                state.recorder = current

    def _run(self, recorded: Recorded, checks: list[RowCheck]) -> None:
        run(recorded, checks)
