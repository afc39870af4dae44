"""The windows and output voxels of versions 1.4 and 2.0."""

import functools
from typing import Any

from torch import Tensor

from ....._checks import Size3, as_triple
from ....._eager import never_compiled
from ....._pending import unwatched
from .....geometry import Window
from .....geometry.coordinate_set import UNIT
from ...._rows import Frame, index_rows
from ...._torchsparse.convolution import ignore_dilation, same_voxels, to_coarse, to_fine
from ...._torchsparse.downsampling import Bounds, Rule, downsample, tiles_space
from ...._torchsparse.tensors import checked_input
from ...tensor import SparseTensor


@never_compiled
@unwatched
def conv3d(
    input: SparseTensor,
    weight: Tensor,
    kernel_size: Size3,
    bias: Tensor | None = None,
    stride: Size3 = 1,
    dilation: Size3 = 1,
    transposed: bool = False,
    epsilon: Any = None,
    mm_thresh: Any = None,
    kmap_mode: Any = None,
    *,
    apply_dilation: bool = False,
) -> SparseTensor:
    """Output o reads input `stride * o + tap - (kernel_size - 1) // 2`, each in its level's units.

    `weight` is `[V, in, out]`. `dilation` counts only with `apply_dilation`, and the three
    arguments after `transposed` are ignored.
    """
    x = checked_input(input, SparseTensor)
    if not apply_dilation:
        dilation = ignore_dilation(dilation, "; set apply_dilation to change that")
    sizes = (as_triple("kernel_size", kernel_size), as_triple("stride", stride))
    window = _window(*sizes, as_triple("dilation", dilation))
    if window.stride == UNIT:
        out = same_voxels(x, weight, bias, window, transposed)
    elif transposed:
        out = to_fine(x, x.kmaps, weight, bias, window)[0]
    else:
        out = to_coarse(
            x, x.kmaps, weight, bias, window, _rule(window), _coarse(x._frame(), window)
        )
    if out.stride not in out.cmaps:
        out.cmaps[out.stride] = out.coords
    return out


@never_compiled
def spdownsample(
    coords: Tensor, stride: Size3 = 2, kernel_size: Size3 = 2, tensor_stride: Size3 = 1
) -> Tensor:
    """The coordinates that a strided layer writes, sorted by (batch, x, y, z)."""
    window = Window.checked(kernel_size, stride, None, 1)
    frame = SparseTensor(None, coords, tensor_stride)._frame()
    rows = index_rows(coords, frame, report_duplicates=False)
    return downsample(rows, _rule(window), _coarse(frame, window)).shown()


@functools.cache
def _window(kernel: Any, stride: Any, dilation: Any) -> Window:
    padding = [(k - 1) // 2 * d for k, d in zip(kernel, dilation)]
    return Window.checked(kernel, stride, padding, dilation)


def _rule(window: Window) -> Rule:
    if tiles_space(window):
        return Rule.by_division(window.stride)
    # The offsets are added to the inputs here, which mirrors the window of an even kernel.
    x, y, z = (k // 2 for k in window.kernel)
    return Rule(Window(window.kernel, window.stride, (x, y, z), UNIT), Bounds.FROM_LOWEST_INPUT)


def _coarse(frame: Frame, window: Window) -> Frame:
    x, y, z = (unit * step for unit, step in zip(frame.unit, window.stride))
    return frame._replace(unit=(x, y, z))
