"""What spconv 1 does otherwise than 2: its weight layout, and the state that its tensors share."""

import math

import torch
from torch import Tensor, nn

from ..._checks import as_int
from ..._eager import never_compiled
from ..._pending import unwatched
from .. import spconv
from .._ops import convolve_rows, pointwise
from .._unsupported import refuse
from ..spconv._base import Sizes, WindowLayer
from ..spconv.core import ConvAlgo, checked_input, per_axis

__all__ = [
    "SparseConv2d",
    "SparseConv3d",
    "SparseConvTensor",
    "SparseConvTranspose2d",
    "SparseConvTranspose3d",
    "SparseConvolution",
    "SparseInverseConv2d",
    "SparseInverseConv3d",
    "SparseMaxPool2d",
    "SparseMaxPool3d",
    "SparseSequential",
    "SubMConv2d",
    "SubMConv3d",
]


class SparseConvTensor(spconv.SparseConvTensor):
    """Its `features` can be assigned."""

    @property
    def features(self) -> Tensor:
        return self._features

    @features.setter
    def features(self, features: Tensor) -> None:
        self._features = features

    def _with(self, features: Tensor) -> spconv.SparseConvTensor:
        out = super()._with(features)
        out.__class__ = SparseConvTensor
        return out


class SparseSequential(spconv.SparseSequential):
    """A plain layer replaces the features of the very tensor that it is given, as in the peer."""

    def forward(self, input: object) -> object:
        for layer in self:
            if spconv.modules.is_spconv_module(layer) or not isinstance(input, SparseConvTensor):
                input = layer(input)
            elif len(input.features):
                input.features = layer(input.features)
        return input


class SparseConvolution(WindowLayer):
    """`weight` is `[*kernel_size, in_channels, out_channels]`. `use_hash` and `algo` are ignored.

    A SubM layer whose `indice_key` is known takes the earlier layer's neighbours, whatever its own
    kernel, and reads its first taps for them. Cylinder3D's checkpoints depend on that.
    """

    _NDIM: int
    _SUBM = False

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
        indice_key: object = None,
        use_hash: bool = False,
        algo: ConvAlgo | None = None,
    ) -> None:
        sizes = (kernel_size, stride, padding, dilation)
        super().__init__(self._NDIM, *sizes, self._SUBM, indice_key, algo, False, None)
        if groups != 1:
            refuse(f"groups={groups}", "spconv has no groups either; torchsparse3d.nn.Conv3d has")
        self.in_channels = as_int("in_channels", in_channels)
        self.out_channels = as_int("out_channels", out_channels)
        self.output_padding = per_axis("output_padding", 0, self.ndim, 0)
        self.weight = nn.Parameter(torch.empty(*self.kernel_size, in_channels, out_channels))
        self.bias = nn.Parameter(torch.empty(out_channels)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.kaiming_uniform_(self.weight, math.sqrt(5))
        if self.bias is not None:
            bound = 1 / math.sqrt(self.weight[..., 0].numel())
            nn.init.uniform_(self.bias, -bound, bound)

    @never_compiled
    @unwatched
    def forward(self, input: SparseConvTensor) -> spconv.SparseConvTensor:
        x, taps = checked_input(input), self.weight.flatten(0, -3)
        if len(taps) == 1:  # whatever the stride
            return x._with(pointwise(x.features, taps[0], self.bias))
        rows, out = x._rows(), x._with(x.features)
        earlier = x.indice_dict.get(self.indice_key)
        if self.subm and earlier is not None and earlier.is_subm:
            target, window, transposed = rows, earlier._window, False
            if len(taps) < math.prod(window.kernel):
                self._refuse_sharing(earlier)
        else:
            if earlier is not None and not (self.subm or self.inverse):
                del x.indice_dict[self.indice_key]  # the same tensor is given a second time
            target = self._advance(out, rows)
            window, transposed = self._taps(x)
            x.indice_dict.update(out.indice_dict)  # one dict serves the input and all made from it
            out.indice_dict = x.indice_dict
        weight = taps[: math.prod(window.kernel)].permute((1, 2, 0) if transposed else (2, 1, 0))
        weight = weight.unflatten(2, window.kernel).contiguous()
        layer = (weight, self.bias, rows, target, window, transposed)
        out._features = convolve_rows(x.features, *layer)
        return out


class SparseConv2d(SparseConvolution):
    _NDIM = 2


class SparseConv3d(SparseConvolution):
    _NDIM = 3


class SubMConv2d(SparseConvolution):
    _NDIM, _SUBM = 2, True


class SubMConv3d(SparseConvolution):
    _NDIM, _SUBM = 3, True


class SparseConvTranspose2d(SparseConvolution):
    _NDIM, transposed = 2, True


class SparseConvTranspose3d(SparseConvolution):
    _NDIM, transposed = 3, True


class _Inverse(SparseConvolution):
    inverse = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        indice_key: object,
        bias: bool = True,
        algo: ConvAlgo | None = None,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, bias=bias, indice_key=indice_key)


class SparseInverseConv2d(_Inverse):
    _NDIM = 2


class SparseInverseConv3d(_Inverse):
    _NDIM = 3


class SparseMaxPool2d(spconv.SparseMaxPool2d):
    """The stride defaults to 1."""

    def __init__(
        self, kernel_size: Sizes, stride: Sizes = 1, padding: Sizes = 0, dilation: Sizes = 1
    ) -> None:
        super().__init__(kernel_size, stride, padding, dilation)


class SparseMaxPool3d(spconv.SparseMaxPool3d):
    """The stride defaults to 1."""

    def __init__(
        self, kernel_size: Sizes, stride: Sizes = 1, padding: Sizes = 0, dilation: Sizes = 1
    ) -> None:
        super().__init__(kernel_size, stride, padding, dilation)
