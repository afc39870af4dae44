"""`SparseTensor`, on voxels, and `TensorField`, on points."""

import enum
from collections.abc import Sequence
from typing import NoReturn

import torch
from torch import Tensor

from ..._checks import check_fits_in_memory, check_same_device, check_tensor
from ..._eager import never_compiled
from ..._pending import Pending
from ...backend import accumulator_dtype
from ...nn.functional._links import Links
from .._unsupported import refuse
from ._kernel import Sizes
from ._level import Level, cell_corners, floored
from ._manager import CoordinateManager, CoordinateMapKey
from ._rows import FeatureRows, Operation


class SparseTensorQuantizationMode(enum.Enum):
    RANDOM_SUBSAMPLE = 0
    UNWEIGHTED_AVERAGE = 1
    UNWEIGHTED_SUM = 2
    NO_QUANTIZATION = 3
    MAX_POOL = 4
    SPLAT_LINEAR_INTERPOLATION = 5


_Mode = SparseTensorQuantizationMode


def _merged(features: Tensor, links: Links, mode: _Mode) -> Tensor:
    """One row for each voxel. A subsample is its first row, as on the peer's CPU."""
    match mode:
        case _Mode.UNWEIGHTED_AVERAGE:
            return links.averaging().scatter(features)
        case _Mode.UNWEIGHTED_SUM:
            return links.scatter(features)
        case _Mode.MAX_POOL:
            return links.scatter_max(features)
        case _Mode.RANDOM_SUBSAMPLE:
            rows, starts = links.by_column()
            firsts = features[rows[starts[:-1].clamp(max=len(rows) - 1)]]
            return firsts.masked_fill(starts.diff()[:, None] == 0, 0)
    refuse(f"{mode.name} on coordinates that repeat", "choose another quantization_mode")


