"""The coordinate manager: the maps that a network's tensors share, each under a key."""

import enum
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ..._checks import FLOATS, INTEGERS, check_tensor
from ..spconv.core import per_axis
from ._kernel import KernelGenerator, RegionType, Sizes, checked_dimension
from ._level import Level, Route, Stride, first_occurrences, to_int32

_Name = tuple[Stride, str]


class CoordinateMapKey:
    """A tensor stride and a label. Given only the size of a coordinate row, it is not set yet."""

    def __init__(self, tensor_stride: int | Sequence[int], string_id: str = "") -> None:
        stride = (-1,) * (tensor_stride - 1) if isinstance(tensor_stride, int) else tensor_stride
        self.set_key(stride, string_id)

    def set_key(self, tensor_stride: Sequence[int], string_id: str) -> None:
        self._name: _Name = (tuple(map(int, tensor_stride)), string_id)

    def is_key_set(self) -> bool:
        return -1 not in self._name[0]

    def get_key(self) -> tuple[list[int], str]:
        return self.get_tensor_stride(), self._name[1]

    def get_tensor_stride(self) -> list[int]:
        return list(self._name[0])

    def get_coordinate_size(self) -> int:
        return len(self._name[0]) + 1

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CoordinateMapKey) and self._name == other._name

    def __hash__(self) -> int:
        return hash(self._name)

    def __repr__(self) -> str:
        return "CoordinateMapKey({}, {!r})".format(*self.get_key())


