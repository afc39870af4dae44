"""`spconv.pytorch.ops`: the output shapes."""

from collections.abc import Sequence

from .._unsupported import unsupported
from .core import ConvAlgo

__all__ = ["ConvAlgo", "get_conv_output_size", "get_deconv_output_size"]

_Ints = Sequence[int]


def get_conv_output_size(
    input_size: _Ints, kernel_size: _Ints, stride: _Ints, padding: _Ints, dilation: _Ints
) -> list[int]:
    axes = zip(input_size, kernel_size, stride, padding, dilation, strict=True)
    return [(size + 2 * p - d * (k - 1) - 1) // s + 1 for size, k, s, p, d in axes]


def get_deconv_output_size(
    input_size: _Ints,
    kernel_size: _Ints,
    stride: _Ints,
    padding: _Ints,
    dilation: _Ints,
    output_padding: _Ints,
) -> list[int]:
    """As in spconv, the dilation plays no part."""
    axes = zip(input_size, kernel_size, stride, padding, output_padding, strict=True)
    return [(size - 1) * s - 2 * p + k + extra for size, k, s, p, extra in axes]


_ADVICE = "call the layers, which keep their neighbour tables private"
get_indice_pairs = unsupported("ops.get_indice_pairs", _ADVICE)
get_indice_pairs_implicit_gemm = unsupported("ops.get_indice_pairs_implicit_gemm", _ADVICE)
