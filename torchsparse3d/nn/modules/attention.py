"""The attention layer."""

from torch import nn

from ..._checks import Size3, as_int, as_real
from ...tensor import SparseTensor
from ..functional.attention import Scope, attend
from .rowwise import Linear


class Attention(nn.Module):
    """`functional.attention` between two linear layers: `qkv` before it, and `proj` after it.

    Args:
        channels: of the input and the result.
        heads, window, shift, patch, order, depth, scale: as for `functional.attention`.
        dropout: applies in training only.
        qkv_bias: gives the first layer a bias.
    """

    def __init__(
        self,
        channels: int,
        heads: int,
        *,
        window: Size3 | None = None,
        shift: Size3 = 0,
        patch: int | None = None,
        order: str = "z",
        depth: int | None = None,
        scale: float | None = None,
        dropout: float = 0.0,
        qkv_bias: bool = True,
    ) -> None:
        super().__init__()
        self.channels, self.heads = as_int("channels", channels), as_int("heads", heads)
        if self.channels % self.heads:
            raise ValueError(f"heads must divide channels={channels}, got {heads}")
        self.window, self.shift = window, shift
        self.patch, self.order, self.depth = patch, order, depth
        self._scope()
        self.scale = None if scale is None else as_real("scale", scale)
        self.dropout = as_real("dropout", dropout, 0, 1)
        self.qkv = Linear(self.channels, 3 * self.channels, qkv_bias)
        self.proj = Linear(self.channels, self.channels)

    def _scope(self) -> Scope:
        return Scope.checked(self.window, self.shift, self.patch, self.order, self.depth)

    def forward(self, x: SparseTensor) -> SparseTensor:
        dropout = self.dropout if self.training else 0.0
        return self.proj(attend(self.qkv(x), self.heads, self._scope(), self.scale, dropout))

    def extra_repr(self) -> str:
        shown = f"{self.channels}, heads={self.heads}"
        if self.window is not None:
            return f"{shown}, window={self.window}, shift={self.shift}"
        return shown if self.patch is None else f"{shown}, patch={self.patch}, order={self.order!r}"
