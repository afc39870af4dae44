"""Runs a recorded program in the executor, and hands its results to those that wait for them."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._pending import fulfil
from .._torch import current_stream_handle, edit_count
from ..backend import kernels
from ..backend._native import DTYPES
from ..backend.index import Index
from ..geometry import KernelMap, Sites, Window
from ..geometry.kernel_map import stream_at
from .backward import Program, attach_to_autograd

# The numbers of a set and of its source, and what to call with their rows after the run.
RowCheck = tuple[tuple[int, int], Callable[[int, int], None]]


class Recorded(NamedTuple):
    """What csrc/engine/record.h hands over. The integers in its lists are slots."""

    program: object
    modes: tuple[int, bool, bool, int]  # the GPU or -1, gradient and inference mode, the stream
    slots: list[Any]
    results: list[tuple[Tensor, int]]
    new_sets: list[tuple[Sites, int, int, int, bool]]  # with their number, coords and index
    new_tables: list[tuple[Sites, Sites, Window, bool, int]]
    maps: list[tuple[Any, int, int]]  # for a backward pass, with their table and reverse table
    counts: list[int]
    unchecked: list[Sites]
    labels: list[tuple[str, int]]
    edits: list[tuple[int, int]]  # how often real features had been changed when a layer took them
    batches: list[tuple[int, Tensor | None]]  # for torch's norms on new sets, with their counters


def run(recorded: Recorded, checks: list[RowCheck]) -> None:
    if recorded.modes == _current_modes(recorded.modes[0]):
        return _run(recorded, checks)
    with _in_modes(recorded.modes):
        _run(recorded, checks)


def _run(recorded: Recorded, checks: list[RowCheck]) -> None:
    if any(edit_count(recorded.slots[slot]) != edits for slot, edits in recorded.edits):
        raise RuntimeError(
            "a layer's input was changed before the layer had run, by `set_` or TorchScript, which "
            "`optimize` cannot see coming. Change a clone of it"
        )
    device, _, _, handle = recorded.modes
    empties, stream = _empties_on(device), None if device < 0 else (device, handle)
    try:
        counts = {slot: recorded.slots[slot] for slot in recorded.counts}
        slots, sizes, segments = kernels(empties[0]).run_program(
            empties, recorded.program, recorded.slots
        )
    except ValueError:
        for sites in recorded.unchecked:
            sites.index()  # raises, if it can, an error that names the row
        raise
    for sites, number, coords, words, is_sorted in recorded.new_sets:
        rows, samples = sizes[number]
        sites.adopt(slots[coords], rows, Index(slots[words], 0 if is_sorted else rows), samples)
    for inputs, outputs, window, transposed, table in recorded.new_tables:
        KernelMap(inputs, outputs, window, transposed).keep_table(slots[table], stream)
    for pending, slot in recorded.results:
        slots[slot] = fulfil(pending, slots[slot])
    if segments:
        maps = [(KernelMap._make(fields), table, back) for fields, table, back in recorded.maps]
        attach_to_autograd(
            Program(recorded.program, empties, len(slots), counts, maps), slots, segments
        )
    for (number, source), check in checks:
        check(sizes[number][0], sizes[source][0])
    for number, counter in recorded.batches:
        if sizes[number][0] < 2:
            _count_scarce_batch(counter, sizes[number][0])


def _count_scarce_batch(counter: Tensor | None, rows: int) -> None:
    """On so few rows our kernel changes nothing, where torch counts the batch and refuses one."""
    if counter is not None:
        counter.add_(1)
    if rows == 1:
        raise ValueError("Expected more than 1 value per channel when training, got 1 row")


@functools.cache
def _empties_on(device: int) -> tuple[Tensor, ...]:
    with torch.inference_mode(False):
        place = "cpu" if device < 0 else f"cuda:{device}"
        return tuple(torch.empty(0, dtype=dtype, device=place) for dtype in DTYPES)


def _current_modes(device: int) -> tuple[int, bool, bool, int]:
    stream = 0 if device < 0 else current_stream_handle(device)
    return device, torch.is_grad_enabled(), torch.is_inference_mode_enabled(), stream


@contextlib.contextmanager
def _in_modes(modes: tuple[int, bool, bool, int]) -> Iterator[None]:
    index, with_grad, inference, handle = modes
    with torch.inference_mode(inference), torch.set_grad_enabled(with_grad):
        if handle == _current_modes(index)[3]:
            yield
            return
        # Whatever made the current stream wait for the other did so before this work was queued.
        device = torch.device("cuda", index)
        recorded = stream_at(handle, device)
        with torch.cuda.stream(recorded):
            yield
        torch.cuda.current_stream(device).wait_stream(recorded)
