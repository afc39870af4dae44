"""Sparse convolution."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._checks import FLOATS, Size3, Triple, as_int, as_triple, check_same_device, check_tensor
from ..._eager import is_compiling, whole_or_eager
from ..._pending import current_recorder
from ..._torch import quick_apply
from ...backend import accumulator_dtype
from ...backend.conv import conv, conv_weight_grad, out_channels
from ...geometry import CoordinateSet, KernelMap, Window
from ...geometry.coordinate_set import UNIT
from ...geometry.unread import warn_of_unread_voxels
from ...tensor import SparseTensor, on_voxels, voxels_of
from ._amp import autocast_dtype, wants_grad

# Layouts of a weight, as in csrc/engine/program.h.
TORCH = 0  # that of `conv3d`
CHANNELS_LAST = 1  # [out, *kernel, in], as in spconv and `Linear`
MATRIX = 2  # [in, out] for each tap in turn, whatever its shape says


class ConvSettings(NamedTuple):
    """A layer's arguments, checked once."""

    window: Window
    groups: int
    transposed: bool
    generative: bool
    output_padding: Triple
    default_padding: bool
    off_centre: bool  # such padding is refused unless the layer leaves its input's voxels
    keeps_voxels: bool

    @staticmethod
    def checked(
        window: Window,
        groups: int,
        transposed: bool,
        generative: bool,
        output_padding: Size3,
        default_padding: bool = False,
    ) -> "ConvSettings":
        extra = as_triple("output_padding", output_padding, 0)
        if any(extra) and not transposed:
            raise ValueError("output_padding is for transposed layers only")
        if any(e >= max(s, d) for e, s, d in zip(extra, window.stride, window.dilation)):
            raise ValueError(
                f"output_padding must be below the stride or the dilation, got {extra}"
            )
        same_level = window.stride == UNIT and not generative
        off_centre = same_level and window.padding != window.centred_padding()
        kind = (
            bool(transposed),
            bool(generative),
            extra,
            default_padding,
            off_centre,
            same_level and not off_centre,
        )
        return ConvSettings(window, as_int("groups", groups), *kind)

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickled layer holds its arguments alone, so that the other fields are free to change.
        return ConvSettings.checked, self[:6]

    def route(
        self, voxels: CoordinateSet, target: SparseTensor | None
    ) -> tuple[CoordinateSet, KernelMap]:
        """The layer's output voxels and its links to them."""
        wanted = None
        if target is None and self.keeps_voxels:
            sites = voxels.sites
            return voxels, KernelMap(sites, sites, self.window, self.transposed)
        if target is not None:
            wanted = voxels_of(target, "target")
            if self.generative:
                raise ValueError("target= cannot be used with generative=True")
            if wanted.device != voxels.device:
                raise ValueError(
                    f"target is on device {wanted.device}, but x is on {voxels.device}"
                )
        elif self.off_centre:
            raise ValueError(
                f"a layer that keeps its input's voxels needs padding "
                f"{self.window.centred_padding()}, got {self.window.padding}; use generative=True "
                "or target= for another"
            )
        elif self.default_padding and not self.transposed and not is_compiling():
            warn_of_unread_voxels(voxels, self.window)
        return voxels.through(
            self.window, self.transposed, self.generative, self.output_padding, wanted
        )


def conv3d(
    x: SparseTensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: Size3 = 1,
    padding: Size3 | None = None,
    dilation: Size3 = 1,
    groups: int = 1,
    transposed: bool = False,
    generative: bool = False,
    output_padding: Size3 = 0,
    target: SparseTensor | None = None,
) -> SparseTensor:
    """At its output voxels, torch's `conv3d` (or `conv_transpose3d`) of the dense volume.

    `out[o] = bias + sum over taps t of weight[t] x[stride * o - padding + dilation * t]`, and a
    transposed layer swaps the sides. The output voxels are:

    - at stride 1, the input's;
    - with a stride or `generative`, every site whose window holds an input;
    - if `transposed`, those of the finer level that x was made from;
    - if `transposed` and `generative`, every site that an input reaches;
    - with `target`, the target's.

    Args:
        weight: `[C_out, C_in / groups, Kx, Ky, Kz]`, or `[C_in, C_out / groups, Kx, Ky, Kz]` if
            transposed.
        bias: `[C_out]`.
        padding: by default `dilation * (kernel_size - 1) // 2`.
        output_padding: widens the `spatial_shape` of a transposed generative layer.

    Returns:
        `[M, C_out]` features on the output voxels.

    Example:
        >>> x = ts3.SparseTensor(torch.ones(2, 1), torch.tensor([[0, 0, 0, 0], [0, 1, 0, 0]]))
        >>> F.conv3d(x, torch.ones(1, 1, 3, 3, 3)).feats.tolist()
        [[2.0], [2.0]]
    """
    check_tensor("weight", weight, ("C_out", "C_in / groups", "Kx", "Ky", "Kz"))
    window = Window.checked(tuple(weight.shape[2:]), stride, padding, dilation)
    settings = ConvSettings.checked(
        window, groups, transposed, generative, output_padding, padding is None
    )
    return apply_conv(x, weight, bias, settings, target)


