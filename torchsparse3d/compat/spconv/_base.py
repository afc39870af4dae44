"""The base classes of the layers, and the rules for their output voxels."""

import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ..._checks import Triple
from ...geometry import Window
from ...nn.functional.conv import ConvSettings
from .._coordinates import Coordinates, showing
from .._rows import Frame, Rows, warn_if_emptied
from .._unsupported import refuse
from .core import ConvAlgo, IndiceData, SparseConvTensor, per_axis

Sizes = int | Sequence[int]
VOXEL_COUNT = "max_num_voxels_during_training"
_GEOMETRY = frozenset(
    ("kernel_size", "stride", "padding", "dilation", "output_padding", "subm", "transposed")
)


class SparseModule(nn.Module):
    """`SparseSequential` passes the sparse tensor to these, and its features to other layers."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__()
        self.name = name
        self._sparse_unique_name = ""


class WindowLayer(SparseModule):
    """What convolutions and pools share."""

    transposed = False
    inverse = False
    record_voxel_count = False
    output_padding: Sequence[int] = ()

    def __init__(
        self,
        ndim: int,
        kernel_size: Sizes,
        stride: Sizes,
        padding: Sizes,
        dilation: Sizes,
        subm: bool,
        indice_key: Any,
        algo: ConvAlgo | None,
        record_voxel_count: bool,
        name: str | None,
    ) -> None:
        super().__init__(name)
        if ndim not in (1, 2, 3):
            refuse(f"{type(self).__name__} in {ndim} dimensions", "use one, two or three")
        self.ndim = ndim
        self.kernel_size = per_axis("kernel_size", kernel_size, ndim, 1)
        self.stride = per_axis("stride", stride, ndim, 1)
        self.padding = per_axis("padding", padding, ndim, 0)
        self.dilation = per_axis("dilation", dilation, ndim, 1)
        self.subm = subm
        self.indice_key = indice_key
        self.algo = algo or ConvAlgo.MaskImplicitGemm
        self.record_voxel_count = record_voxel_count
        if record_voxel_count and not subm:
            self.register_buffer(VOXEL_COUNT, torch.zeros(1, dtype=torch.int32))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _GEOMETRY:
            self.__dict__.pop("_settings", None)
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in super().__getstate__().items() if key != "_settings"}

    @functools.cached_property
    def _settings(self) -> ConvSettings:
        kernel, dilation = self._triple("kernel_size", 1), self._triple("dilation", 1)
        if self.subm:
            if not all(size % 2 for size in kernel):
                raise ValueError(f"a SubM layer needs odd kernel sizes, got {self.kernel_size}")
            return ConvSettings.checked(
                Window.checked(kernel, 1, None, dilation), 1, False, False, 0
            )
        window = Window.checked(
            kernel, self._triple("stride", 1), self._triple("padding", 0), dilation
        )
        settings = ConvSettings.checked(window, 1, self.transposed or self.inverse, True, 0)
        if not self.transposed:
            return settings
        # spconv's output shape leaves the dilation out.
        extra = zip(self._triple("output_padding", 0), kernel, dilation)
        x, y, z = (e - (d - 1) * (k - 1) for e, k, d in extra)
        return settings._replace(output_padding=(x, y, z))

    def _triple(self, name: str, lowest: int) -> Triple:
        values = per_axis(name, getattr(self, name), self.ndim, lowest)
        x, y, z = values + [lowest] * (3 - self.ndim)
        return x, y, z

    def _advance(self, out: SparseConvTensor, rows: Rows) -> Rows:
        """Moves `out`, a copy of the input whose rows are `rows`, to this layer's output rows."""
        ndim, key, settings = self.ndim, self.indice_key, self._settings
        if rows.frame.axes != ndim:
            raise ValueError(
                f"{type(self).__name__} takes {ndim} axes, but the input's spatial_shape is "
                f"{out.spatial_shape}"
            )
        earlier = out.indice_dict.get(key)
        if self.inverse:
            return self._return(out, rows, earlier)
        if earlier is not None:
            if self._shares_map_with(earlier):
                return rows
            self._refuse_sharing(earlier)
        source = target = (out._coordinates, rows)
        if not self.subm:
            voxels = settings.route(rows.voxels, None)[0]
            shape = voxels.spatial_shape[:ndim]  # type: ignore[index]
            rows = Rows(voxels, Frame("indices", ndim, shape, rows.frame.batch_size))
            out._coordinates, out.spatial_shape = Coordinates(None, rows), list(shape)
            target = (out._coordinates, rows)
            warn_if_emptied(source[1], rows, "widen the spatial_shape or the padding")
            if self.record_voxel_count:
                self._buffers[VOXEL_COUNT].clamp_(min=rows.count)  # type: ignore[union-attr]
        if key is not None:
            record = IndiceData(settings.window, self.subm, settings.transposed, source, target)
            out.indice_dict = {**out.indice_dict, key: record}
        return rows

    def _shares_map_with(self, earlier: IndiceData) -> bool:
        are_subm = self.subm and earlier.is_subm and not self.inverse
        return are_subm and earlier._window == self._settings.window

    def _taps(self, x: SparseConvTensor) -> tuple[Window, bool]:
        """The window that links the two sides, and whether the output is the fine one."""
        if self.inverse:
            earlier = x.indice_dict[self.indice_key]
            return earlier._window, not earlier._transposed
        return self._settings.window, self._settings.transposed

    def _refuse_sharing(self, earlier: IndiceData) -> NoReturn:
        if not (self.subm and earlier.is_subm):
            raise ValueError(
                f"indice_key {self.indice_key!r} is in use already; only SubM layers may share one"
            )
        # spconv 1 reused the earlier layer's pairs here, so its checkpoints mean something else.
        raise ValueError(
            f"SubM layers that share indice_key {self.indice_key!r} must agree, but one has "
            f"kernel size {earlier.ksize} and dilation {earlier.dilation}, and this one "
            f"{self.kernel_size} and {self.dilation}"
        )

    def _return(self, out: SparseConvTensor, rows: Rows, earlier: IndiceData | None) -> Rows:
        what = f"an inverse layer with indice_key {self.indice_key!r}"
        if earlier is None or earlier.is_subm:
            keys = [key for key, record in out.indice_dict.items() if not record.is_subm]
            raise ValueError(
                f"{what} needs an earlier regular convolution or pool with that key; the input "
                f"knows {keys}"
            )
        if earlier._window.kernel != self._settings.window.kernel:
            raise ValueError(f"{what} needs kernel size {earlier.ksize}, got {self.kernel_size}")
        if earlier._target[1].frame.shape != rows.frame.shape:
            raise ValueError(
                f"{what} needs an input of spatial_shape {earlier.out_spatial_shape}, got "
                f"{out.spatial_shape}"
            )
        coordinates, target = earlier._source
        if target.voxels.device != rows.voxels.device:
            raise ValueError(
                f"{what} got an input on {rows.voxels.device}, but the earlier layer ran on "
                f"{target.voxels.device}"
            )
        out._coordinates, out.spatial_shape = showing(target, coordinates), earlier.spatial_shape
        return target

    def get_max_num_voxels(self) -> Tensor | None:
        """The most output voxels so far, with `record_voxel_count`."""
        return self._buffers.get(VOXEL_COUNT)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        if VOXEL_COUNT in self._buffers:
            state.setdefault(prefix + VOXEL_COUNT, torch.zeros(1, dtype=torch.int32))
        super()._load_from_state_dict(state, prefix, *args)

    def extra_repr(self) -> str:
        names = ("kernel_size", "stride", "padding", "dilation", "indice_key")
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