class SparseTensor(FeatureRows):
    """`features` `[N, C]` at `coordinates` `[N, 1 + D]`, batch first; or on an existing map.

    Rows keep their order. Those that share a voxel are merged into the place of the first.
    """

    quantization_mode = _Mode.RANDOM_SUBSAMPLE

    @never_compiled
    def __init__(
        self,
        features: Tensor,
        coordinates: Tensor | None = None,
        tensor_stride: Sizes = 1,
        coordinate_map_key: CoordinateMapKey | None = None,
        coordinate_manager: CoordinateManager | None = None,
        quantization_mode: _Mode = _Mode.RANDOM_SUBSAMPLE,
        allocator_type: object = None,
        minkowski_algorithm: object = None,
        requires_grad: bool | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        self.quantization_mode = _Mode(quantization_mode)
        given = self._start(features, coordinates, coordinate_map_key, coordinate_manager, device)
        if given is not None:
            self.coordinate_key, maps = self._manager.insert_and_map(given, tensor_stride)
            self.unique_index, self.inverse_mapping = maps
            if (voxels := len(self.unique_index)) < len(given):
                links = Links(self.inverse_mapping[:, None], voxels)
                self._F = _merged(self._F, links, self.quantization_mode)
        if requires_grad is not None:
            self._F.requires_grad_(requires_grad)

    coordinate_map_key = property(lambda self: self.coordinate_key)

    def _kind(self) -> type:
        return SparseTensor

    def _read_coordinates(self) -> Tensor:
        return self._manager.get_coordinates(self.coordinate_key)

    def _level(self) -> Level:
        """Its map, once the features are known to fit it."""
        level = self._manager._level(self.coordinate_key)
        if type(self._F) is Pending and self._F._value.sites is level.voxels.sites:
            return level
        if self._F.shape[0] != len(level) or self._F.device != level.voxels.device:
            raise ValueError(
                f"the coordinate map has {len(level)} rows on {level.voxels.device}, but the "
                f"features have {self._F.shape[0]} on {self._F.device}"
            )
        return level

    def _combined(self, other: FeatureRows | Tensor, operation: Operation) -> "SparseTensor":
        """On the union of two maps. A voxel that `other` lacks keeps its value, even in `*`."""
        if not isinstance(other, SparseTensor) or other.coordinate_key == self.coordinate_key:
            return super()._combined(other, operation)
        self._check_manager(other)
        key = CoordinateMapKey(1 + self.D)
        own, others = self._manager.union_map([self.coordinate_key, other.coordinate_key], key)
        dtype = torch.promote_types(self.dtype, other.dtype)
        out = self._F.new_zeros(self._manager.size(key), self.shape[1], dtype=dtype)
        out[own[1]] = self._F.to(dtype)
        out[others[1]] = operation(out[others[1]], other._F)
        return self._with(out, key)

    def dense(
        self,
        shape: Sequence[int] | None = None,
        min_coordinate: Tensor | int | None = None,
        contract_stride: bool = True,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`[B, C, *size]`, the lowest coordinates, and the tensor stride.

        The volume starts at `min_coordinate`, or without it at 0.
        """
        places = self._read_coordinates().long()
        stride = places.new_tensor(self.tensor_stride).clamp(min=1)
        if min_coordinate is None:
            low = places[:, 1:].amin(0, keepdim=True) if len(self) else 0 * stride
        else:
            low = torch.as_tensor(min_coordinate, device=self.device).reshape(1, -1)
            if (low % stride).any():
                raise ValueError(f"min_coordinate must be a multiple of {self.tensor_stride}")
            places[:, 1:] -= low
        places[:, 1:] //= stride if contract_stride else 1
        if shape is None and not len(self):
            raise ValueError("an empty tensor needs a shape to be made dense")
        size = (places.amax(0) + 1).tolist() if shape is None else [shape[0], *shape[2:]]
        for row in ((places < 0) | (places >= places.new_tensor(size))).any(1).nonzero()[:1, 0]:
            raise ValueError(
                f"coordinates {self.C[row].tolist()} lie outside the volume: pass min_coordinate "
                "and a shape that hold them"
            )
        size.insert(1, self.shape[1])
        check_fits_in_memory("dense", torch.Size(size).numel() * self.dtype.itemsize, self.device)
        volume = self._F.new_zeros(size)
        volume.movedim(1, -1)[places.unbind(1)] = self._F
        return volume, low.int(), torch.tensor(self.tensor_stride, dtype=torch.int32)

    def sparse(self, *_: object, **__: object) -> NoReturn:
        refuse("SparseTensor.sparse", "pass its C.T and F to torch.sparse_coo_tensor")

    def features_at_coordinates(self, query_coordinates: Tensor) -> Tensor:
        """Linear interpolation at `[Q, 1 + D]`, where an absent voxel counts as 0."""
        check_tensor("query_coordinates", query_coordinates, ("Q", 1 + self.D))
        check_same_device(features=self._F, query_coordinates=query_coordinates)
        dtype = torch.promote_types(accumulator_dtype(self.dtype), query_coordinates.dtype)
        return self._level().interpolation(query_coordinates, dtype).gather(self._F)

    def interpolate(self, X: "TensorField") -> "TensorField":
        return X._with(self.features_at_coordinates(X.C))

    def slice(self, X: "SparseTensor | TensorField") -> "TensorField":
        """The features of the voxel that each of X's original points lies in."""
        if isinstance(X, TensorField):
            return X._with(self._level().holders(X._points()).gather(self._F))
        X._aligned(self)
        rows = X.inverse_mapping
        return TensorField(self._F[rows], self.C[rows], coordinate_manager=self._manager)

    def cat_slice(self, X: "TensorField") -> "TensorField":
        return X._with(torch.cat([self.slice(X).F, X.F], 1))


class TensorField(FeatureRows):
    """`features` `[N, C]` at continuous `coordinates` `[N, 1 + D]`, which are held in float32."""

    quantization_mode = _Mode.UNWEIGHTED_AVERAGE

    def __init__(
        self,
        features: Tensor,
        coordinates: Tensor | None = None,
        tensor_stride: Sizes = 1,
        coordinate_field_map_key: CoordinateMapKey | None = None,
        coordinate_manager: CoordinateManager | None = None,
        quantization_mode: _Mode = _Mode.UNWEIGHTED_AVERAGE,
        allocator_type: object = None,
        minkowski_algorithm: object = None,
        requires_grad: bool | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        self.quantization_mode = _Mode(quantization_mode)
        key, manager = coordinate_field_map_key, coordinate_manager
        if (given := self._start(features, coordinates, key, manager, device)) is not None:
            self.coordinate_key = self._manager.insert_field(given, tensor_stride)
        if requires_grad is not None:
            self._F.requires_grad_(requires_grad)

    coordinate_field_map_key = property(lambda self: self.coordinate_key)

    def _kind(self) -> type:
        return TensorField

    def _with(self, features: Tensor, key: CoordinateMapKey | None = None) -> "TensorField":
        out = super()._with(features, key)
        out.quantization_mode = self.quantization_mode
        return out

    def _read_coordinates(self) -> Tensor:
        return self._manager.get_coordinate_field(self.coordinate_key)

    def _points(self) -> Tensor:
        return self._manager._fields[self.coordinate_key._name]

    @never_compiled
    def sparse(
        self,
        tensor_stride: Sizes = 1,
        coordinate_map_key: CoordinateMapKey | None = None,
        quantization_mode: _Mode | None = None,
    ) -> SparseTensor:
        """The points merged into a new map of that stride, or into the given one."""
        manager, key = self._manager, coordinate_map_key
        if key is None:
            cells = floored(self._points(), manager._stride(tensor_stride))
            key, (firsts, inverse) = manager.insert_and_map(cells, tensor_stride)
            links = Links(inverse[:, None], len(firsts))
        else:
            links = manager._level(key).holders(self._points())
        features = self._F
        if coordinate_map_key is not None or links.columns < len(self):
            features = _merged(features, links, quantization_mode or self.quantization_mode)
        return SparseTensor(features, coordinate_map_key=key, coordinate_manager=manager)

    def splat(self) -> SparseTensor:
        """Each point's features, shared among its cell's corners by linear weights."""
        manager, points = self._manager, self._points()
        key, _ = manager.insert_and_map(cell_corners(points, (1,) * self.D).flatten(0, 1))
        links = manager._level(key).interpolation(points, accumulator_dtype(self.dtype))
        return SparseTensor(links.scatter(self._F), None, 1, key, manager)

    def inverse_mapping(self, sparse_tensor_map_key: CoordinateMapKey) -> Tensor:
        """Each point's row in that map, or -1."""
        return self._manager._level(sparse_tensor_map_key).holders(self._points()).members[:, 0]
