"""The voxels that a strided layer writes."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..._checks import Triple
from ..._eager import outside_modes
from ...geometry import CoordinateSet, Sites, Window
from ...geometry.coordinate_set import UNIT
from ...geometry.sites import distinct_sites
from .._rows import Frame, Rows, warn_if_emptied

_INT32_MAX = 2**31 - 1


class Bounds(enum.Enum):
    NONE = enum.auto()
    FROM_LOWEST_INPUT = enum.auto()
    AS_DENSE = enum.auto()  # the output's range, or else the one that the inputs' extent gives


class Rule(NamedTuple):
    """The sites that `window` reaches, within bounds. The layer's taps may have another window."""

    window: Window
    bounds: Bounds

    @staticmethod
    def by_division(stride: Triple) -> "Rule":
        return Rule(Window(stride, stride, (0, 0, 0), UNIT), Bounds.NONE)


def tiles_space(window: Window) -> bool:
    return all(s in (1, k) for k, s in zip(window.kernel, window.stride))


@outside_modes
def downsample(source: Rows, rule: Rule, frame: Frame) -> Rows:
    """`frame` is the output's."""
    voxels, (window, bounds) = source.voxels, rule
    sites = voxels.sites
    if bounds is Bounds.NONE:
        sites = sites.reach(window, False, None)
    elif bounds is Bounds.AS_DENSE and frame.shape is not None and min(frame.shape) > 0:
        sites = sites.reach(window, False, frame.native_shape())
    else:
        low, high = _limits(sites, rule, frame)
        if sites.budget is None and low == [0] * 3 and min(high) >= 0:
            x, y, z = (min(most + 1, _INT32_MAX) for most in high)
            sites = sites.reach(window, False, (x, y, z))
        else:
            sites = _within(sites.reach(window, False, None), low, high)
    coarse = rows_on(sites, voxels, frame)
    warn_if_emptied(source, coarse, "the scene is too thin for it, unless it is padded")
    return coarse


def rows_on(sites: Sites, source: CoordinateSet, frame: Frame) -> Rows:
    level = (UNIT, frame.native_shape(), source.known_batch_size)
    return Rows(CoordinateSet(sites, source.device, *level), frame)


def _limits(sites: Sites, rule: Rule, frame: Frame) -> tuple[list[Any], list[Any]]:
    """The lowest and highest output along each axis. In a captured graph they are tensors."""
    window, bounds = rule
    if bounds is Bounds.AS_DENSE and frame.shape is not None:
        return [0] * 3, [size - 1 for size in frame.shape]

    def from_extent(extent: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        margins = [2 * p - (k - 1) for k, p in zip(window.kernel, window.padding)]
        axes = list(zip(extent[1:4], extent[5:8], margins, window.stride))
        if bounds is Bounds.FROM_LOWEST_INPUT:
            return [-(-least // s) for least, _, _, s in axes], [_INT32_MAX] * 3
        low = [_toward_zero(least - margin, s) * frame.negative for least, _, margin, s in axes]
        return low, [(most + margin) // s for _, most, margin, s in axes]

    index = sites.index()
    if sites.count is not None and sites.budget is not None:
        return sites.budget.build_coords(lambda: from_extent(index.device_extent().long().unbind()))
    header = index.read_header()
    return from_extent(header.low + header.high if sites.rows else (0,) * 8)


def _toward_zero(value: Any, divisor: int) -> Any:
    return (value + (value < 0) * (divisor - 1)) // divisor


def _within(sites: Sites, low: Sequence[Any], high: Sequence[Any]) -> Sites:
    def marked() -> Tensor:
        coords = sites.coords.clone()
        for axis, least, most in zip(coords[:, 1:].long().unbind(1), low, high):
            coords[:, 0].masked_fill_((axis < least) | (axis > most), -1)
        return coords

    # A captured module must derive the same sets whatever its input.
    if sites.budget is not None:
        coords = sites.budget.build_coords(marked)
        return distinct_sites(coords, count=sites.count, budget=sites.budget)
    header = sites.index().read_header()
    axes = zip(low, header.low[1:], header.high[1:], high)
    if all(first <= least and most <= last for first, least, most, last in axes):
        return sites
    return distinct_sites(marked())