@whole_or_eager
def apply_conv(
    x: SparseTensor,
    weight: Tensor,
    bias: Tensor | None,
    settings: ConvSettings,
    target: SparseTensor | None = None,
) -> SparseTensor:
    voxels, groups = voxels_of(x), settings.groups
    out = None
    if recorder := current_recorder():
        out, kernel_map = settings.route(voxels, target)
        feats = recorder.convolve(x._feats, weight, bias, kernel_map, TORCH, groups)
        if feats is not None:
            return on_voxels(feats, out)
    outputs = checked_channels(x._feats, weight.shape, settings.window, groups, settings.transposed)
    feats = conv_input(x._feats, weight, bias, outputs)
    if out is None:
        out, kernel_map = settings.route(voxels, target)
    return on_voxels(convolve(feats, weight, bias, kernel_map, groups), out)


def kernel_weight(weight: Tensor, layout: int, outputs: int, kernel_map: KernelMap) -> Tensor:
    """The weight as `convolve` takes it: in torch's layout, or with the taps second."""
    if layout == TORCH:
        return weight
    if layout == MATRIX:
        weight = weight.reshape(math.prod(kernel_map.window.kernel), -1, outputs)
        return weight.transpose(0, 1) if kernel_map.transposed else weight.permute(2, 0, 1)
    weight = weight.reshape(outputs, -1, weight.shape[-1])
    if kernel_map.transposed:
        return weight.permute(2, 0, 1).unflatten(2, kernel_map.window.kernel).contiguous()
    return weight


def checked_channels(
    feats: Tensor, shape: Sequence[int], window: Window, groups: int, transposed: bool
) -> int:
    """The output channels of a weight that has `shape` in torch's layout, if it suits the layer."""
    leading, trailing, *kernel = shape
    if (*kernel,) != window.kernel or leading % groups or not leading * trailing:
        raise ValueError(
            f"weight must have kernel size {window.kernel}, some channels, and a first "
            f"dimension that groups={groups} divides, got shape {list(shape)}"
        )
    inputs, outputs = (leading, trailing * groups) if transposed else (trailing * groups, leading)
    if feats.shape[1] != inputs:
        raise ValueError(
            f"x has {feats.shape[1]} channels, but weight of shape {list(shape)} with "
            f"groups={groups} takes {inputs}"
        )
    return outputs


def conv_input(feats: Tensor, weight: Tensor, bias: Tensor | None, outputs: int) -> Tensor:
    """The features, cast if autocast is on, once the operands are known to go together."""
    if bias is not None:
        check_tensor("bias", bias, (outputs,))
    device = feats.device
    if weight.device != device or (bias is not None and bias.device != device):
        check_same_device(x=feats, weight=weight, bias=bias)
    dtype = feats.dtype
    if dtype not in FLOATS:
        raise TypeError(f"x must have floating-point features, got dtype {dtype}")
    cast = autocast_dtype(feats)
    if cast is not None and weight.dtype != torch.float64:
        return feats if dtype == cast else feats.to(cast)
    if weight.dtype != dtype:
        raise TypeError(f"weight has dtype {weight.dtype}, but x has {dtype}")
    if bias is not None and bias.dtype != dtype:
        raise TypeError(f"bias has dtype {bias.dtype}, but x has {dtype}")
    return feats


