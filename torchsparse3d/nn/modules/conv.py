"""The convolution layer."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ..._checks import Size3, Triple, as_int
from ...geometry import Window
from ...tensor import SparseTensor
from ..functional.conv import ConvSettings, apply_conv


class Conv3d(nn.Module):
    """Sparse convolution; see `functional.conv3d`. Call it as `conv(x)` or `conv(x, target=y)`.

    `weight` has the shape and the initial values of torch's `Conv3d` or `ConvTranspose3d`.

    Args:
        kernel_size, stride, padding, dilation, output_padding: one number or three.
        groups, transposed, generative: as for `functional.conv3d`.
        bias: unlike torch's, off by default.

    Example:
        >>> x, _ = F.voxelize(torch.rand(100, 3), torch.rand(100, 4), 0.1)
        >>> y = spnn.Conv3d(4, 16, 2, stride=2)(x)
        >>> y.feats.shape[1], y.stride
        (16, (2, 2, 2))
    """

    bias: Tensor | None

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size3 = 3,
        stride: Size3 = 1,
        *,
        padding: Size3 | None = None,
        dilation: Size3 = 1,
        groups: int = 1,
        bias: bool = False,
        transposed: bool = False,
        generative: bool = False,
        output_padding: Size3 = 0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_channels = as_int("in_channels", in_channels)
        self.out_channels = as_int("out_channels", out_channels)
        window = Window.checked(kernel_size, stride, padding, dilation)
        self._settings = ConvSettings.checked(
            window, groups, transposed, generative, output_padding, padding is None
        )
        if in_channels % groups or out_channels % groups:
            raise ValueError(
                f"groups={groups} must divide in_channels={in_channels} and "
                f"out_channels={out_channels}"
            )
        leading, trailing = (
            (in_channels, out_channels) if transposed else (out_channels, in_channels)
        )
        shape = (leading, trailing // groups, *window.kernel)
        self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.register_parameter(
            "bias", nn.Parameter(self.weight.new_empty(out_channels)) if bias else None
        )
        self.reset_parameters()

    @property
    def kernel_size(self) -> Triple:
        return self._settings.window.kernel

    @property
    def stride(self) -> Triple:
        return self._settings.window.stride

    @property
    def padding(self) -> Triple:
        return self._settings.window.padding

    @property
    def dilation(self) -> Triple:
        return self._settings.window.dilation

    @property
    def groups(self) -> int:
        return self._settings.groups

    @property
    def transposed(self) -> bool:
        return self._settings.transposed

    @property
    def generative(self) -> bool:
        return self._settings.generative

    @property
    def output_padding(self) -> Triple:
        return self._settings.output_padding

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.weight[0].numel())
        for parameter in (self.weight, self.bias):
            if parameter is not None:
                nn.init.uniform_(parameter, -bound, bound)

    def _operands(self) -> tuple[Tensor, Tensor | None, ConvSettings]:
        try:  # a tenth of the time of Module.__getattr__
            own: Any = self._parameters
            return own["weight"], own["bias"], self._settings
        except KeyError:
            return self.weight, self.bias, self._settings

    def forward(self, x: SparseTensor, target: SparseTensor | None = None) -> SparseTensor:
        return apply_conv(x, *self._operands(), target)

    def extra_repr(self) -> str:
        defaults = {
            "kernel_size": None,
            "stride": (1, 1, 1),
            "padding": self._settings.window.centred_padding(),
            "dilation": (1, 1, 1),
            "groups": 1,
            "transposed": False,
            "generative": False,
            "output_padding": (0, 0, 0),
        }
        shown = [f"{k}={getattr(self, k)}" for k, v in defaults.items() if getattr(self, k) != v]
        shown += ["bias=True"] * (self.bias is not None)
        return ", ".join([str(self.in_channels), str(self.out_channels), *shown])
