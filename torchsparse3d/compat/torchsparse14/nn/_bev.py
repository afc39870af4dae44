"""Layers that collapse one axis, `dim`, into a bird's-eye view."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ...._checks import INTEGERS, as_int, as_triple, check_fits_in_memory, check_tensor
from ....nn.functional._links import Links
from ..._torchsparse.tensors import checked_input
from ..tensor import SparseTensor


class ToBEVReduction(nn.Module):
    """The mean of each column, at coordinate 0 on `dim`."""

    def __init__(self, dim: int = 1) -> None:
        super().__init__()
        self.dim = as_int("dim", dim, 0, 2)

    def forward(self, input: SparseTensor) -> SparseTensor:
        coords, links = _columns(_coords_of(input), self.dim)
        return SparseTensor(links.averaging().scatter(input.feats), coords, input.stride)


class _PerHeight(nn.Module):
    """A matrix for each height. The bias is added for each voxel, before columns are summed."""

    bias: Tensor | None

    def __init__(
        self, in_channels: int, out_channels: int, n_kernels: int, dim: int, bias: bool
    ) -> None:
        super().__init__()
        self.in_channels = as_int("in_channels", in_channels)
        self.out_channels = as_int("out_channels", out_channels)
        self.n_kernels = as_int("n_kernels", n_kernels)
        self.dim = as_int("dim", dim, 0, 2)
        self.kernel = nn.Parameter(torch.empty(n_kernels, in_channels, out_channels))
        self.register_parameter(
            "bias", nn.Parameter(torch.zeros(1, out_channels)) if bias else None
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.uniform_(self.kernel, -(self.in_channels**-0.5), self.in_channels**-0.5)

    def _transformed(self, x: SparseTensor) -> Tensor:
        heights = _coords_of(x)[:, self.dim] // x.stride[self.dim]
        check_tensor("feats", x.feats, ("N", self.in_channels))
        _check_range(f"the height on axis {self.dim}", heights, self.n_kernels)
        order = heights.argsort(stable=True)
        layers = x.feats[order].split(torch.bincount(heights, minlength=self.n_kernels).tolist())
        out = torch.cat([rows @ matrix for rows, matrix in zip(layers, self.kernel)])
        out = out[order.argsort()]
        return out if self.bias is None else out + self.bias


class ToBEVConvolution(_PerHeight):
    """The sum of each column, in cells `stride` times as wide, at coordinate 0 on `dim`."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        n_kernels: int,
        stride: int = 1,
        dim: int = 1,
        bias: bool = False,
    ) -> None:
        super().__init__(in_channels, out_channels, n_kernels, dim, bias)
        self.stride = as_int("stride", stride)

    def forward(self, input: SparseTensor) -> SparseTensor:
        feats, coords = self._transformed(input), _coords_of(input)
        stride = [own * self.stride for own in input.stride]
        if self.stride > 1:
            coords = coords - coords % coords.new_tensor([*stride, 1])
        coords, links = _columns(coords, self.dim)
        return SparseTensor(links.scatter(feats), coords, stride)


class ToDenseBEVConvolution(_PerHeight):
    """`[B, out_channels, *shape without dim]`: the sum of each column."""

    shape: Tensor
    offset: Tensor

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        shape: Sequence[int],
        offset: Sequence[int] = (0, 0, 0),
        dim: int = 1,
        bias: bool = False,
    ) -> None:
        heights = as_triple("shape", shape)[as_int("dim", dim, 0, 2)]
        super().__init__(in_channels, out_channels, heights, dim, bias)
        _register_grid(self, shape, offset)

    def forward(self, input: SparseTensor) -> Tensor:
        return _dense(self._transformed(input), input, self.shape, self.offset, self.dim, 1)


class ToBEVHeightCompression(nn.Module):
    """`[B, shape[dim] * channels, *shape without dim]`. Heights outside `shape` are clamped."""

    shape: Tensor
    offset: Tensor

    def __init__(
        self,
        channels: int,
        shape: Sequence[int],
        offset: Sequence[int] = (0, 0, 0),
        dim: int = 1,
        bias: bool = False,
    ) -> None:
        super().__init__()
        self.channels = channels
        self.dim = as_int("dim", dim, 0, 2)
        _register_grid(self, shape, offset)

    def forward(self, input: SparseTensor) -> Tensor:
        heights = int(self.shape[self.dim])
        feats = checked_input(input, SparseTensor).feats
        return _dense(feats, input, self.shape, self.offset, self.dim, heights)


def _register_grid(layer: nn.Module, shape: Sequence[int], offset: Sequence[int]) -> None:
    corner = as_triple("offset", offset, -(2**31))
    layer.register_buffer("offset", torch.tensor([[*corner, 0]], dtype=torch.int32))
    layer.register_buffer("shape", torch.tensor(as_triple("shape", shape), dtype=torch.int32))


def _coords_of(x: SparseTensor) -> Tensor:
    check_tensor("feats", checked_input(x, SparseTensor).feats, ("N", "C"))
    check_tensor("coords", x.coords, (x.feats.shape[0], 4), INTEGERS)
    _check_range("the batch index", x.coords[:, 3], 2**31 - 1)
    return x.coords.long()


def _check_range(what: str, values: Tensor, limit: int) -> None:
    outside = (values < 0) | (values >= limit)
    if outside.any():
        row = int(outside.nonzero()[0])
        raise ValueError(f"{what} of coords row {row} is {int(values[row])}, outside [0, {limit})")


def _columns(coords: Tensor, dim: int) -> tuple[Tensor, Links]:
    """The distinct coordinates with `dim` at 0, sorted by (x, y, z, batch), and each row's."""
    flat = coords.clone()
    flat[:, dim] = 0
    distinct, rows = flat.unique(dim=0, return_inverse=True)
    return distinct.int(), Links(rows[:, None], distinct.shape[0])


def _dense(
    feats: Tensor, x: SparseTensor, shape: Tensor, offset: Tensor, dim: int, heights: int
) -> Tensor:
    coords = _coords_of(x) - offset
    cells = coords[:, :3].div(coords.new_tensor(x.stride), rounding_mode="trunc")
    plane = {axis: size for axis, size in enumerate(shape.tolist()) if axis != dim}
    slots = coords[:, 3]
    samples = int(slots.max()) + 1 if len(slots) else 0
    for axis, size in plane.items():
        _check_range(f"the cell on axis {axis}", cells[:, axis], size)
        slots = slots * size + cells[:, axis]
    slots = slots * heights + cells[:, dim].clamp(0, heights - 1)
    size = (samples, *plane.values(), heights * feats.shape[1])
    check_fits_in_memory("the dense map", math.prod(size) * feats.element_size(), feats.device)
    sums = Links(slots[:, None], math.prod(size[:3]) * heights).scatter(feats)
    return sums.view(size).permute(0, 3, 1, 2).contiguous()
