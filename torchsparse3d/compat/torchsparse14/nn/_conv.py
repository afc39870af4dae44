"""The convolution layer."""

from typing import Any

from ...._checks import Size3
from ..._torchsparse.convolution import ConvBase
from ..tensor import FOR_VERSION_21, SparseTensor
from .functional import conv3d


class Conv3d(ConvBase):
    """See `functional.conv3d`. `config` is ignored.

    No release of torchsparse applies `dilation`, but its commits from August 2021 to July 2022 do.
    For their checkpoints set `apply_dilation`, on a layer or on this class.
    """

    apply_dilation = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size3 = 3,
        stride: Size3 = 1,
        dilation: Size3 = 1,
        bias: bool = False,
        transposed: bool = False,
        config: Any = None,
    ) -> None:
        sizes = (in_channels, out_channels, kernel_size, stride, dilation)
        super().__init__(*sizes, bias, transposed, flat_if_strided=True)

    def __setstate__(self, state: dict[str, object]) -> None:
        if "generative" in state:
            raise ValueError(f"this layer was saved by a newer torchsparse. {FOR_VERSION_21}")
        super().__setstate__(state)

    def forward(self, input: SparseTensor) -> SparseTensor:
        options = (self.stride, self.dilation, self.transposed)
        return conv3d(
            input,
            self.kernel,
            self.kernel_size,
            self.bias,
            *options,
            apply_dilation=self.apply_dilation,
        )
