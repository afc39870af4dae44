"""`spconv.pytorch.conv`: the convolutions."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ..._checks import as_int
from ..._eager import never_compiled
from ..._pending import Pending, state, unwatched
from ...geometry import Window
from ...nn.functional.conv import CHANNELS_LAST
from .._ops import convolve_rows, pointwise
from .._unsupported import refuse, unsupported
from ._base import Sizes, WindowLayer
from .core import ConvAlgo, SparseConvTensor, checked_input, per_axis

__all__ = [
    "SparseConv1d",
    "SparseConv2d",
    "SparseConv3d",
    "SparseConv4d",
    "SparseConvTranspose1d",
    "SparseConvTranspose2d",
    "SparseConvTranspose3d",
    "SparseConvTranspose4d",
    "SparseConvolution",
    "SparseInverseConv1d",
    "SparseInverseConv2d",
    "SparseInverseConv3d",
    "SparseInverseConv4d",
    "SubMConv1d",
    "SubMConv2d",
    "SubMConv3d",
    "SubMConv4d",
]


class SparseConvolution(WindowLayer):
    """The base of every convolution. `weight` is `[out_channels, *kernel_size, in_channels]`.

    `algo`, `fp32_accum` and `large_kernel_fast_algo` are ignored.
    """

    bias: Tensor | None

    def __init__(
        self,
        ndim: int,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes = 3,
        stride: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        subm: bool = False,
        output_padding: Sizes = 0,
        transposed: bool = False,
        inverse: bool = False,
        indice_key: Any = None,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        record_voxel_count: bool = False,
        act_type: Any = None,
        act_alpha: float = 0,
        act_beta: float = 0,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        sizes = (kernel_size, stride, padding, dilation)
        counted = record_voxel_count and not inverse
        super().__init__(ndim, *sizes, subm, indice_key, algo, counted, name)
        if groups != 1:
            refuse(f"groups={groups}", "spconv has no groups either; torchsparse3d.nn.Conv3d has")
        if act_type is not None and getattr(act_type, "name", None) != "None_":
            refuse(f"act_type={act_type}", "put the activation after the layer, where it is fused")
        self.in_channels = as_int("in_channels", in_channels)
        self.out_channels = as_int("out_channels", out_channels)
        self.output_padding = per_axis("output_padding", output_padding, ndim, 0)
        self.groups = groups
        self.transposed = transposed
        self.inverse = inverse
        self.fp32_accum = fp32_accum
        self.conv1x1 = max(self.kernel_size) == 1 and (subm or max(self.stride) == 1)
        if self.conv1x1 and not subm and any(self.padding):
            raise ValueError(f"a layer of kernel size and stride 1 needs padding 0, got {padding}")
        shape = (self.out_channels, *self.kernel_size, self.in_channels)
        self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.register_parameter(
            "bias", nn.Parameter(self.weight.new_empty(self.out_channels)) if bias else None
        )
        if counted and not subm:
            self.to(self.weight.device)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.weight[0].numel())
        for parameter in (self.weight, self.bias):
            if parameter is not None:
                nn.init.uniform_(parameter, -bound, bound)

    def is_inverseable(self) -> bool:
        return self.indice_key is not None and not self.subm

    @never_compiled
    def forward(
        self, input: SparseConvTensor, add_input: SparseConvTensor | None = None
    ) -> SparseConvTensor:
        out = apply_layer(self, input if type(input) is SparseConvTensor else checked_input(input))
        return out if add_input is None else out + add_input

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Also takes a layer that spconv itself pickled."""
        super().__setstate__(state)
        activation = state.get("act_type")
        if activation is not None and int(activation):
            refuse(f"act_type={activation}", "save the model before it is fused")
        weight = self._parameters.get("weight")
        shape = (self.out_channels, *self.kernel_size, self.in_channels)
        if weight is not None and weight.shape != shape and sorted(weight.shape) == sorted(shape):
            raise ValueError(
                "this layer was saved by an spconv before 2.2, in another layout: "
                "save its state_dict() there, and see torchsparse3d.compat.convert_state_dict"
            )

    def _load_weight_different_layout(self, *_: Any) -> None:
        """spconv's pickles name this hook, which does nothing in its default settings."""

    def extra_repr(self) -> str:
        shown = f"{self.in_channels}, {self.out_channels}, {super().extra_repr()}"
        return shown + ", bias=False" * (self.bias is None)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        errors = args[-1]
        known = len(errors)
        super()._load_from_state_dict(state, prefix, *args)
        # Frameworks replace the base class's method with one that loads older layouts.
        if len(errors) == known:
            return
        shape, own = getattr(state.get(prefix + "weight"), "shape", ()), self.weight.shape
        if shape != own and sorted(shape) == sorted(own):
            errors.append(
                f"{prefix}weight may be in the layout of an spconv before 2.2: see "
                "torchsparse3d.compat.convert_state_dict"
            )


