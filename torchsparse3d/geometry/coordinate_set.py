"""The voxels of a tensor: sites, their level, and the link to the finer set that they came from."""

import functools
import weakref
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from .._checks import Triple, check_fits_in_memory
from .._eager import is_traced, never_compiled, outside_modes
from .._torch import IS_ROCM, edit_mark, is_nvidia, is_unedited
from .._warn import warn
from .kernel_map import KernelMap
from .sites import PendingSites, Sites
from .window import Window

Stride = tuple[int | Fraction, ...]
UNIT = (1, 1, 1)
_INT32 = torch.iinfo(torch.int32)


def geometry_device(device: torch.device) -> torch.device:
    """Where the coordinates of a tensor on `device` are kept."""
    return device if device.type == "cuda" and not IS_ROCM else torch.device("cpu")


def simplified(stride: Sequence[int | Fraction]) -> Stride:
    return tuple([s.numerator if s.denominator == 1 else s for s in stride])


class _ParentsBatchSize:
    """A recorded level asks its parent late, because counting the samples ends the program.

    It is no `cached_property`, whose lock the compiler cannot follow before Python 3.12.
    """

    def __get__(self, voxels: "CoordinateSet | None", _: type) -> int | None:
        if voxels is None:
            return None
        samples = None if voxels.parent is None else voxels.parent.batch_size
        voxels.known_batch_size = samples
        return samples


