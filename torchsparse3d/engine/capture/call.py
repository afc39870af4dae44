"""The arguments of a call, as the tensors that a graph reads and the rest, which it bakes in."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn

from ...geometry import CoordinateSet, Sites
from ...tensor import SparseTensor, on_voxels, voxels_of
from ..optimize import run_watched


class Form(Protocol):
    """All that a stand-in's tensor is, besides its features and voxels. Equal forms are alike."""

    @property
    def allows_negative(self) -> bool: ...

    def wrap(self, x: SparseTensor) -> object: ...


def is_sparse(value: object) -> bool:
    return isinstance(value, SparseTensor) or hasattr(type(value), "_unwrapped")


def unwrapped(value: Any) -> tuple[Any, Form | None]:
    """A stand-in's tensor as a native one, unchecked. Anything else stays as it is."""
    return value._unwrapped() if hasattr(type(value), "_unwrapped") else (value, None)


class Constant(NamedTuple):
    kind: type  # 1, 1.0 and True are equal
    value: object


class Call(NamedTuple):
    voxels: CoordinateSet
    form: Form | None
    tensors: tuple[Tensor, ...]  # the sparse arguments' features, and then the plain tensors
    sparse_count: int
    places: tuple[int | Constant, ...]  # for each argument, its number among `tensors`

    @staticmethod
    def of(args: Sequence[Any]) -> "Call":
        """Raises TypeError or ValueError for arguments that no graph can take."""
        if len(args) == 1 and type(args[0]) is SparseTensor:
            return Call(voxels_of(args[0]), None, (args[0]._feats,), 1, (0,))
        sparse = [i for i, arg in enumerate(args) if is_sparse(arg)]
        plain = [i for i, arg in enumerate(args) if isinstance(arg, Tensor)]
        if not sparse:
            kinds = ", ".join(type(arg).__name__ for arg in args)
            raise TypeError(f"one argument must be a SparseTensor, got ({kinds})")
        x, form = unwrapped(args[sparse[0]])
        voxels = voxels_of(x)
        for other in (args[i] for i in sparse[1:]):
            if form or not isinstance(other, SparseTensor) or voxels_of(other) is not voxels:
                raise ValueError(
                    "several sparse arguments must be native, and made from one another with "
                    "replace_feats"
                )
        for tensor in (args[i] for i in plain):
            if tensor.device != voxels.device:
                raise ValueError(f"a tensor is on {tensor.device}, but the voxels on {x.device}")
        tensors = (x._feats, *[args[i]._feats for i in sparse[1:]], *[args[i] for i in plain])
        numbers = {position: number for number, position in enumerate(sparse + plain)}
        places = [numbers[i] if i in numbers else _constant(arg) for i, arg in enumerate(args)]
        return Call(voxels, form, tensors, len(sparse), tuple(places))

    def layout(self) -> tuple[Any, ...]:
        """What all the calls of a captured module must agree in."""
        voxels, sparse = self.voxels, self.sparse_count
        shapes = [tensor.shape[i < sparse :] for i, tensor in enumerate(self.tensors)]
        order = [place if type(place) is int else None for place in self.places]
        return shapes, order, self.form, voxels.stride, voxels.spatial_shape, voxels.device

    def with_tensors(self, tensors: Sequence[Tensor]) -> "Call":
        return self._replace(tensors=tuple(tensors))

    def with_sites(self, sites: Sites, tensors: Sequence[Tensor]) -> "Call":
        voxels = self.voxels
        level = (voxels.device, voxels.stride, voxels.spatial_shape, voxels.batch_size)
        return self._replace(voxels=CoordinateSet(sites, *level), tensors=tuple(tensors))

    def rows_of(self, tensors: Sequence[Any], rows: slice) -> list[Any]:
        """Tensors like `self.tensors` or None, with those of the sparse arguments cut to `rows`."""
        sparse = self.sparse_count
        return [t if t is None or i >= sparse else t[rows] for i, t in enumerate(tensors)]

    def arguments(self) -> tuple[Any, ...]:
        sparse = self.sparse_count
        values: list[Any] = [on_voxels(feats, self.voxels) for feats in self.tensors[:sparse]]
        values = [*(map(self.form.wrap, values) if self.form else values), *self.tensors[sparse:]]
        return tuple(values[p] if isinstance(p, int) else p.value for p in self.places)

    def run(self, module: nn.Module) -> Any:
        # A stand-in's model calls torch's own norms, which only a watcher can keep from padding.
        if self.form:
            return run_watched(module, module, *self.arguments())
        return module(*self.arguments())


def _constant(value: object) -> Constant:
    if not isinstance(value, int | float | str | None):
        raise TypeError(
            "an argument must be a tensor, a sparse tensor, a number, a string or None, got "
            + type(value).__name__
        )
    return Constant(type(value), value)
