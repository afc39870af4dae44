"""The forward and backward graphs of a module in one mode."""

import collections
import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..._torch import copy_each, current_stream_handle, graph_event
from ...backend.index import Status, parse_header
from ...geometry.budget import Budget
from ...geometry.sites import within_limits
from .call import Call
from .check import check_against_eager
from .outputs import Outputs
from .padded import PaddedInput, capacities_for, gradients, measure
from .state import ModuleState, copy_all

_IDLE_STREAMS: dict[int, list[list[torch.cuda.Stream]]] = collections.defaultdict(list)


def _lend_streams(owner: object) -> list[torch.cuda.Stream]:
    """Three for geometry, two for gradients and one to record on, for as long as `owner` lives.

    torch keeps a cuBLAS workspace for every stream that has ever multiplied, so they are used
    again. Two live graphs may replay at once, and must not share a workspace.
    """
    idle = _IDLE_STREAMS[torch.cuda.current_device()]
    try:
        streams = idle.pop()
    except IndexError:
        streams = [torch.cuda.Stream(priority=priority) for priority in (-2, -1, -1, 0, 0, 0)]
    weakref.finalize(owner, idle.append, streams)
    return streams


class _Ticket:
    """Held by the autograd node whose activations are the ones in the graph's memory."""


class Graphs:
    def __init__(
        self,
        module: nn.Module,
        state: ModuleState,
        examples: list[Call],
        headroom: float,
        input_grad: list[bool],
    ) -> None:
        # These keep the addresses that the graphs read from going to other tensors.
        self._held = [tensor.data for tensor in state.parameters()]
        self._buffers = [tensor.data for tensor in state.buffers()]
        self._call = self._random_offset = 0
        self._generator = torch.cuda.default_generators[examples[0].voxels.device.index]
        self._awaiting_backward: weakref.ref[_Ticket] | None = None
        self._stream: int | None = None
        self._mode = (examples[0].tensors[0].dtype, module.training, torch.is_grad_enabled())
        self._grads: list[Tensor] = []
        self._grad_copies: list[Tensor] = []
        with _capture_modes(), state.borrowed():
            with torch.no_grad():
                self.capacities = capacities_for(
                    [measure(module, x)[1] for x in examples], headroom
                )
            self._input = PaddedInput(examples[0], self.capacities[0], input_grad)
            eager, self._has_effects = check_against_eager(
                module, state, self._input, self.capacities
            )
        # New leaves, because those of the check are tied to its stream.
        with _capture_modes(), state.borrowed() as leaves:
            self._input.renew_leaves()
            self._budget = Budget(self.capacities[1:])
            streams = _lend_streams(self)
            self._budget.streams, self._budget.gradient_streams = streams[:3], streams[3:5]
            self._capture_stream = streams[5]
            self._backups = [b.clone() for b in self._buffers] if self._has_effects else []
            self._record_forward(module, eager)
            self._record_backward(leaves)
        self._held += state.loose_tensors()

    @contextlib.contextmanager
    def _recording(self, graph: torch.cuda.CUDAGraph, pool: Any = None) -> Iterator[None]:
        with torch.cuda.graph(graph, pool, self._capture_stream, "thread_local"):
            for stream in self._budget.streams:
                stream.wait_stream(self._capture_stream)
            try:
                yield
            finally:
                for stream in self._budget.streams:
                    self._capture_stream.wait_stream(stream)

    def _record_forward(self, module: nn.Module, eager: Any) -> None:
        self._forward = torch.cuda.CUDAGraph()
        self._report = torch.zeros(
            16 * len(self.capacities) + 2, dtype=torch.int32, device="cpu"
        ).pin_memory()
        self._reported = graph_event()
        with self._recording(self._forward):
            if self._backups:
                copy_all(self._backups, self._buffers)
            result = self._input.run(module, self._budget)
            # The host gets the row counts as soon as the sets exist, while the layers still run.
            with torch.cuda.stream(self._budget.streams[0]):
                words = [index.header_words() for index in self._budget.indexes]
                self._report.copy_(torch.cat([*words, self._input.words]), non_blocking=True)
                self._reported.record()
        self.outputs = Outputs(result, eager, self.capacities)

    def _record_backward(self, leaves: list[Tensor]) -> None:
        tensors = self.outputs.tensors
        self.differentiable = [tensor.requires_grad for tensor in tensors]
        if not any(self.differentiable):
            return
        self._seeds = [torch.zeros_like(t) if t.requires_grad else None for t in tensors]
        self._seed_is_zero = [True] * len(tensors)
        self._backward = torch.cuda.CUDAGraph()
        with self._recording(self._backward, self._forward.pool()):
            grads = gradients(tensors, self._seeds, [*self._input.leaves, *leaves])
        inputs = len(self._input.leaves)
        self._input_grads, grads = grads[:inputs], grads[inputs:]
        self._has_grad = [grad is not None for grad in grads]
        self._grads = [grad for grad in grads if grad is not None]

    def is_busy(self) -> bool:
        """Whether a backward pass may still want the activations of the last call."""
        return self._awaiting_backward is not None and self._awaiting_backward() is not None

    def can_start_on_a_guess(self, call: Call, training: bool) -> bool:
        """Whether these graphs probably serve the call, and `undo` can take back a `start`."""
        mode = (call.tensors[0].dtype, training, torch.is_grad_enabled())
        return self._mode == mode and not self.is_busy()

    def fits(self, call: Call) -> bool:
        return call.voxels.rows <= self.capacities[0]

    def start(self, call: Call) -> None:
        """Launches the forward graph on an input that `fits`."""
        if self._has_effects:
            self._random_offset = self._generator.get_offset()
        self._follow_current_stream()
        self._call = self._call % 2**30 + 1
        self._input.load(call, self._call)
        self._forward.replay()

    def finish(self, call: Call) -> list[int] | None:
        """Each set's row count. None, with nothing changed, if one overflowed or is invalid."""
        voxels, example = call.voxels, self._input.example.voxels
        self._allocate_grad_copies()  # here, because the host would only wait
        self._reported.synchronize()
        words = self._report.tolist()
        if words[-1] != self._call:
            torch.cuda.current_stream(voxels.device).synchronize()
            words = self._report.tolist()
        headers = [
            parse_header(words[first : first + 16]) for first in range(0, len(words) - 2, 16)
        ]
        own = headers[0]
        if (
            all(header.status == Status.OK for header in headers)
            and own.distinct == voxels.rows
            and within_limits(own, example.spatial_shape, example.batch_size)
            and (call.form is None or call.form.allows_negative or min(own.low) >= 0)
            and (voxels.known_batch_size is not None or own.high[0] + 1 == example.batch_size)
        ):
            voxels.known_batch_size = example.batch_size
            return [header.distinct for header in headers]
        self.undo()
        return None

    def undo(self) -> None:
        """Puts back the buffers and the random state that `start` changed."""
        if self._has_effects:
            copy_all(self._buffers, self._backups)
            self._generator.set_offset(self._random_offset)

    def _allocate_grad_copies(self) -> None:
        self._grad_copies = self._grad_copies or list(map(torch.empty_like, self._grads))

    def _follow_current_stream(self) -> None:
        # The buffers are shared between calls, so a call on a new stream waits for the last one.
        device = self._input.coords.get_device()
        if self._stream != (current := current_stream_handle(device)):
            torch.cuda.synchronize(device)
            self._stream, self._grad_copies = current, []

    def result(self, counts: list[int], call: Call, parameters: list[Tensor]) -> Any:
        """A copy of the last replay's result, tied to the inputs and the parameters by autograd."""
        tensors, coords = self.outputs.copies(counts)
        if any(self.differentiable):
            tensors = _Replayed.apply(
                (self, counts, tensors, parameters), *call.tensors, *parameters
            )
        return self.outputs.rebuild(tensors, coords, call.voxels)

    def issue_ticket(self) -> tuple[_Ticket, int]:
        ticket = _Ticket()
        self._awaiting_backward = weakref.ref(ticket)
        return ticket, self._call

    def replay_backward(self, call: int, counts: list[int], grads: Any) -> list[Tensor | None]:
        if call != self._call:
            raise RuntimeError(
                "this captured module was called again after a first backward pass, so the "
                "activations for a second one are gone"
            )
        self._awaiting_backward = None
        used = self.outputs.trimmed(self._seeds, counts)
        for position, (seed, grad) in enumerate(zip(self._seeds, grads)):
            if seed is not None and grad is not None:
                used[position].copy_(grad)
            elif seed is not None and not self._seed_is_zero[position]:
                seed.zero_()
            self._seed_is_zero[position] = grad is None
        self._backward.replay()
        self._allocate_grad_copies()
        copies, self._grad_copies = self._grad_copies, []
        if copies:
            copy_each(copies, self._grads)
        remaining = iter(copies)
        used = self._input.example.rows_of(self._input_grads, slice(counts[0]))
        input_grads = [None if grad is None else grad.clone() for grad in used]
        return [*input_grads, *[next(remaining) if has else None for has in self._has_grad]]


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, replay: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
        graphs, counts, results, parameters = replay
        ctx.graphs, ctx.counts = graphs, counts
        ctx.ticket, ctx.call = graphs.issue_ticket()
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*parameters)
        ctx.mark_non_differentiable(*(t for t, d in zip(results, graphs.differentiable) if not d))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("a captured module has no second derivatives; call the plain module")
        _ = ctx.saved_tensors  # raises, as in eager mode, if a parameter was changed in place
        return None, *ctx.graphs.replay_backward(ctx.call, ctx.counts, grads)


@contextlib.contextmanager
def _capture_modes() -> Iterator[None]:
    """The caller's modes, without inference tensors or autocast's cache of cast weights."""
    grad, autocast = torch.is_grad_enabled(), torch.is_autocast_enabled("cuda")
    dtype = torch.get_autocast_dtype("cuda")
    with (
        torch.inference_mode(False),
        torch.set_grad_enabled(grad),
        torch.autocast("cuda", dtype, autocast, cache_enabled=False),
    ):
        yield
