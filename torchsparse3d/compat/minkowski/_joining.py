"""Joining, pruning and converting tensors."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from ..._checks import check_tensor
from ..._eager import never_compiled
from ._kernel import checked_dimension
from ._manager import CoordinateMapKey
from ._rows import FeatureRows
from ._tensors import SparseTensor, TensorField
from ._windows import MinkowskiModuleBase

__all__ = [
    "MinkowskiInterpolation",
    "MinkowskiNetwork",
    "MinkowskiPruning",
    "MinkowskiStackCat",
    "MinkowskiStackMean",
    "MinkowskiStackSum",
    "MinkowskiStackVar",
    "MinkowskiToDenseTensor",
    "MinkowskiToFeature",
    "MinkowskiToSparseTensor",
    "MinkowskiUnion",
    "cat",
    "dense_coordinates",
    "mean",
    "sum",
    "to_sparse",
    "to_sparse_all",
    "var",
]


def _joining(join: Callable[[list[Tensor]], Tensor]) -> Callable[..., FeatureRows]:
    def joined(*tensors: FeatureRows | Sequence[FeatureRows]) -> FeatureRows:
        """Takes tensors of one coordinate map key, or a list of them."""
        parts = [
            x for given in tensors for x in (given if isinstance(given, Sequence) else [given])
        ]
        return parts[0]._with(join([parts[0]._aligned(part) for part in parts]))

    return joined


cat = _joining(lambda parts: torch.cat(parts, 1))
sum = _joining(lambda parts: torch.stack(parts).sum(0))
mean = _joining(lambda parts: torch.stack(parts).mean(0))
var = _joining(lambda parts: torch.stack(parts).var(0, correction=0))


class MinkowskiStackCat(nn.Sequential):
    """Gives the input to each of its layers, and joins their results."""

    _join = staticmethod(cat)

    def forward(self, input: FeatureRows) -> FeatureRows:
        return self._join([layer(input) for layer in self])


class MinkowskiStackSum(MinkowskiStackCat):
    _join = staticmethod(sum)


class MinkowskiStackMean(MinkowskiStackCat):
    _join = staticmethod(mean)


class MinkowskiStackVar(MinkowskiStackCat):
    _join = staticmethod(var)


class MinkowskiNetwork(nn.Module):
    def __init__(self, D: int) -> None:
        super().__init__()
        self.D = checked_dimension(D)


class MinkowskiPruning(MinkowskiModuleBase):
    """Keeps the rows where `mask` is true, in order."""

    @never_compiled
    def forward(self, input: SparseTensor, mask: Tensor) -> SparseTensor:
        check_tensor("mask", mask, (len(input),), (torch.bool, torch.uint8))
        rows = mask.nonzero()[:, 0].to(input.device)
        return input._with(input.F[rows], input._manager._add(input._level().kept(rows), "pruned"))


class MinkowskiUnion(nn.Module):
    """The sum, on the union of the inputs' coordinates."""

    @never_compiled
    def forward(self, *inputs: SparseTensor) -> SparseTensor:
        first, key = inputs[0], CoordinateMapKey(1 + inputs[0].D)
        for x in inputs:
            first._check_manager(x)
        places = first._manager.union_map([x.coordinate_key for x in inputs], key)
        total = first.F.new_zeros(first._manager.size(key), first.shape[1])
        for x, (_, rows) in zip(inputs, places):
            total.index_add_(0, rows, x.F.to(total.dtype))
        return first._with(total, key)


class MinkowskiInterpolation(MinkowskiModuleBase):
    """`features_at_coordinates`, and on request the pairs of rows and their weights."""

    def __init__(self, return_kernel_map: bool = False, return_weights: bool = False) -> None:
        super().__init__()
        self.return_kernel_map, self.return_weights = return_kernel_map, return_weights

    def forward(self, input: SparseTensor, tfield: Tensor) -> Tensor | tuple[object, ...]:
        features = input.features_at_coordinates(tfield)
        if not self.return_kernel_map and not self.return_weights:
            return features
        *pairs, weights = input._manager.interpolation_map_weight(input.coordinate_key, tfield)
        return features, *[tuple(pairs)] * self.return_kernel_map, *[weights] * self.return_weights


def dense_coordinates(shape: Sequence[int]) -> Tensor:
    """Every site of a `[B, C, *size]` volume."""
    return torch.ones(shape[0], *shape[2:], dtype=torch.bool).nonzero().int()


def to_sparse(
    x: Tensor,
    format: str | None = None,
    coordinates: None = None,
    device: torch.device | str | None = None,
) -> SparseTensor:
    """The sites with a channel that is not 0. `format` is like "BCXXX", the default."""
    sites = x.movedim(1 if format is None else format.index("C"), -1)
    present = (sites != 0).any(-1)
    return SparseTensor(sites[present], present.nonzero().int(), device=device)


def to_sparse_all(dense_tensor: Tensor, coordinates: Tensor | None = None) -> SparseTensor:
    coordinates = dense_coordinates(dense_tensor.shape) if coordinates is None else coordinates
    features = dense_tensor.movedim(1, -1).flatten(0, -2)
    return SparseTensor(features, coordinates, device=dense_tensor.device)


class MinkowskiToSparseTensor(MinkowskiModuleBase):
    """As in the peer, a volume's zeros are removed only if `coordinates` is given too."""

    def __init__(self, remove_zeros: bool = True, coordinates: Tensor | None = None) -> None:
        super().__init__()
        self.remove_zeros, self.coordinates = remove_zeros, coordinates

    def forward(self, input: TensorField | Tensor) -> SparseTensor:
        if isinstance(input, TensorField):
            return input.sparse()
        if self.remove_zeros and self.coordinates is not None:
            return to_sparse(input)
        return to_sparse_all(input, self.coordinates)


class MinkowskiToDenseTensor(MinkowskiModuleBase):
    def __init__(self, shape: Sequence[int] | None = None) -> None:
        super().__init__()
        self.shape = shape

    def forward(self, input: SparseTensor) -> Tensor:
        return input.dense(self.shape)[0]


class MinkowskiToFeature(MinkowskiModuleBase):
    def forward(self, x: FeatureRows) -> Tensor:
        return x.F