class CoordinateManager:
    """Keeps every map that it is given or derives. The arguments after `D` are ignored."""

    def __init__(self, D: int = 0, *_: object, **__: object) -> None:
        self.D = checked_dimension(D)
        self._levels: dict[_Name, Level] = {}
        self._fields: dict[_Name, Tensor] = {}
        self._batch_columns: list[Tensor] = []  # of all that was inserted
        self._origin: CoordinateMapKey | None = None

    def insert_and_map(
        self, coordinates: Tensor, tensor_stride: Sizes = 1, string_id: str = ""
    ) -> tuple[CoordinateMapKey, tuple[Tensor, Tensor]]:
        """A new map's key, the first row of each of its voxels, and each row's voxel."""
        check_tensor("coordinates", coordinates, ("N", 1 + self.D), INTEGERS + FLOATS)
        coordinates, stride = to_int32(coordinates.detach()), self._stride(tensor_stride)
        level = Level.of(coordinates, stride)
        try:
            level.voxels.sites.index()
            firsts = inverse = torch.arange(len(level), device=coordinates.device)
        except ValueError:  # rows that repeat; any other fault is raised again below
            for row in coordinates[coordinates[:, 0] < 0][:1].tolist():
                raise ValueError(f"coordinates {row} have a negative batch index") from None
            firsts, inverse = first_occurrences(coordinates)
            level = level.kept(firsts)
            level.voxels.sites.index()
        self._batch_columns.append(level.voxels.sites.coords[:, 0].to(coordinates.device))
        return self._add(level, string_id), (firsts, inverse)

    def insert_field(
        self, coordinates: Tensor, tensor_stride: Sizes = 1, string_id: str = ""
    ) -> CoordinateMapKey:
        check_tensor("coordinates", coordinates, ("N", 1 + self.D), INTEGERS + FLOATS)
        name = _free_name(self._fields, self._stride(tensor_stride), string_id)
        self._fields[name] = coordinates.detach().to(torch.float32, copy=True)
        self._batch_columns.append(self._fields[name][:, 0].round().int())
        return CoordinateMapKey(*name)

    def stride(
        self, coordinate_map_key: CoordinateMapKey, stride: Sizes, string_id: str = ""
    ) -> CoordinateMapKey:
        """The map of the rounded-down coordinates. One of that stride and label is used again."""
        return self._strided(coordinate_map_key, self._stride(stride), string_id)

    def _strided(
        self, key: CoordinateMapKey, stride: Sequence[int], label: str = ""
    ) -> CoordinateMapKey:
        level = self._level(key)
        wider = tuple([own * step for own, step in zip(level.stride, stride)])
        name = (wider, label or key._name[1])
        if name not in self._levels:
            self._levels[name] = level.coarser(wider)
        return CoordinateMapKey(*name)

    def origin(self) -> CoordinateMapKey:
        """The map of global pools: a voxel at 0 for each batch index, in rising order."""
        if self._origin is None or len(self._batch_columns) > 1:
            self._batch_columns = [torch.cat(self._batch_columns).unique()]
            coordinates = torch.nn.functional.pad(self._batch_columns[0][:, None], (0, self.D))
            if self._origin is None or self.size(self._origin) != len(coordinates):
                self._origin = self._add(Level.of(coordinates, (0,) * self.D))
        return self._origin

    origin_field = origin

    def number_of_unique_batch_indices(self) -> int:
        return self.size(self.origin())

    def size(self, coordinate_map_key: CoordinateMapKey) -> int:
        return len(self._level(coordinate_map_key))

    def get_coordinates(self, key: CoordinateMapKey | Sizes) -> Tensor:
        return self._level(self._key(key)).coordinates()

    def get_coordinate_field(self, key: CoordinateMapKey) -> Tensor:
        return self._fields[key._name].clone()

    def get_unique_coordinate_map_key(self, tensor_stride: Sizes) -> CoordinateMapKey:
        names = [name for name in self._levels if name[0] == self._stride(tensor_stride)]
        if len(names) != 1:
            raise ValueError(f"{len(names)} maps have the tensor stride {tensor_stride}, not one")
        return CoordinateMapKey(*names[0])

    def kernel_map(
        self,
        in_key: CoordinateMapKey | Sizes,
        out_key: CoordinateMapKey | Sizes,
        stride: Sizes = 1,
        kernel_size: Sizes = 3,
        dilation: Sizes = 1,
        region_type: int = RegionType.HYPER_CUBE,
        region_offset: object = None,
        is_transpose: bool = False,
        is_pool: bool = False,
    ) -> dict[int, Tensor]:
        """For each tap that links any rows, int32 `[2, n]`: its input rows and output rows."""
        in_key, out_key = self._key(in_key), self._key(out_key)
        kernel = KernelGenerator(
            kernel_size, stride, dilation, False, region_type, dimension=self.D
        )
        if is_pool and kernel.kernel_size == kernel.kernel_stride:
            pairs = self.stride_map(out_key, in_key)[::-1] if is_transpose else None
            return {0: torch.stack(pairs or self.stride_map(in_key, out_key)).int()}
        route = Route.between(self._level(in_key), self._level(out_key), kernel, is_transpose)
        taps = (torch.stack(_pairs(rows)[::-1]).int() for rows in route.neighbors(kernel).T)
        return {tap: pairs for tap, pairs in enumerate(taps) if pairs.numel()}

    get_kernel_map = kernel_map

    def stride_map(
        self, in_key: CoordinateMapKey, stride_key: CoordinateMapKey
    ) -> tuple[Tensor, Tensor]:
        """Rows of the finer map, and the rows of the coarser one that hold them."""
        return _pairs(self._level(stride_key).holders(self.get_coordinates(in_key)).members[:, 0])

    def origin_map(self, key: CoordinateMapKey) -> tuple[Tensor, list[Tensor]]:
        """The batch indices, and the rows of every sample up to the highest."""
        return self._rows_by_sample(self.get_coordinates(key))

    def origin_field_map(self, key: CoordinateMapKey) -> tuple[Tensor, list[Tensor]]:
        return self._rows_by_sample(self._fields[key._name].round())

    def union_map(
        self, in_keys: Sequence[CoordinateMapKey], out_key: CoordinateMapKey
    ) -> list[Tensor]:
        """Sets `out_key` to the union. For each map, `[2, N]`: its rows, and the union's."""
        parts = [self.get_coordinates(key) for key in in_keys]
        stride = tuple(map(min, zip(*(key.get_tensor_stride() for key in in_keys))))
        union = Level.of(torch.cat(parts), stride, merged=True)
        out_key.set_key(*self._add(union, f"merge-{len(self._levels)}").get_key())
        return [torch.stack(_pairs(union.rows_of(part))) for part in parts]

    def interpolation_map_weight(
        self, key: CoordinateMapKey, samples: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Rows of the map, rows of `samples`, and the weight of each such pair."""
        links = self._level(key).interpolation(samples, samples.dtype)
        assert links.weights is not None
        found = links.members >= 0
        return links.members[found].int(), found.nonzero()[:, 0].int(), links.weights[found]

    def _output_key(
        self, key: CoordinateMapKey, kernel: KernelGenerator, transposed: bool
    ) -> CoordinateMapKey:
        """A transposed layer returns to the unlabelled map of its stride, if there is one."""
        if not transposed and not kernel.expand_coordinates:
            steps = kernel.kernel_stride
            return key if max(steps) == 1 else self._strided(key, steps)
        level = self._level(key)
        stride = output_stride(level.stride, kernel, transposed)
        if not kernel.expand_coordinates and (stride, "") in self._levels:
            return CoordinateMapKey(stride)
        return self._add(level.expanded(kernel, stride, transposed))

    def _rows_by_sample(self, coordinates: Tensor) -> tuple[Tensor, list[Tensor]]:
        samples, batch = self.get_coordinates(self.origin())[:, 0].long(), coordinates[:, 0].long()
        counts = batch.bincount(minlength=int(samples[-1]) + 1 if len(samples) else 0)
        return samples, list(batch.argsort(stable=True).split(counts.tolist()))

    def _add(self, level: Level, label: str = "") -> CoordinateMapKey:
        name = _free_name(self._levels, level.stride, label)
        self._levels[name] = level
        return CoordinateMapKey(*name)

    def _key(self, given: CoordinateMapKey | Sizes) -> CoordinateMapKey:
        if isinstance(given, CoordinateMapKey):
            return given
        return self.get_unique_coordinate_map_key(given)

    def _level(self, key: CoordinateMapKey) -> Level:
        if (level := self._levels.get(key._name)) is None:
            raise ValueError(f"{key} is not a map of this coordinate manager")
        return level

    def _stride(self, stride: Sizes) -> Stride:
        return tuple(per_axis("tensor_stride", stride, self.D, 1))


def output_stride(stride: Stride, kernel: KernelGenerator, transposed: bool) -> Stride:
    pairs = list(zip(stride, kernel.kernel_stride))
    if transposed and any(own % step or not own for own, step in pairs):
        raise ValueError(
            f"a transposed layer of stride {kernel.kernel_stride} needs a tensor stride that this "
            f"divides, got {list(stride)}"
        )
    return tuple([own // step if transposed else own * step for own, step in pairs])


def _free_name(taken: Mapping[_Name, object], stride: Stride, label: str) -> _Name:
    return (stride, f"{label}-{len(taken)}" if (stride, label) in taken else label)


def _pairs(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The places of `rows` that are not -1, and their values."""
    places = (rows >= 0).nonzero()[:, 0]
    return places, rows[places]


class SparseTensorOperationMode(enum.Enum):
    SEPARATE_COORDINATE_MANAGER = 0
    SHARE_COORDINATE_MANAGER = 1


class _Shared:
    mode = SparseTensorOperationMode.SEPARATE_COORDINATE_MANAGER
    manager: CoordinateManager | None = None


def set_sparse_tensor_operation_mode(operation_mode: SparseTensorOperationMode) -> None:
    _Shared.mode = SparseTensorOperationMode(operation_mode)


def sparse_tensor_operation_mode() -> SparseTensorOperationMode:
    return _Shared.mode


def global_coordinate_manager() -> CoordinateManager | None:
    return _Shared.manager


def set_global_coordinate_manager(coordinate_manager: CoordinateManager | None) -> None:
    _Shared.manager = coordinate_manager


def clear_global_coordinate_manager() -> None:
    _Shared.manager = None


def default_manager(dimension: int) -> CoordinateManager:
    if _Shared.mode == SparseTensorOperationMode.SEPARATE_COORDINATE_MANAGER:
        return CoordinateManager(dimension)
    _Shared.manager = _Shared.manager or CoordinateManager(dimension)
    return _Shared.manager
