"""`torchsparse.nn.utils`."""

from ..._torchsparse.taps import get_kernel_offsets
from ..._torchsparse.tensors import fapply

__all__ = ["fapply", "get_kernel_offsets"]
