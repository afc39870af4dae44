"""`torchsparse.backend`: the one compiled class that point-voxel models call themselves."""

import torch
from torch import Tensor

from ..._checks import INTEGERS, Size3, as_triple, check_same_device, check_tensor
from ...nn.functional._grid import int32_queries
from .._rows import Frame, Rows, index_rows
from .._torchsparse.taps import get_kernel_offsets

__all__ = ["GPUHashTable"]

_FRAME = Frame("coords", batch_last=True, negative=True)


class GPUHashTable:
    """Looks up (x, y, z, batch) exactly, on any device. Its buffers stay unused."""

    def __init__(self, *buffers: Tensor | int) -> None:
        self._rows: Rows | None = None

    def insert_coords(self, coords: Tensor) -> None:
        if self._rows is not None:
            raise NotImplementedError("a second GPUHashTable.insert_coords is not supported")
        self._rows = index_rows(coords, _FRAME, report_duplicates=False)

    def lookup_coords(
        self, coords: Tensor, kernel_sizes: Size3, strides: Size3, kernel_volume: int
    ) -> Tensor:
        """int32 `[N, V]`: one more than the row at `strides * coords + offset`, or 0."""
        if self._rows is None:
            raise ValueError("call insert_coords before lookup_coords")
        check_tensor("coords", coords, ("N", 4), INTEGERS)
        voxels, lowest = self._rows.voxels, self._rows.lowest
        check_same_device(table=torch.empty(0, device=voxels.device), coords=coords)
        offsets = get_kernel_offsets(kernel_sizes, device=coords.device)
        if kernel_volume != len(offsets):
            raise ValueError(f"kernel_volume must be {len(offsets)}, got {kernel_volume}")
        queries = coords.long().roll(1, 1)[:, None].repeat(1, len(offsets), 1)
        queries[..., 1:] *= queries.new_tensor(as_triple("strides", strides))
        queries[..., 1:] += offsets
        found = voxels.rows_of(int32_queries(queries.flatten(0, 1)))
        if lowest is not None:
            found = lowest.members[found, 0].masked_fill(found < 0, -1)
        return (found + 1).int().view(queries.shape[:2])
