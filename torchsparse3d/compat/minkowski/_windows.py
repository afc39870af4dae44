"""The layers that have a kernel: convolutions and local pools."""

import math

import torch
from torch import Tensor, nn

from ..._checks import as_int
from ..._eager import never_compiled
from ..._pending import channels_of, unwatched
from ...backend import accumulator_dtype
from ...engine.recorder import Recorder, record_container
from ...geometry import KernelMap
from ...nn.functional._links import Links
from ...nn.functional.conv import (
    MATRIX,
    TORCH,
    checked_channels,
    conv_input,
    convolve,
    kernel_weight,
)
from .._ops import pointwise
from ._kernel import KernelGenerator, RegionType, Sizes, places_in_cube
from ._level import Level, Route
from ._manager import CoordinateMapKey, output_stride
from ._tensors import SparseTensor

__all__ = [
    "MinkowskiAvgPooling",
    "MinkowskiAvgUnpooling",
    "MinkowskiChannelwiseConvolution",
    "MinkowskiConvolution",
    "MinkowskiConvolutionBase",
    "MinkowskiConvolutionTranspose",
    "MinkowskiGenerativeConvolutionTranspose",
    "MinkowskiMaxPooling",
    "MinkowskiModuleBase",
    "MinkowskiPoolingTranspose",
    "MinkowskiSumPooling",
]

Target = Tensor | CoordinateMapKey | SparseTensor | None


class MinkowskiModuleBase(nn.Module):
    pass


class _WindowLayer(MinkowskiModuleBase):
    is_transpose = False

    def __init__(
        self,
        kernel_size: Sizes = -1,
        stride: Sizes = 1,
        dilation: Sizes = 1,
        kernel_generator: KernelGenerator | None = None,
        dimension: int | None = None,
    ) -> None:
        super().__init__()
        self.kernel_generator = kernel_generator or KernelGenerator(
            kernel_size, stride, dilation, dimension=dimension
        )
        self.dimension = self.kernel_generator.dimension

    def _check(self, x: SparseTensor) -> None:
        name = type(self).__name__
        if not isinstance(x, SparseTensor):
            raise TypeError(f"{name} takes a MinkowskiEngine.SparseTensor, got {type(x).__name__}")
        if self.dimension != x.D:
            raise ValueError(f"{name} has dimension {self.dimension}, but its input has {x.D}")

    def _levels(self, x: SparseTensor, target: Target) -> tuple[Level, Level, CoordinateMapKey]:
        """The input's map, and the output's with its key."""
        self._check(x)
        manager, source, kernel = x._manager, x._level(), self.kernel_generator
        if target is None:
            key = manager._output_key(x.coordinate_key, kernel, self.is_transpose)
        elif isinstance(target, Tensor):
            stride = output_stride(source.stride, kernel, self.is_transpose)
            key, _ = manager.insert_and_map(target.to(x.device), stride)
        elif isinstance(target, SparseTensor):
            x._check_manager(target)
            key = target.coordinate_key
        else:
            key = target
        return source, manager._level(key), key

    def extra_repr(self) -> str:
        return repr(self.kernel_generator)


