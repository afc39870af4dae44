"""Turns the forms in which clouds are given into checked, padded batches."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...._checks import INTEGERS, check_choice, check_same_device, check_tensor
from ...._torch import is_jit_tracing
from ....backend.points import cloud_lengths
from ._flat import Layout, layout_of, sample_count

MAX_POINTS = 2**30
REDUCTIONS = ("mean", "sum", "none")


class Clouds(NamedTuple):
    points: Tensor  # [B, N, D], float32 or float64
    lengths: Tensor | None  # int64 [B]
    batched: bool  # False if the caller gave one cloud, [N, D]
    layout: Layout | None = None  # if the caller gave flat clouds with a batch vector

    def as_given(self, result: Tensor) -> Tensor:
        """`[B, N, ...]`, with the leading dimensions of the caller's points."""
        if self.layout is not None:
            return self.layout.flat(result)
        return result if self.batched else result[0]

    def rows(self, indices: Tensor) -> Tensor:
        """Indices `[B, ...]` into these clouds, counted as the caller counts the points."""
        return indices if self.layout is None else self.layout.rows(indices)

    def counts(self) -> Tensor:
        if self.lengths is not None:
            return self.lengths
        count, size, _ = self.points.shape
        return self.points.new_full((count,), size, dtype=torch.int64)

    def mask(self) -> Tensor:
        """bool `[B, N]`: False on padding."""
        slots = torch.arange(self.points.shape[1], device=self.points.device)
        return slots < self.counts()[:, None]


def as_clouds(name: str, points: Tensor, lengths: Tensor | None, lengths_name: str) -> Clouds:
    batched = not isinstance(points, Tensor) or points.dim() != 2
    check_tensor(name, points, ("B", "N", "D") if batched else ("N", "D"))
    return _as_batch(name, points, lengths, lengths_name, batched)


def _as_batch(
    name: str, points: Tensor, lengths: Tensor | None, lengths_name: str, batched: bool
) -> Clouds:
    shape = points.shape
    if shape[-1] == 0 or shape[-2] > MAX_POINTS:
        raise ValueError(
            f"{name} must have at least one coordinate and at most 2^30 points a cloud, "
            f"got shape {list(shape)}"
        )
    if not batched:
        points = points[None]
    if points.element_size() < 4:
        points = points.float()
    if lengths is not None:
        check_tensor(lengths_name, lengths, (points.shape[0],), INTEGERS)
        check_same_device(**{name: points, lengths_name: lengths})
        lengths = cloud_lengths(lengths, points.shape[1], lengths_name)
    return Clouds(points, lengths, batched)


def _are_ready(x: Tensor, y: Tensor) -> bool:
    """The usual input, told apart in a fraction of the host time that the full checks take."""
    if not isinstance(x, Tensor) or not isinstance(y, Tensor) or is_jit_tracing():
        return False
    first, second = x.shape, y.shape
    return (
        len(first) == len(second) == 3
        and first[0] == second[0]
        and first[2] == second[2] == 3
        and first[1] <= MAX_POINTS
        and second[1] <= MAX_POINTS
        and x.dtype == y.dtype == torch.float32
        and x.device == y.device
    )


def as_pair(
    x: Tensor,
    y: Tensor,
    x_lengths: Tensor | None,
    y_lengths: Tensor | None,
    names: tuple[str, str] = ("x", "y"),
) -> tuple[Clouds, Clouds]:
    """Two batches that match, in the wider of their dtypes."""
    if x_lengths is None and y_lengths is None and _are_ready(x, y):
        return Clouds(x, None, True), Clouds(y, None, True)
    first = as_clouds(names[0], x, x_lengths, names[0] + "_lengths")
    check_tensor(names[1], y, (*x.shape[:-2], "M", x.shape[-1]))
    if y.device != x.device:
        check_same_device(**{names[0]: x, names[1]: y})
    second = _as_batch(names[1], y, y_lengths, names[1] + "_lengths", first.batched)
    if first.points.dtype != second.points.dtype:
        first = Clouds(first.points.double(), first.lengths, first.batched)
        second = Clouds(second.points.double(), second.lengths, second.batched)
    return first, second


def as_flat(clouds: Clouds, batch: Tensor, count: int) -> Clouds:
    """Cuts one cloud into the `count` samples of a checked batch vector."""
    layout = layout_of(batch, count)
    return Clouds(layout.padded(clouds.points[0]), layout.lengths, False, layout)


def check_flat(name: str, points: Tensor, lengths: Tensor | None, prefix: str) -> None:
    if lengths is not None:
        raise ValueError(f"give {prefix}lengths or {prefix}batch, not both")
    check_tensor(f"with {prefix}batch, {name}", points, ("P", "D"))


def as_search(
    query: Tensor,
    x: Tensor,
    query_lengths: Tensor | None,
    x_lengths: Tensor | None,
    query_batch: Tensor | None,
    x_batch: Tensor | None,
) -> tuple[Clouds, Clouds]:
    """As `as_pair`, for padded or flat clouds."""
    if query_batch is None and x_batch is None:
        return as_pair(query, x, query_lengths, x_lengths, ("query", "x"))
    if query_batch is None or x_batch is None:
        given = "x_batch" if query_batch is None else "query_batch"
        raise ValueError(f"query_batch and x_batch must be given together, got only {given}")
    check_flat("query", query, query_lengths, "query_")
    check_flat("x", x, x_lengths, "x_")
    queries, points = as_pair(query, x, None, None, ("query", "x"))
    count = max(
        sample_count("query_batch", query_batch, query), sample_count("x_batch", x_batch, x)
    )
    return as_flat(queries, query_batch, count), as_flat(points, x_batch, count)


def reduced(values: Tensor, reduction: str, clouds: Clouds) -> Tensor:
    """Reduces one value a pair. An empty batch gives 0."""
    check_choice("reduction", reduction, REDUCTIONS)
    if reduction == "none":
        return clouds.as_given(values)
    return values.mean() if reduction == "mean" and values.shape[0] > 1 else values.sum()
