"""What a SparseTensor and a TensorField share: rows of features under a manager's key."""

import operator
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from ..._checks import FLOATS, INTEGERS, check_same_device, check_tensor
from ...nn.functional._links import Links
from ._manager import CoordinateManager, CoordinateMapKey, default_manager

Self = TypeVar("Self", bound="FeatureRows")
Operation = Callable[[Tensor, Tensor], Tensor]


class FeatureRows:
    _F: Tensor
    _manager: CoordinateManager
    coordinate_key: CoordinateMapKey
    _C: Tensor | None = None
    _batch_rows: list[Tensor] | None = None

    def _start(
        self,
        features: Tensor,
        coordinates: Tensor | None,
        key: CoordinateMapKey | None,
        manager: CoordinateManager | None,
        device: torch.device | str | None,
    ) -> Tensor | None:
        """Takes the constructor's features and manager, and returns its checked coordinates."""
        check_tensor("features", features, ("N", "C"), (*FLOATS, *INTEGERS, torch.bool))
        self._F = features if device is None else features.to(device)
        if coordinates is None and key is not None and manager is not None:
            self._manager, self.coordinate_key = manager, key
            return None
        if coordinates is None or key is not None:
            raise ValueError("give either coordinates, or a key and its coordinate_manager")
        check_tensor("coordinates", coordinates, (len(features), "1 + D"), INTEGERS + FLOATS)
        coordinates = coordinates if device is None else coordinates.to(device)
        check_same_device(features=self._F, coordinates=coordinates)
        self._manager = manager or default_manager(coordinates.shape[1] - 1)
        return coordinates

    def _with(self: Self, features: Tensor, key: CoordinateMapKey | None = None) -> Self:
        out: Self = object.__new__(self._kind())
        out._F, out._manager = features, self._manager
        out.coordinate_key = key or self.coordinate_key
        return out

    def _kind(self) -> type:
        raise NotImplementedError

    def _read_coordinates(self) -> Tensor:
        raise NotImplementedError

    @property
    def C(self) -> Tensor:
        """A copy: an edit does not reach the layers."""
        if self._C is None:
            self._C = self._read_coordinates()
        return self._C

    @property
    def F(self) -> Tensor:
        return self._F

    coordinates, features = C, F
    coordinate_manager = property(lambda self: self._manager)
    tensor_stride = property(lambda self: self.coordinate_key.get_tensor_stride())
    D = dimension = _D = property(lambda self: self._manager.D)
    shape = property(lambda self: self._F.shape)
    device = property(lambda self: self._F.device)
    dtype = property(lambda self: self._F.dtype)
    requires_grad = property(lambda self: self._F.requires_grad)

    @property
    def _batchwise_row_indices(self) -> list[Tensor]:
        if self._batch_rows is None:
            self._batch_rows = self._manager._rows_by_sample(self._read_coordinates().round())[1]
        return self._batch_rows

    decomposition_permutations = _batchwise_row_indices

    @property
    def decomposed_coordinates(self) -> list[Tensor]:
        return [self.C[rows, 1:] for rows in self._batchwise_row_indices]

    @property
    def decomposed_features(self) -> list[Tensor]:
        return [self._F[rows] for rows in self._batchwise_row_indices]

    @property
    def decomposed_coordinates_and_features(self) -> tuple[list[Tensor], list[Tensor]]:
        return self.decomposed_coordinates, self.decomposed_features

    def coordinates_at(self, batch_index: int) -> Tensor:
        return self.C[self._batchwise_row_indices[batch_index], 1:]

    def features_at(self, batch_index: int) -> Tensor:
        return self._F[self._batchwise_row_indices[batch_index]]

    def coordinates_and_features_at(self, batch_index: int) -> tuple[Tensor, Tensor]:
        return self.coordinates_at(batch_index), self.features_at(batch_index)

    def _samples_in(self, key: CoordinateMapKey) -> Links:
        """Links each row to its sample's row in the map of a global pool."""
        origins = torch.nn.functional.pad(self._read_coordinates()[:, :1], (0, self.D))
        return self._manager._level(key).holders(origins)

    def __len__(self) -> int:
        return self._F.shape[0]

    def size(self) -> torch.Size:
        return self._F.shape

    def get_device(self) -> int:
        return self._F.get_device()

    def requires_grad_(self, requires_grad: bool = True) -> None:
        self._F.requires_grad_(requires_grad)

    # As in the peer, these three change the tensor itself.
    def float(self: Self) -> Self:
        self._F = self._F.float()
        return self

    def double(self: Self) -> Self:
        self._F = self._F.double()
        return self

    def detach(self: Self) -> Self:
        self._F = self._F.detach()
        return self

    def _check_manager(self, other: "FeatureRows") -> None:
        if not isinstance(other, self._kind()):
            raise TypeError(f"expected a {self._kind().__name__}, got {type(other).__name__}")
        if other._manager is not self._manager:
            raise ValueError(
                "the tensors must share a coordinate manager: construct the later one with "
                "coordinate_manager=first.coordinate_manager"
            )

    def _aligned(self, other: "FeatureRows | Tensor") -> Tensor:
        """The features of an operand that must have these rows."""
        if not isinstance(other, FeatureRows):
            return other
        self._check_manager(other)
        if other.coordinate_key._name != self.coordinate_key._name:
            keys = f"{self.coordinate_key} and {other.coordinate_key}"
            raise ValueError(f"the tensors must have the same coordinate map key, got {keys}")
        return other._F

    def _combined(self: Self, other: "FeatureRows | Tensor", operation: Operation) -> Self:
        return self._with(operation(self._F, self._aligned(other)))

    def __add__(self: Self, other: "FeatureRows | Tensor") -> Self:
        return self._combined(other, operator.add)

    def __sub__(self: Self, other: "FeatureRows | Tensor") -> Self:
        return self._combined(other, operator.sub)

    def __mul__(self: Self, other: "FeatureRows | Tensor") -> Self:
        return self._combined(other, operator.mul)

    def __truediv__(self: Self, other: "FeatureRows | Tensor") -> Self:
        return self._combined(other, operator.truediv)

    def __iadd__(self: Self, other: "FeatureRows | Tensor") -> Self:
        self._F += self._aligned(other)
        return self

    def __isub__(self: Self, other: "FeatureRows | Tensor") -> Self:
        self._F -= self._aligned(other)
        return self

    def __imul__(self: Self, other: "FeatureRows | Tensor") -> Self:
        self._F *= self._aligned(other)
        return self

    def __repr__(self) -> str:
        parts = f"coordinates={self.C},\n  features={self._F},\n  key={self.coordinate_key}"
        return f"{type(self).__name__}(\n  {parts})"
