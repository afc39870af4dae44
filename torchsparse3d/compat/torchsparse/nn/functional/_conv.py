"""Version 2.1's windows and output voxels."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from ....._checks import Size3, Triple, as_triple, check_choice
from ....._eager import never_compiled
from ....._pending import Pending, unwatched
from .....geometry import Window
from .....geometry.coordinate_set import UNIT
from .....nn.functional._amp import autocast_dtype
from ...._coordinates import Coordinates
from ...._rows import index_rows
from ...._torchsparse import convolution as shared
from ...._torchsparse.downsampling import Bounds, Rule, downsample, rows_on, tiles_space
from ...._torchsparse.tensors import checked_input
from ...tensor import SparseTensor, range_of
from .conv_config import get_global_conv_config

_ON_THE_FLY = "hashmap_on_the_fly"
_UNBOUNDED = 2**31 - 1


@never_compiled
@unwatched
def conv3d(
    input: SparseTensor,
    weight: Tensor,
    kernel_size: Size3,
    bias: Tensor | None = None,
    stride: Size3 = 1,
    padding: Size3 = 0,
    dilation: Size3 = 1,
    config: Any = None,
    transposed: bool = False,
    generative: bool = False,
    training: bool = False,
) -> SparseTensor:
    """`weight` is `[V, in, out]`. A strided layer reads `stride * o - padding + tap` by default.

    With `kmap_mode="hashmap"` in the config, taps are centred whatever the padding. `dilation` has
    no effect. If either the features or the weight is 16 bits wide, so is the result.
    """
    x = checked_input(input, SparseTensor)
    if generative and not transposed:
        raise ValueError("generative=True needs transposed=True")
    shared.ignore_dilation(dilation)
    config = config or get_global_conv_config() or {}
    window, rule = _plan(
        as_triple("kernel_size", kernel_size),
        as_triple("stride", stride),
        as_triple("padding", padding, 0),
        "hashmap" if generative else config.get("kmap_mode", _ON_THE_FLY),
        config.get("downsample_mode", "spconv"),
    )
    x, weight, bias = _in_one_dtype(x, weight, bias)
    caches = x._caches
    if generative:
        out = _generate(x, weight, bias, window)
    elif window.stride == UNIT:
        out = shared.same_voxels(x, weight, bias, window, transposed)
    else:
        if transposed:
            out, frame = shared.to_fine(x, caches.kmaps, weight, bias, window)
        else:
            frame = x._frame()
            if frame.shape is not None:
                padded = window._replace(padding=as_triple("padding", padding, 0))
                frame = frame._replace(
                    shape=padded.output_shape(frame.native_shape(), False, (0, 0, 0))
                )
            out = shared.to_coarse(x, caches.kmaps, weight, bias, window, rule, frame)
        out.spatial_range = range_of(frame)
    if generative or out.stride not in caches.cmaps:
        caches.cmaps[out.stride] = (out.coords, out.spatial_range)
    return out


@never_compiled
def spdownsample(
    _coords: Tensor,
    stride: Size3 = 2,
    kernel_size: Size3 = 2,
    padding: Size3 = 0,
    spatial_range: Any = None,
    downsample_mode: str = "spconv",
) -> Tensor:
    """The sorted coordinates of a layer in `"hashmap"` mode. `spatial_range` is the output's."""
    window = Window.checked(kernel_size, stride, padding, 1)
    _, rule = _plan(window.kernel, window.stride, window.padding, "hashmap", downsample_mode)
    rows = index_rows(_coords, SparseTensor(None, _coords)._frame(), report_duplicates=False)
    return downsample(rows, rule, SparseTensor(None, None, 1, spatial_range)._frame()).shown()


@functools.cache
def _plan(
    kernel: Triple, stride: Triple, padding: Triple, kmap_mode: str, downsample_mode: str
) -> tuple[Window, Rule]:
    check_choice("kmap_mode", kmap_mode, (_ON_THE_FLY, "hashmap"))
    check_choice("downsample_mode", downsample_mode, ("spconv", "minkowski"))
    padded = Window.checked(kernel, stride, padding, 1)
    centred = Window.checked(kernel, stride, None, 1)
    rule = Rule(padded, Bounds.AS_DENSE)
    if kmap_mode == "hashmap":
        divides = downsample_mode == "minkowski" or tiles_space(padded)
        return centred, Rule.by_division(stride) if divides else rule
    if stride != UNIT:
        return padded, rule
    return centred if math.prod(kernel) % 2 else Window.checked(kernel, 1, 0, 1), rule


def _in_one_dtype(x: SparseTensor, weight: Any, bias: Any) -> tuple[SparseTensor, Any, Any]:
    feats = x.feats
    is_tensor = type(feats) is Pending or isinstance(feats, Tensor)
    if not (is_tensor and isinstance(weight, Tensor)) or feats.dtype == weight.dtype:
        return x, weight, bias
    narrow = min(feats.dtype, weight.dtype, key=lambda dtype: dtype.itemsize)
    if narrow not in (torch.float16, torch.bfloat16) or autocast_dtype(feats) is not None:
        return x, weight, bias
    return x._with(feats.to(narrow)), weight.to(narrow), None if bias is None else bias.to(narrow)


def _generate(x: SparseTensor, kernel: Tensor, bias: Tensor | None, window: Window) -> SparseTensor:
    """Every site `stride * i + tap - (kernel_size - 1) // 2`, in a range `stride` times as wide."""
    rows = x._rows()
    frame = rows.frame
    if frame.shape is not None:
        frame = frame._replace(shape=tuple(n * s for n, s in zip(frame.shape, window.stride)))
    clip = frame.native_shape() or (None if frame.negative else (_UNBOUNDED,) * 3)
    fine = rows_on(rows.voxels.sites.reach(window, True, clip), rows.voxels, frame)
    out = x._with(shared.convolve(x.feats, rows, fine, kernel, bias, window, True, True))
    out._coordinates, out.stride = Coordinates(None, fine), shared.finer_stride(x, window)
    out.spatial_range = range_of(frame)
    return out
