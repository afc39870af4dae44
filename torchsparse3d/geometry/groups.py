"""Sorts voxels along curves, and into the groups within which attention works."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from .._checks import Triple, check_fits_in_memory
from .._eager import outside_modes
from .._torch import current_stream_handle
from ..backend import index as native
from ..backend.attention import Groups, patch_starts, sort_along_curves
from .coordinate_set import CoordinateSet
from .sites import Sites, distinct_sites
from .window import POINTWISE

_KEY_BITS = 126
_MOST_DEPTH = 33  # by default, of int32 coordinates

_Value = TypeVar("_Value")
_CACHES: "weakref.WeakKeyDictionary[Sites, dict[Hashable, Any]]" = weakref.WeakKeyDictionary()


class Curve(NamedTuple):
    order: str
    depth: int | None = None
    halvings: int = 0  # without a depth: how far below the default one of the finest level
    among: tuple[str, ...] = ()  # orders, with this one, that a GPU sorts in the same launch


@outside_modes
def cached(voxels: CoordinateSet, key: Hashable, build: Callable[[], _Value]) -> _Value:
    """Kept for as long as the voxels are. Each stream builds its own, so none waits for another."""
    coords = voxels.sites.coords
    cache = _CACHES.setdefault(voxels.sites, {})
    key = (key, coords.is_cuda and current_stream_handle(coords.get_device()))
    if key not in cache:
        with torch.inference_mode(False):  # a training step may save it for its gradient
            cache[key] = build()
    return cache[key]


def curve_order(voxels: CoordinateSet, curve: Curve, finest: CoordinateSet | None = None) -> Tensor:
    """int64 [N]: the rows by sample, and then along the curve."""
    finest, sites = finest or voxels, voxels.sites
    names = curve.among if curve.among and sites.coords.is_cuda else (curve.order,)

    def build() -> tuple[Tensor, ...]:
        operands = (sites.coords, sites.count, sites.index(), finest.sites.index())
        _check_depth(voxels, curve, finest)

        def sort() -> Tensor:
            return sort_along_curves(*operands, names, curve.depth, curve.halvings)

        return (sort() if sites.budget is None else sites.budget.build_table(sort)).unbind()

    return cached(voxels, (names, curve.depth, curve.halvings), build)[names.index(curve.order)]


def _check_depth(voxels: CoordinateSet, curve: Curve, finest: CoordinateSet) -> None:
    if finest.sites.count is not None:  # a CUDA graph cannot look
        return
    if curve.depth is None and 3 * _MOST_DEPTH + voxels.batch_size.bit_length() <= _KEY_BITS:
        return  # the host need not wait for the header
    header = cached(finest, "header", finest.sites.index().read_header)
    highest = max(0, *(high - min(low, 0) for low, high in zip(header.low[1:], header.high[1:])))
    if curve.depth is not None and highest >> curve.depth:
        raise ValueError(
            f"depth must be at least {highest.bit_length()} for coordinates that reach {highest}, "
            f"got {curve.depth}"
        )
    depth = max(curve.depth or 0, (highest + 1).bit_length())
    if 3 * depth + voxels.batch_size.bit_length() > _KEY_BITS:
        raise ValueError(f"too many samples for a curve of depth {depth}: {voxels.batch_size}")


def sample_groups(voxels: CoordinateSet) -> Groups:
    def build() -> Groups:
        samples, order = voxels.sample_of_row().sort(stable=True)
        return _disjoint(voxels, order, voxels.sample_starts(samples), voxels.rows)

    return cached(voxels, ("samples", voxels.batch_size), build)


def window_groups(voxels: CoordinateSet, window: Triple, shift: Triple) -> Groups:
    def build() -> Groups:
        sites = voxels.sites
        sites.index()
        columns = zip(sites.coords.long().unbind(1), (1, *window), (0, *shift))
        cells = torch.stack([(column + by % size) // size for column, size, by in columns], 1).int()
        if sites.budget is not None and sites.budget.streams:  # indexes are built on the first
            sites.budget.streams[0].wait_stream(torch.cuda.current_stream())
        windows = distinct_sites(cells, count=sites.count, budget=sites.budget)
        count = windows.coords.shape[0]
        numbers = native.neighbors(cells, sites.count, POINTWISE.flat(), True, windows.index())[0]
        numbers, order = numbers.where(numbers >= 0, count).sort(stable=True)
        starts = torch.searchsorted(numbers, torch.arange(count + 1, device=order.device))
        return _disjoint(voxels, order, starts, window[0] * window[1] * window[2])

    return cached(voxels, ("windows", window, shift), build)


def _disjoint(voxels: CoordinateSet, order: Tensor, starts: Tensor, most: int) -> Groups:
    if voxels.sites.count is None and voxels.rows:
        most = int(starts.diff().max())
    return Groups(order, starts, starts[:-1], min(most, voxels.rows))


def patch_groups(voxels: CoordinateSet, order: Tensor, patch: int) -> Groups:
    """Runs of `patch` rows of any `order` by sample. Empty ones fill up a bound on their number."""
    sites, samples, patch = voxels.sites, voxels.batch_size, min(patch, voxels.rows)

    def build() -> tuple[Tensor, Tensor]:
        check_fits_in_memory("a result for batch_size samples", 32 * samples, order.device)
        return patch_starts(sites.coords, sites.count, order, samples, max(patch, 1))

    return Groups(order, *cached(voxels, ("patches", patch, samples), build), patch)
