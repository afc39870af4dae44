"""The convolution layer."""

from typing import Any

from ...._checks import Size3, as_triple
from ..._torchsparse.convolution import ConvBase
from ..tensor import FOR_VERSION_14, SparseTensor
from .functional import conv3d


class Conv3d(ConvBase):
    """See `functional.conv3d`. An axis with an odd kernel size and stride 1 pads itself."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size3 = 3,
        stride: Size3 = 1,
        padding: Size3 = 0,
        dilation: Size3 = 1,
        bias: bool = False,
        transposed: bool = False,
        generative: bool = False,
        config: Any = None,
    ) -> None:
        sizes = (in_channels, out_channels, kernel_size, stride, dilation)
        super().__init__(*sizes, bias, transposed, flat_if_strided=False)
        if generative and not transposed:
            raise ValueError("generative=True needs transposed=True")
        axes = zip(self.kernel_size, self.stride, as_triple("padding", padding, 0))
        self.padding = tuple(k // 2 if k % 2 and s == 1 else p for k, s, p in axes)
        self.generative = generative
        self._config = config

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "generative" not in state:
            raise ValueError(f"this layer was saved by an older torchsparse. {FOR_VERSION_14}")
        super().__setstate__(state)

    def forward(self, input: SparseTensor) -> SparseTensor:
        window = (self.stride, self.padding, self.dilation)
        kind = (self._config, self.transposed, self.generative)
        return conv3d(input, self.kernel, self.kernel_size, self.bias, *window, *kind)
