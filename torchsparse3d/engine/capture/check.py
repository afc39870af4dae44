"""Makes sure, before a graph is trusted, that no op of the module reads padding rows."""

import contextlib
import math
import threading
import traceback
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ... import _torch
from ..._torch import set_deterministic
from ...geometry import Sites
from ...geometry.budget import Budget
from .call import Call
from .outputs import Outputs, flatten, tensors_of
from .padded import PaddedInput, as_leaves, gradients, measure
from .state import ModuleState, copy_all

# Padding changes the order of some sums, and a deep network magnifies their rounding.
_TOLERANCE = {torch.float16: 0.03, torch.bfloat16: 0.2, torch.float32: 0.02, torch.float64: 1e-6}
_FEWEST_ROWS = 256
_SEED_SCALE = 2.0**-10  # keeps fp16 gradients finite


def check_against_eager(
    module: nn.Module, state: ModuleState, padded: PaddedInput, capacities: list[int]
) -> tuple[list[Tensor], bool]:
    """Runs the example plainly, and then with NaN in all padding.

    Results are compared by value only afterwards, because batch statistics of a few coarse voxels
    magnify rounding. Returns the plain result's tensors, and whether a call can change a buffer or
    the random state.
    """
    example = padded.example.with_tensors(as_leaves(padded.example.tensors, padded.requires_grad))
    start = [buffer.clone() for buffer in state.buffers()]
    eager, counts, is_random = _run_plainly(module, example)
    expected = tensors_of(eager)
    _require_known_leaves(expected, [*example.tensors, *state.parameters()])
    seeds = [torch.randn_like(t) * _SEED_SCALE if t.requires_grad else None for t in expected]
    expected_grads = gradients(expected, seeds, [*example.tensors, *state.parameters()])
    expected_buffers = [buffer.clone() for buffer in state.buffers()]
    copy_all(state.buffers(), start)

    padded.load(example)
    with _uninitialised_memory_is_nan():
        result = padded.run(module, Budget(capacities[1:]))
        outputs = Outputs(result, eager, capacities)
        padded_seeds = [
            None if s is None else torch.full_like(t, math.nan)
            for t, s in zip(outputs.tensors, seeds)
        ]
        for target, seed in zip(outputs.trimmed(padded_seeds, counts), seeds):
            if seed is not None:
                target.copy_(seed)
        grads = gradients(outputs.tensors, padded_seeds, [*padded.leaves, *state.parameters()])
    grads = example.rows_of(grads, slice(counts[0]))

    for ours, theirs in zip(flatten(result)[0], flatten(eager)[0]):
        if isinstance(theirs, int | float) and ours != theirs:
            raise _reads_padding("a number that it returns")
    _compare("result", outputs.trimmed(outputs.tensors, counts), expected, False)
    _compare("buffer", state.buffers(), expected_buffers, not is_random)
    _compare("gradient", grads, expected_grads, False)
    has_effects = is_random or not all(map(torch.equal, start, expected_buffers))
    with torch.no_grad(), state.without_noise():
        _check_mostly_padding(module, padded, capacities)
    with torch.no_grad(), _refusing_host_reads():
        padded.run(module, Budget(capacities[1:]))
    return [tensor.detach() for tensor in expected], has_effects or state.is_training()


def _run_plainly(module: nn.Module, call: Call) -> tuple[Any, list[int], bool]:
    """The result, the row count of each set, and whether the module drew random numbers."""
    generator = torch.cuda.default_generators[call.voxels.device.index]
    offset = generator.get_offset()
    result, budget = measure(module, call)
    return result, budget.sizes, generator.get_offset() != offset


