"""How everything is timed and reported."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchsparse3d.backend import _native

Step = Callable[[int], Any]  # takes the iteration number, to rotate through its inputs


def synchronize(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def _wall_times(step: Step, device: str, iterations: int, warmup: int) -> list[float]:
    times = []
    for iteration in range(warmup + iterations):
        synchronize(device)
        start = time.perf_counter()
        step(iteration)
        synchronize(device)
        times.append(time.perf_counter() - start)
    return [1000 * seconds for seconds in times[warmup:]]


def wall_ms(step: Step, device: str, iterations: int, warmup: int = 3) -> float:
    """The median wall time of a step, synchronised after each."""
    return statistics.median(_wall_times(step, device, iterations, warmup))


def wall_turns(
    steps: Sequence[Step], device: str, turns: int, length: int, warmup: int = 0
) -> list[list[list[float]]]:
    """Each step's times in each of its turns. A slow spell of the host then hits all alike."""
    for step in steps:
        _wall_times(step, device, 0, length)
    rounds = [[_wall_times(step, device, length, warmup) for step in steps] for _ in range(turns)]
    return [list(own) for own in zip(*rounds)]


def wall_ms_in_turn(steps: Sequence[Step], iterations: int, device: str = "cuda") -> list[float]:
    """The median wall time of each step, when they take turns."""
    length, warmup = (6, 3) if device == "cuda" else (1, 0)
    turns = wall_turns(steps, device, -(-iterations // length), length, warmup)
    return [statistics.median(time for turn in own for time in turn) for own in turns]


def _gpu_events(step: Step, iterations: int) -> list[Any]:
    # Launches stay slower after profiling, so take wall times first.
    for iteration in range(3):
        step(iteration)
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for iteration in range(iterations):
            step(iteration)
        torch.cuda.synchronize()
    events = [e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    return sorted(events, key=lambda event: event.time_range.start)


def kernel_ms(step: Step, iterations: int = 6) -> dict[str, float]:
    """GPU-busy time a step, by kernel. Where two overlap, the earlier one gets the time."""
    times: dict[str, float] = defaultdict(float)
    busy_until = 0.0
    for event in _gpu_events(step, iterations):
        start, end = event.time_range.start, event.time_range.end
        times[event.key] += max(end - max(start, busy_until), 0) / 1000 / iterations
        busy_until = max(busy_until, end)
    return dict(sorted(times.items(), key=lambda item: -item[1]))


def gpu_ms(step: Step, iterations: int = 6) -> float:
    return sum(kernel_ms(step, iterations).values())


def peak_mib(step: Step, resident: Sequence[torch.Tensor] = ()) -> float:
    """The most memory that three steps allocate, plus that of the `resident` tensors."""
    torch.cuda.synchronize()
    _native.cuda.drop_scratch()  # so that the kept scratch memory counts too
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    for iteration in range(3):
        step(iteration)
    held = sum(tensor.nbytes for tensor in resident)
    return (torch.cuda.max_memory_allocated() - before + held) / 2**20


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """The largest difference, as a share of the largest expected value."""
    return float((actual.double() - expected.double()).abs().max() / expected.abs().max())


def require_agreement(case: str, error: float, tolerance: float) -> None:
    if not error <= tolerance:
        raise SystemExit(f"{case}: the outputs differ by {error:.2g}, over the allowed {tolerance}")


def table(rows: Sequence[dict[str, Any]]) -> str:
    """Markdown, with a column for each key that any row has."""

    def cell(value: Any) -> str:
        return (
            f"{value:.3g}"
            if isinstance(value, float) and value < 999
            else str(round(value) if isinstance(value, float) else value)
        )

    columns = list(dict.fromkeys(key for row in rows for key in row))
    lines = [columns, ["---"] * len(columns)]
    lines += [[cell(row.get(column, "")) for column in columns] for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines)]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)