def apply_layer(conv: Any, x: SparseConvTensor) -> SparseConvTensor:
    try:  # a tenth of the time of Module.__getattr__
        weight, bias = conv._parameters["weight"], conv._parameters["bias"]
    except KeyError:
        weight, bias = conv.weight, conv.bias
    earlier = x.indice_dict.get(conv.indice_key)
    if earlier is not None and conv._shares_map_with(earlier) and not conv.conv1x1:
        out = _on_shared_map(x, weight, bias, earlier._window, conv.ndim)
        if out is not None:
            return x._with(out)
    return _apply_any_layer(conv, x, weight, bias)


def _on_shared_map(
    x: SparseConvTensor, weight: Tensor, bias: Tensor | None, window: Window, axes: int
) -> Tensor | None:
    """The short way for the usual layer, which reuses an earlier one's map. None for any other."""
    feats, recorder = x._features, state.recorder
    if (recorder and type(feats) is not Pending) or (rows := x._rows()).frame.axes != axes:
        return None
    if recorder is None:
        return convolve_rows(feats, weight, bias, rows, rows, window, False, CHANNELS_LAST)
    if rows.spread is not None:
        return None
    sites = rows.voxels.sites
    kernel_map = (sites, sites, window, False, None)
    return recorder.convolve(feats, weight, bias, kernel_map, CHANNELS_LAST, 1)


@unwatched
def _apply_any_layer(
    conv: Any, x: SparseConvTensor, weight: Tensor, bias: Tensor | None
) -> SparseConvTensor:
    if conv.conv1x1:  # spconv reads this layer's weight as [in, out], whatever its shape says
        rows, shape = x._coordinates.current(), (conv.in_channels, conv.out_channels)
        return x._with(pointwise(x._features, weight, bias, rows, shape))
    source, out = x._rows(), x._with(x._features)
    target = conv._advance(out, source)
    window, transposed = conv._taps(x)
    sides = (source, target, window, transposed)
    out._features = convolve_rows(x._features, weight, bias, *sides, CHANNELS_LAST)
    return out


class _Regular(SparseConvolution):
    _NDIM: int
    _TRANSPOSED = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        indice_key: Any = None,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        record_voxel_count: bool = False,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(
            self._NDIM,
            *(in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias),
            transposed=self._TRANSPOSED,
            indice_key=indice_key,
            algo=algo,
            fp32_accum=fp32_accum,
            record_voxel_count=record_voxel_count,
            name=name,
        )


class _Submanifold(SparseConvolution):
    _NDIM: int

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        indice_key: Any = None,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(
            self._NDIM,
            *(in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias),
            subm=True,
            indice_key=indice_key,
            algo=algo,
            fp32_accum=fp32_accum,
            name=name,
        )


class _Inverse(SparseConvolution):
    _NDIM: int

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        indice_key: Any,
        bias: bool = True,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(
            self._NDIM,
            *(in_channels, out_channels, kernel_size),
            bias=bias,
            inverse=True,
            indice_key=indice_key,
            algo=algo,
            fp32_accum=fp32_accum,
            name=name,
        )


class SubMConv1d(_Submanifold):
    _NDIM = 1


class SubMConv2d(_Submanifold):
    _NDIM = 2


class SubMConv3d(_Submanifold):
    """Keeps its input's rows. Stride and padding are ignored."""

    _NDIM = 3


class SparseConv1d(_Regular):
    _NDIM = 1


class SparseConv2d(_Regular):
    _NDIM = 2


class SparseConv3d(_Regular):
    """Writes every site whose window holds an input."""

    _NDIM = 3


class SparseConvTranspose1d(_Regular):
    _NDIM = 1
    _TRANSPOSED = True


class SparseConvTranspose2d(_Regular):
    _NDIM = 2
    _TRANSPOSED = True


class SparseConvTranspose3d(_Regular):
    """Writes every site that an input reaches."""

    _NDIM = 3
    _TRANSPOSED = True


class SparseInverseConv1d(_Inverse):
    _NDIM = 1


class SparseInverseConv2d(_Inverse):
    _NDIM = 2


class SparseInverseConv3d(_Inverse):
    """Returns to the input rows of the earlier layer with the same `indice_key`."""

    _NDIM = 3


_ADVICE = "use one, two or three dimensions"
SubMConv4d = unsupported("SubMConv4d", _ADVICE)
SparseConv4d = unsupported("SparseConv4d", _ADVICE)
SparseConvTranspose4d = unsupported("SparseConvTranspose4d", _ADVICE)
SparseInverseConv4d = unsupported("SparseInverseConv4d", _ADVICE)
