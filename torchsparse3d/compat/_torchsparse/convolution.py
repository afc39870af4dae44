"""Convolution, once a version has chosen the window and the output voxels."""

import math
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._checks import Size3, Triple, as_int, as_triple
from ..._pending import channels_of
from ...geometry import Window
from ...geometry.coordinate_set import UNIT
from .._coordinates import Coordinates, showing
from .._ops import convolve_rows, pointwise
from .._rows import Frame, Rows
from .downsampling import Rule, downsample
from .taps import dense_weight
from .tensors import AnyTensor, TensorBase


class Downsampling(NamedTuple):
    """What a strided layer leaves in `kmaps`, for the transposed layer that undoes it."""

    window: Window
    rule: Rule
    fine: Rows
    fine_coordinates: Coordinates
    coarse: Rows
    coarse_coordinates: Coordinates


def same_voxels(
    x: AnyTensor, kernel: Tensor, bias: Tensor | None, window: Window, transposed: bool
) -> AnyTensor:
    if window.kernel == UNIT:
        _check_kernel(kernel, UNIT)
        return x._with(pointwise(x.feats, kernel, bias, x._coordinates.current()))
    rows = x._rows()
    return x._with(convolve(x.feats, rows, rows, kernel, bias, window, transposed))


def to_coarse(
    x: AnyTensor,
    kmaps: dict[Any, Any],
    kernel: Tensor,
    bias: Tensor | None,
    window: Window,
    rule: Rule,
    frame: Frame,
) -> AnyTensor:
    rows, key = x._rows(), (x.stride, window.kernel, window.stride, window.dilation)
    earlier = kmaps.get(key)
    if earlier and earlier[:3] == (window, rule, rows):
        coarse, coordinates = earlier.coarse, showing(earlier.coarse, earlier.coarse_coordinates)
    else:
        coarse = downsample(rows, rule, frame)
        coordinates = Coordinates(None, coarse)
    out = x._with(convolve(x.feats, rows, coarse, kernel, bias, window, False))
    kmaps[key] = Downsampling(window, rule, rows, x._coordinates, coarse, coordinates)
    out._coordinates, out.stride = coordinates, [a * b for a, b in zip(x.stride, window.stride)]
    return out


def to_fine(
    x: AnyTensor, kmaps: dict[Any, Any], kernel: Tensor, bias: Tensor | None, window: Window
) -> tuple[AnyTensor, Frame]:
    stride = finer_stride(x, window)
    earlier = kmaps.get((stride, window.kernel, window.stride, window.dilation))
    if earlier is None:
        raise ValueError(
            f"a transposed layer needs an earlier layer of kernel size {window.kernel} and stride "
            f"{window.stride} whose input had stride {stride} and shares this tensor's kmaps"
        )
    rows, fine = x._rows(), earlier.fine
    if fine.voxels.device != rows.voxels.device:
        raise ValueError(
            f"a transposed layer got an input on {rows.voxels.device}, but the earlier layer ran "
            f"on {fine.voxels.device}"
        )
    out = x._with(convolve(x.feats, rows, fine, kernel, bias, earlier.window, True))
    out._coordinates, out.stride = showing(fine, earlier.fine_coordinates), stride
    return out, fine.frame


def finer_stride(x: TensorBase, window: Window) -> tuple[int, ...]:
    return tuple([own // step for own, step in zip(x.stride, window.stride)])


def convolve(
    feats: Tensor,
    source: Rows,
    target: Rows,
    kernel: Tensor,
    bias: Tensor | None,
    window: Window,
    transposed: bool,
    generative: bool = False,
) -> Tensor:
    _check_kernel(kernel, window.kernel)
    weight = dense_weight(kernel, window.kernel, generative)
    # Laid out once here, for the backward pass too.
    weight = (weight.transpose(0, 1) if transposed else weight).contiguous()
    if channels_of(feats) != kernel.shape[-2]:
        raise ValueError(
            f"x has {feats.shape[1]} channels, but the kernel takes {kernel.shape[-2]}"
        )
    return convolve_rows(feats, weight, bias, source, target, window, transposed)


def _check_kernel(kernel: Tensor, size: Triple) -> None:
    volume = math.prod(size)
    if not isinstance(kernel, Tensor):
        raise TypeError(f"weight must be a torch.Tensor, got {type(kernel).__name__}")
    if kernel.dim() < 2 or kernel.shape[:-2] not in ([(), (1,)] if volume == 1 else [(volume,)]):
        raise ValueError(
            f"weight must have shape [{volume}, in, out] for kernel size {size}, got "
            f"{list(kernel.shape)}"
        )


def ignore_dilation(dilation: Size3, advice: str = "") -> Triple:
    if as_triple("dilation", dilation) != UNIT:
        warnings.warn(
            f"dilation={dilation} has no effect, as in torchsparse's releases{advice}", stacklevel=3
        )
    return UNIT


class ConvBase(nn.Module):
    """`kernel` is `[V, in_channels, out_channels]`, or a matrix where V is 1."""

    bias: Tensor | None

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size3,
        stride: Size3,
        dilation: Size3,
        bias: bool,
        transposed: bool,
        flat_if_strided: bool,
    ) -> None:
        super().__init__()
        self.in_channels = as_int("in_channels", in_channels)
        self.out_channels = as_int("out_channels", out_channels)
        self.kernel_size = as_triple("kernel_size", kernel_size)
        self.stride = as_triple("stride", stride)
        self.dilation = dilation
        self.transposed = transposed
        self.kernel_volume = math.prod(self.kernel_size)
        is_flat = self.kernel_volume == 1 and (flat_if_strided or self.stride == UNIT)
        shape = (self.kernel_volume, self.in_channels, self.out_channels)
        self.kernel = nn.Parameter(torch.empty(shape[1:] if is_flat else shape))
        self.register_parameter("bias", nn.Parameter(torch.empty(shape[2])) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        channels = self.out_channels if self.transposed else self.in_channels
        bound = 1 / math.sqrt(channels * self.kernel_volume)
        for parameter in (self.kernel, self.bias):
            if parameter is not None:
                nn.init.uniform_(parameter, -bound, bound)

    def extra_repr(self) -> str:
        shown = f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}"
        shown += f", stride={self.stride}" * (self.stride != UNIT)
        return (
            shown + ", bias=True" * (self.bias is not None) + ", transposed=True" * self.transposed
        )