def convolve(
    feats: Tensor, weight: Tensor, bias: Tensor | None, kernel_map: KernelMap, groups: int
) -> Tensor:
    if wants_grad(feats, weight, bias):
        apply = _Convolve.apply if is_compiling() else _quick_convolve
        return apply(feats, weight, bias, kernel_map, groups)
    return _convolve(feats, weight, bias, kernel_map, groups)


def _convolve(
    feats: Tensor, weight: Tensor, bias: Tensor | None, kernel_map: KernelMap, groups: int
) -> Tensor:
    if kernel_map.comes_in_pieces():
        feats = feats.contiguous()
        out = feats.new_empty(kernel_map.outputs.rows, out_channels(weight, groups, True))
        for piece, table in kernel_map.pieces():
            layout = (table, piece.stop - piece.start, groups, True, False)
            out[piece] = conv(feats, weight, bias, *layout)
        return out
    entries, mirrored, _ = kernel_map.table()
    rows = kernel_map.outputs.coords.shape[0]
    return conv(feats, weight, bias, entries, rows, groups, kernel_map.transposed, mirrored)


class _Convolve(torch.autograd.Function):
    """Bilinear, like its weight gradient, so the two are each other's derivatives of any order."""

    @staticmethod
    def forward(
        ctx: Any,
        feats: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        kernel_map: KernelMap,
        groups: int,
    ) -> Tensor:
        ctx.save_for_backward(feats, weight)
        ctx.layer = (kernel_map, groups, None if bias is None else bias.dtype)
        return _convolve(feats, weight, bias, kernel_map, groups)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        feats, weight = ctx.saved_tensors
        kernel_map, groups, bias_dtype = ctx.layer
        needs_feats, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        grads: list[Tensor | None] = [None] * 5
        grad = grad.contiguous()
        if needs_weight:
            compute = _WeightGrad.apply if wants_grad(feats, grad) else weight_grad
            grads[1] = compute(feats, grad, weight.detach(), kernel_map, groups)
        if needs_feats:
            grads[0] = convolve(grad, weight, None, kernel_map.reversed(), groups)
        if needs_bias:
            grads[2] = _bias_grad(grad, kernel_map, bias_dtype)
        return tuple(grads)


_quick_convolve = quick_apply(_Convolve)


def _bias_grad(grad: Tensor, kernel_map: KernelMap, dtype: torch.dtype) -> Tensor:
    count = kernel_map.outputs.count
    if count is not None:
        grad = grad.where((torch.arange(len(grad), device=grad.device) < count)[:, None], 0)
    return grad.sum(0, dtype=accumulator_dtype(grad.dtype)).to(dtype)


def weight_grad(
    feats: Tensor, grad: Tensor, like: Tensor, kernel_map: KernelMap, groups: int
) -> Tensor:
    """In the shape and dtype of `like`."""
    if kernel_map.comes_in_pieces():
        layout = (list(like.shape), accumulator_dtype(like.dtype), groups, True)
        pieces = kernel_map.pieces()
        parts = (conv_weight_grad(feats, grad[rows].clone(), t, *layout) for rows, t in pieces)
        return functools.reduce(torch.add, parts).to(like.dtype)
    entries, mirrored, _ = kernel_map.table()
    result = conv_weight_grad(
        feats, grad, entries, list(like.shape), like.dtype, groups, kernel_map.transposed
    )
    return result.flip((1,) if like.dim() == 3 else (2, 3, 4)) if mirrored else result


class _WeightGrad(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, feats: Tensor, grad: Tensor, *layer: Any) -> Tensor:
        ctx.save_for_backward(feats, grad)
        ctx.layer = layer[1:]
        return weight_grad(feats, grad, *layer)

    @staticmethod
    def backward(ctx: Any, weight: Tensor) -> tuple[Tensor | None, ...]:
        feats, grad = ctx.saved_tensors
        kernel_map, groups = ctx.layer
        feats_grad = grad_grad = None
        if ctx.needs_input_grad[0]:
            feats_grad = convolve(grad, weight, None, kernel_map.reversed(), groups)
        if ctx.needs_input_grad[1]:
            grad_grad = convolve(feats, weight, None, kernel_map, groups)
        return feats_grad, grad_grad, None, None, None
