"""A program in the autograd graph: one node for each segment that the executor has planned."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _torch
from ..backend import kernels
from ..geometry import KernelMap
from .second_order import run_plainly


class Program(NamedTuple):
    """What the nodes of one program share. It holds no features."""

    native: object
    empties: tuple[Tensor, ...]  # one of each dtype, on the program's device
    slot_count: int
    counts: dict[int, Any]  # the row counts of a captured graph, by slot
    maps: list[tuple[KernelMap, int, int]]  # with the slots of their table and reverse table


class Segment(NamedTuple):
    """As in csrc/engine/program.h."""

    inputs: list[int]
    outputs: list[int]
    saved: list[int]
    unsaved: list[int]
    maps: list[int]
    reversed_maps: list[int]


def attach_to_autograd(program: Program, slots: list[Any], segments: list[Any]) -> None:
    """Gives the outputs among `slots` their history, in place."""
    for number, segment in enumerate(map(Segment._make, segments)):
        _apply((program, number, segment, slots), *[slots[slot] for slot in segment.inputs])


class _Segment(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, node: Any, *_: Tensor) -> tuple[Tensor, ...]:
        ctx.program, ctx.number, segment, slots = node
        ctx.segment = segment
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*[slots[slot] for slot in segment.saved])
        # Separate layers would not save these, so an edit of one may stop only a second derivative.
        unsaved = [slot for slot in segment.unsaved if slots[slot] is not None]
        ctx.unsaved = [(slot, slots[slot], _torch.edit_count(slots[slot])) for slot in unsaved]
        return tuple([slots[slot] for slot in segment.outputs])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        program, segment = ctx.program, ctx.segment
        slots = _saved_slots(ctx)
        if torch.is_grad_enabled():
            return None, *_differentiable_grads(ctx, slots, grads)
        is_last_pass = not _torch.graph_is_kept()
        if is_last_pass:
            _torch.release_saved_tensors(ctx)  # so that the executor frees each as it goes
            ctx.unsaved = ()
        budget = None
        for number in segment.maps:
            kernel_map, table, reverse_table = program.maps[number]
            slots[table] = kernel_map.table().entries
            if number in segment.reversed_maps:
                slots[reverse_table] = kernel_map.reversed().table().entries
            budget = kernel_map.outputs.budget
        side_streams = [stream.cuda_stream for stream in budget.gradient_streams] if budget else ()
        given = [None if grad is None else grad.contiguous() for grad in grads]
        return None, *kernels(program.empties[0]).run_segment_backward(
            program.empties, program.native, ctx.number, slots, given, is_last_pass, side_streams
        )


_apply = _torch.quick_apply(_Segment)


def _saved_slots(ctx: Any) -> list[Any]:
    slots: list[Any] = [None] * ctx.program.slot_count
    for slot, count in ctx.program.counts.items():
        slots[slot] = count
    for slot, tensor in zip(ctx.segment.saved, ctx.saved_tensors):
        slots[slot] = tensor
    return slots


def _differentiable_grads(ctx: Any, slots: list[Any], grads: Any) -> tuple[Tensor | None, ...]:
    program, segment = ctx.program, ctx.segment
    for slot in segment.saved:  # a hook may unpack them with other strides
        slots[slot] = None if slots[slot] is None else slots[slot].contiguous()
    for slot, tensor, edits in ctx.unsaved:
        if _torch.edit_count(tensor) != edits:
            raise RuntimeError(
                f"a tensor of shape {list(tensor.shape)} that is needed for a second derivative "
                "has been modified by an inplace operation"
            )
        slots[slot] = tensor
    # Views, so that a parameter that is used twice gets each use's gradient once.
    inputs = [slots[slot].view_as(slots[slot]) for slot in segment.inputs]
    for slot, tensor in zip(segment.inputs, inputs):
        slots[slot] = tensor
    blocks = kernels(program.empties[0]).describe_segment(program.native, ctx.number)
    with _torch.without_autocast():
        run_plainly(blocks, slots, [kernel_map for kernel_map, _, _ in program.maps])
    pairs = [(slots[slot], grad) for slot, grad in zip(segment.outputs, grads) if grad is not None]
    if not pairs:
        return (None,) * len(inputs)
    outputs, seeds = zip(*pairs)
    return torch.autograd.grad(outputs, inputs, seeds, create_graph=True, allow_unused=True)
