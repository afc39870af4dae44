"""The voxels that a strided layer writes."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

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
    low, high = [-_INT32_MAX - 1] * 3, [_INT32_MAX] * 3
    if bounds is Bounds.AS_DENSE and frame.shape is not None:
        low, high = [0] * 3, [size - 1 for size in frame.shape]
    elif bounds is not Bounds.NONE and voxels.rows:
        header = voxels.sites.index().read_header()
        margins = [2 * p - (k - 1) for k, p in zip(window.kernel, window.padding)]
        axes = list(zip(header.low[1:], header.high[1:], margins, window.stride))
        if bounds is Bounds.FROM_LOWEST_INPUT:
            low = [-(-least // s) for least, _, _, s in axes]
        else:
            high = [min((most + margin) // s, _INT32_MAX - 1) for _, most, margin, s in axes]
            low = [int((least - margin) / s) * frame.negative for least, _, margin, s in axes]
    if low == [0] * 3 and min(high) >= 0:
        x, y, z = (most + 1 for most in high)
        sites = voxels.sites.reach(window, False, (x, y, z))
    else:
        sites = voxels.sites.reach(window, False, None)
        sites = sites if bounds is Bounds.NONE else _within(sites, low, high)
    coarse = rows_on(sites, voxels, frame)
    warn_if_emptied(source, coarse, "the scene is too thin for it, unless it is padded")
    return coarse


def rows_on(sites: Sites, source: CoordinateSet, frame: Frame) -> Rows:
    level = (UNIT, frame.native_shape(), source.known_batch_size)
    return Rows(CoordinateSet(sites, source.device, *level), frame)


def _within(sites: Sites, low: Sequence[int], high: Sequence[int]) -> Sites:
    header = sites.index().read_header()
    axes = zip(low, header.low[1:], header.high[1:], high)
    if all(first <= least and most <= last for first, least, most, last in axes):
        return sites
    coords = sites.coords.clone()
    least, most = coords.new_tensor([low, high])
    coords[:, 0].masked_fill_(((coords[:, 1:] < least) | (coords[:, 1:] > most)).any(1), -1)
    return distinct_sites(coords)