class CoordinateSet:
    """Immutable. It holds its parent strongly and the sets derived from it weakly."""

    known_batch_size: Any = _ParentsBatchSize()

    def __init__(
        self,
        sites: Sites,
        device: torch.device,
        stride: Stride,
        spatial_shape: Triple | None,
        batch_size: int | None,
        parent: "CoordinateSet | None" = None,
    ) -> None:
        self.sites = sites
        self.device = device
        self.stride = stride
        self.spatial_shape = spatial_shape
        self.known_batch_size = batch_size
        self.parent = parent
        self._derived: dict[Any, weakref.ref[CoordinateSet]] = {}
        self._shown: tuple[Tensor, int | Tensor] | None = None

    @staticmethod
    def from_coords(
        coords: Tensor,
        stride: Stride,
        spatial_shape: Triple | None,
        batch_size: int | None,
        parent: "CoordinateSet | None" = None,
    ) -> "CoordinateSet":
        """A set with its own copy of `coords`, which is checked when it is first indexed."""
        device = coords.device
        if not is_nvidia(coords):
            coords = coords.cpu()
        if coords.dtype == torch.int64:
            _check_int32(coords)
        own = coords.to(torch.int32, memory_format=torch.contiguous_format, copy=True)
        sites = Sites(own, shape=spatial_shape, batch_size=batch_size)
        return CoordinateSet(sites, device, stride, spatial_shape, batch_size, parent)

    @property
    def rows(self) -> int:
        return self.sites.rows

    @property
    def batch_size(self) -> int:
        if self.known_batch_size is None:
            self.known_batch_size = self.sites.samples()
        return self.known_batch_size

    def shown_coords(self) -> Tensor:
        """The copy that users see. Kernels never read it, so no edit can corrupt a map."""
        if self._shown is None:
            shown = self._copy_coords()
            if is_traced():
                return shown[0]
            self._shown = shown
        return self._shown[0]

    @outside_modes
    def _copy_coords(self) -> tuple[Tensor, int | Tensor]:
        with torch.inference_mode(False):  # inference tensors do not count their edits
            copy = self.sites.coords.to(self.device, copy=True)
            if (used := self.used_rows()) is not None:
                # Padding repeats the first row: it indexes in bounds and moves no extreme.
                copy = copy.where(used[:, None], copy[:1] * used[0])
            return copy, edit_mark(copy)

    def storage(self) -> list[Tensor]:
        """The coordinates and their index. Tables look after their own streams."""
        return [self.shown_coords(), self.sites.coords, self.sites.index().words]

    def check_unedited(self) -> None:
        if self._shown is None or torch.compiler.is_compiling():
            return
        if not is_unedited(*self._shown):
            raise ValueError(
                "a SparseTensor's coords were edited in place. They are read-only: edit a clone "
                "and make a new SparseTensor from it"
            )

    def checked_coords(self) -> Tensor:
        """int64 [N, 4] on the tensor's device, known to be distinct and in bounds."""
        self.require_exact_rows("this operation")
        self.sites.index()
        return self.sites.coords.to(self.device, torch.int64)

    def require_exact_rows(self, what: str) -> None:
        if self.sites.count is not None:
            raise RuntimeError(f"{what} needs the voxel count on the host; it cannot be captured")

    def used_rows(self) -> Tensor | None:
        """bool [N] inside a captured graph, where the other rows are padding; else None."""
        count = self.sites.count
        return None if count is None else torch.arange(self.rows, device=self.device) < count

    def sample_of_row(self) -> Tensor:
        """int32 [N], where the geometry is kept. A captured graph's padding gets `batch_size`."""
        self.sites.index()
        batch, used = self.sites.coords[:, 0], self.used_rows()
        return batch if used is None else batch.where(used, self.batch_size)

    def sample_starts(self, sorted_samples: Tensor) -> Tensor:
        """int64 [B + 1]: where each sample starts in a sorted `sample_of_row`."""
        device = sorted_samples.device
        check_fits_in_memory("a result for batch_size samples", 32 * self.batch_size, device)
        bounds = torch.arange(self.batch_size + 1, device=device)
        return torch.searchsorted(sorted_samples.contiguous(), bounds)

    def rows_of(self, coords: Tensor) -> Tensor:
        """int64 [Q] on the tensor's device: the row of each of the int32 `coords`, or -1."""
        return self.sites.find(coords)[0].to(self.device, torch.int64)

    def with_sites(self, sites: Sites) -> "CoordinateSet":
        """Other voxels at the same level."""
        return CoordinateSet(
            sites, self.device, self.stride, self.spatial_shape, self.batch_size, self.parent
        )

    def to(self, device: torch.device, non_blocking: bool = False) -> "CoordinateSet":
        if device == self.device:
            return self
        home = geometry_device(device)
        # The host reads CPU coordinates at once, so a copy to it may not be left in flight.
        coords = self.sites.coords.to(home, non_blocking=non_blocking and home.type == "cuda")
        return self.with_storage(
            coords, device, self.parent and self.parent.to(device, non_blocking)
        )

    def with_storage(
        self, coords: Tensor, device: torch.device, parent: "CoordinateSet | None"
    ) -> "CoordinateSet":
        """The same voxels, held in another copy of the coordinates."""
        shape, batch_size = self.spatial_shape, self.known_batch_size
        sites = Sites(coords, shape=shape, batch_size=batch_size)
        return CoordinateSet(sites, device, self.stride, shape, batch_size, parent)

    def through(
        self,
        window: Window,
        transposed: bool = False,
        generative: bool = False,
        output_padding: Triple = (0, 0, 0),
        target: "CoordinateSet | None" = None,
    ) -> "tuple[CoordinateSet, KernelMap]":
        """The output voxels of a layer, and its links to them."""
        if target is not None:
            out = self._adopt(target, window, transposed)
        elif generative or (window.stride != UNIT and not transposed):
            out = self._reach(window, transposed, output_padding)
        elif window.stride == UNIT:
            out = self
        else:
            out = self._finer(window)
        # A capture counts its sets without gradients, and must derive the same ones with them.
        levels = (self, out) if self.sites.budget is None else None
        return out, KernelMap(self.sites, out.sites, window, transposed, levels)

    def _link_after(self, window: Window, transposed: bool) -> "CoordinateSet | None":
        if window.stride == UNIT:
            return self.parent
        return None if transposed else self

    def _adopt(self, target: "CoordinateSet", window: Window, transposed: bool) -> "CoordinateSet":
        expected = _scaled_stride(self.stride, window, transposed)
        if target.stride != expected and (target.stride != UNIT or self._comes_from(target)):
            warn(
                f"this layer leads from stride {self.stride} to {expected}, but target has stride "
                f"{target.stride}, so its voxels get the values of other places",
            )
        link = self._link_after(window, transposed)
        if target.parent is not None or link is None:
            return target
        level = (target.stride, target.spatial_shape, target.known_batch_size)
        return CoordinateSet(target.sites, target.device, *level, link)

    def _comes_from(self, other: "CoordinateSet") -> bool:
        """Only then is a stride of 1 known to be meant: it is also the constructor's default."""
        parent = self.parent
        return parent is not None and (parent.sites is other.sites or parent._comes_from(other))

    def _finer(self, window: Window) -> "CoordinateSet":
        stride = _scaled_stride(self.stride, window, True)
        if self.parent is None or self.parent.stride != stride:
            came_from = f"stride {self.parent.stride}" if self.parent else "no downsampling"
            raise ValueError(
                f"a transposed layer returns to the finer voxels of stride {stride}, but its input "
                f"came from {came_from}. Pass target= with the voxels to write, or use "
                "generative=True"
            )
        return self.parent

    def _reach(self, window: Window, transposed: bool, output_padding: Triple) -> "CoordinateSet":
        key = (window, transposed, output_padding)
        cached = self._derived.get(key)
        out = None if cached is None else cached()
        return self._derive(*key) if out is None else out

    @never_compiled
    def _derive(self, window: Window, transposed: bool, output_padding: Triple) -> "CoordinateSet":
        key = (window, transposed, output_padding)
        stride, shape = _next_level(self.stride, self.spatial_shape, *key)
        sites = self.sites.reach(window, transposed, shape)
        link = self._link_after(window, transposed)
        samples = vars(self).get("known_batch_size")
        out = CoordinateSet(sites, self.device, stride, shape, samples, link)
        if samples is None and link is self and type(sites) is PendingSites:
            del out.known_batch_size
        elif samples is None:
            out.known_batch_size = self.batch_size
        self._derived[key] = weakref.ref(out)
        return out


def _scaled_stride(stride: Stride, window: Window, transposed: bool) -> Stride:
    pairs = list(zip(stride, window.stride))
    if not transposed:
        return simplified([own * step for own, step in pairs])
    return tuple([own // step if own % step == 0 else Fraction(own, step) for own, step in pairs])


@functools.lru_cache(maxsize=1024)
def _next_level(
    stride: Stride, shape: Triple | None, window: Window, transposed: bool, output_padding: Triple
) -> tuple[Stride, Triple | None]:
    next_shape = shape and window.output_shape(shape, transposed, output_padding)
    return _scaled_stride(stride, window, transposed), next_shape


def _check_int32(coords: Tensor) -> None:
    outside = ((coords < _INT32.min) | (coords > _INT32.max)).any(1)
    if outside.any():
        row = int(outside.nonzero()[0])
        raise ValueError(f"coords row {row}, {tuple(coords[row].tolist())}, does not fit in int32")