def _check_mostly_padding(module: nn.Module, padded: PaddedInput, capacities: list[int]) -> None:
    """On a quarter of the example, even an op that only counts the rows gives another result."""
    example, voxels = padded.example, padded.example.voxels
    rows = slice(min(voxels.rows * 3 // 4, max(voxels.rows - _FEWEST_ROWS, 0)), None)
    sites = Sites(voxels.sites.coords[rows])
    part = example.with_sites(sites, example.rows_of(example.tensors, rows))
    eager, counts, is_random = _run_plainly(module, part)
    padded.poison()
    padded.load(part)
    with _uninitialised_memory_is_nan():
        result = padded.run(module, Budget(capacities[1:]))
    outputs = Outputs(result, eager, capacities)
    _compare("result", outputs.trimmed(outputs.tensors, counts), tensors_of(eager), not is_random)


@contextlib.contextmanager
def _refusing_host_reads() -> Iterator[None]:
    """A recording that one of them breaks would leave torch's allocator and generator unusable."""
    own_thread, found = threading.get_ident(), []

    def note(message: Any, _: Any, file: str, line: int, *__: Any) -> None:
        callers = (frame.f_code for frame, _ in traceback.walk_stack(None))
        if _torch.is_unedited.__code__ in callers:  # a fallback's check, which no recording makes
            return
        if threading.get_ident() == own_thread and "called a synchronizing" in str(message):
            found.append(f"{file}:{line}")

    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = note  # type: ignore[assignment]
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)
    if found:
        raise RuntimeError(
            f"this module cannot be captured: at {found[0]} it waits for the GPU, as `item()`, "
            "indexing by a mask and a copy from the CPU do"
        )


def _require_known_leaves(results: list[Tensor], leaves: list[Tensor]) -> None:
    known = set(map(id, leaves))
    pending: list[Any] = [result.grad_fn for result in results]
    seen: set[Any] = {None}
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        if hasattr(node, "variable") and id(node.variable) not in known:
            raise RuntimeError(
                f"this module cannot be captured: it uses a tensor of shape "
                f"{list(node.variable.shape)} that needs a gradient, but does not read it as one "
                "of its own parameters. Register it, or its layer, as an attribute"
            )
        pending += [following for following, _ in node.next_functions]


@contextlib.contextmanager
def _uninitialised_memory_is_nan() -> Iterator[None]:
    settings: Any = torch.utils.deterministic
    before = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    fills = settings.fill_uninitialized_memory
    set_deterministic(True, warn_only=warn_only or not before)
    settings.fill_uninitialized_memory = True
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*[Dd]eterministic")
            yield
    finally:
        set_deterministic(before, warn_only=warn_only)
        settings.fill_uninitialized_memory = fills


def _compare(what: str, actual: list[Any], expected: list[Any], by_value: bool) -> None:
    autocast = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
    for position, (ours, theirs) in enumerate(zip(actual, expected)):
        if theirs is None or not theirs.numel():
            continue
        tolerance = _TOLERANCE.get(autocast or theirs.dtype, _TOLERANCE[torch.float32])
        if theirs.is_floating_point():
            finite = theirs.isfinite()
            ours, theirs = ours[finite], theirs[finite]
            wrong = not ours.isfinite().all() or (by_value and _differ(ours, theirs, tolerance))
        else:
            wrong = by_value and bool((ours != theirs).float().mean() > tolerance)
        if wrong:
            raise _reads_padding(f"{what} {position}")


def _differ(ours: Tensor, theirs: Tensor, tolerance: float) -> bool:
    ours, theirs = ours.detach().double(), theirs.detach().double()
    return bool((ours - theirs).norm() > tolerance * (theirs.norm() + 1e-3 * theirs.numel() ** 0.5))


def _reads_padding(what: str) -> RuntimeError:
    return RuntimeError(
        f"this module cannot be captured: {what} depends on padding rows. Some op works across the "
        "rows of `feats` without knowing how many are in use, such as `feats.mean(0)`, the "
        "gradient of `feats * parameter`, or a BatchNorm1d or Linear that is called by hand. Use "
        "the layers of torchsparse3d.nn, or for those two call torchsparse3d.optimize(module) first"
    )