class MinkowskiConvolutionBase(_WindowLayer):
    """`kernel` is `[taps, in, out]`, or `[in, out]` for one tap at stride 1."""

    _groups = 1

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes = -1,
        stride: Sizes = 1,
        dilation: Sizes = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        expand_coordinates: bool = False,
        convolution_mode: object = None,
        dimension: int | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, dilation, kernel_generator, dimension)
        self.in_channels = as_int("in_channels", in_channels)
        self.out_channels = as_int("out_channels", out_channels)
        kernel = self.kernel_generator
        kernel.expand_coordinates = expand_coordinates
        self.use_mm = kernel.kernel_volume == max(kernel.kernel_stride) == 1
        self.kernel = nn.Parameter(torch.empty(self._kernel_shape()))
        self.bias = nn.Parameter(torch.empty(1, self.out_channels)) if bias else None
        self.reset_parameters(self.is_transpose)

    def _kernel_shape(self) -> tuple[int, ...]:
        shape = (self.kernel_generator.kernel_volume, self.in_channels, self.out_channels)
        return shape[1:] if self.use_mm else shape

    def reset_parameters(self, is_transpose: bool = False) -> None:
        channels = self.out_channels if is_transpose else self.in_channels
        bound = 1 / math.sqrt(channels * self.kernel_generator.kernel_volume)
        for parameter in self.parameters(recurse=False):
            nn.init.uniform_(parameter, -bound, bound)

    def _operands_on(self, x: SparseTensor) -> tuple[Tensor | None, KernelMap, bool] | None:
        """For the recorder, if this is the usual layer of a residual block on x's voxels."""
        kernel, level = self.kernel_generator, x._level()
        is_usual = kernel.region_type == RegionType.HYPER_CUBE and max(kernel.kernel_stride) == 1
        if not is_usual or kernel.expand_coordinates or self.bias is not None:
            return None
        if self.dimension != len(level.stride):
            return None
        return self._parameters.get("kernel"), level.own_map(kernel), self.use_mm

    @never_compiled
    @unwatched
    def forward(self, input: SparseTensor, coordinates: Target = None) -> SparseTensor:
        bias = None if self.bias is None else self.bias.view(-1)
        if self.use_mm:
            self._check(input)
            return input._with(pointwise(input.F, self.kernel, bias))
        # Only a program reads the kernel without copying it, so even a lone layer is one.
        return record_container(type(self)._convolve, self, (input, coordinates, bias))

    def _convolve(
        self, operands: tuple[SparseTensor, Target, Tensor | None], recorder: Recorder | None
    ) -> SparseTensor:
        x, coordinates, bias = operands
        source, target, key = self._levels(x, coordinates)
        route = Route.between(source, target, self.kernel_generator, self.is_transpose)
        kernel_map = KernelMap(route.source.sites, route.target.sites, *route[2:])
        feats, weight, groups = x.F, self._cube(), self._groups
        size, inputs, outputs = route.window.kernel, weight.shape[1], weight.shape[-1]
        if (weight.shape[0], inputs) != (math.prod(size), channels_of(feats)):
            raise ValueError(
                f"the input has {channels_of(feats)} channels and the layer {math.prod(size)} "
                f"taps, but its kernel has shape {list(self.kernel.shape)}"
            )
        layout = MATRIX
        if weight.dim() == 2:  # channelwise
            weight, layout = weight.T.reshape(groups, 1, *size).contiguous(), TORCH
        out = recorder and recorder.convolve(feats, weight, bias, kernel_map, layout, groups)
        if out is None:
            shape = (inputs, outputs) if self.is_transpose else (outputs, inputs // groups)
            checked_channels(feats, (*shape, *size), route.window, groups, self.is_transpose)
            feats = conv_input(feats, weight, bias, outputs)
            weight = kernel_weight(weight, layout, outputs, kernel_map)
            out = convolve(feats, weight, bias, kernel_map, groups)
        return x._with(out, key)

    def _cube(self) -> Tensor:
        """The kernel, where a cross becomes a cube with zeros."""
        kernel, taps = self.kernel_generator, self.kernel
        if kernel.region_type == RegionType.HYPER_CUBE:
            return taps
        cube = taps.new_zeros(math.prod(kernel.kernel_size), *taps.shape[1:])
        cube[places_in_cube(kernel)] = taps
        return cube

    def extra_repr(self) -> str:
        return f"in={self.in_channels}, out={self.out_channels}, {super().extra_repr()}"


class MinkowskiConvolution(MinkowskiConvolutionBase):
    """With a stride, it writes the input's coordinates rounded down, whatever the kernel."""


class MinkowskiConvolutionTranspose(MinkowskiConvolutionBase):
    """Writes the manager's map of the finer stride, or if there is none all that it reaches."""

    is_transpose = True


class MinkowskiGenerativeConvolutionTranspose(MinkowskiConvolutionBase):
    """Writes every site that it reaches."""

    is_transpose = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes = -1,
        stride: Sizes = 1,
        dilation: Sizes = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        convolution_mode: object = None,
        dimension: int | None = None,
    ) -> None:
        layer = (in_channels, out_channels, kernel_size, stride, dilation, bias, kernel_generator)
        super().__init__(*layer, expand_coordinates=True, dimension=dimension)


class MinkowskiChannelwiseConvolution(MinkowskiConvolutionBase):
    """`kernel` is `[taps, channels]`."""

    def __init__(
        self,
        in_channels: int,
        kernel_size: Sizes = -1,
        stride: Sizes = 1,
        dilation: Sizes = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        dimension: int | None = None,
    ) -> None:
        layer = (in_channels, in_channels, kernel_size, stride, dilation, bias, kernel_generator)
        super().__init__(*layer, dimension=dimension)
        self._groups, self.use_mm = self.in_channels, False

    def _kernel_shape(self) -> tuple[int, ...]:
        return self.kernel_generator.kernel_volume, self.in_channels


class _Pool(_WindowLayer):
    """Where the kernel is as large as the stride, it covers the coarse cell, even if it is odd."""

    @never_compiled
    def forward(self, input: SparseTensor, coordinates: Target = None) -> SparseTensor:
        source, target, key = self._levels(input, coordinates)
        kernel, features = self.kernel_generator, input.F
        if kernel.kernel_size != kernel.kernel_stride:
            rows = Route.between(source, target, kernel, self.is_transpose).neighbors(kernel)
            return input._with(self._gather(Links(rows, len(source)), features), key)
        if self.is_transpose:
            return input._with(source.holders(target.coordinates()).gather(features), key)
        return input._with(self._scatter(target.holders(source.coordinates()), features), key)

    def _gather(self, links: Links, features: Tensor) -> Tensor:
        return links.gather(features)

    def _scatter(self, links: Links, features: Tensor) -> Tensor:
        return links.scatter(features)


class MinkowskiSumPooling(_Pool):
    pass


class MinkowskiAvgPooling(_Pool):
    """The mean over the voxels that exist."""

    def _gather(self, links: Links, features: Tensor) -> Tensor:
        counts = (links.members >= 0).sum(1, keepdim=True).clamp(min=1)
        sums = links.gather(features, accumulator_dtype(features.dtype))
        return (sums / counts).to(features.dtype)

    def _scatter(self, links: Links, features: Tensor) -> Tensor:
        return links.averaging().scatter(features)


class MinkowskiMaxPooling(_Pool):
    def _gather(self, links: Links, features: Tensor) -> Tensor:
        return links.gather_max(features)

    def _scatter(self, links: Links, features: Tensor) -> Tensor:
        return links.scatter_max(features)


class MinkowskiPoolingTranspose(_Pool):
    """Each finer voxel gets the sum of the voxels that reach it."""

    is_transpose = True

    def __init__(
        self,
        kernel_size: Sizes = -1,
        stride: Sizes = 1,
        dilation: Sizes = 1,
        kernel_generator: KernelGenerator | None = None,
        expand_coordinates: bool = False,
        dimension: int | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, dilation, kernel_generator, dimension)
        if kernel_generator is None:
            self.kernel_generator.expand_coordinates = expand_coordinates


class MinkowskiAvgUnpooling(MinkowskiAvgPooling):
    """Each finer voxel gets the mean of the voxels that reach it."""

    is_transpose = True
