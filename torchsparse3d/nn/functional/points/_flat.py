"""Flat clouds with sorted batch vectors, laid out as the padded batches that the kernels take."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...._checks import INTEGERS, check_fits_in_memory, check_same_device, check_tensor
from ...._eager import never_compiled


class Layout(NamedTuple):
    """Where the rows of a flat `[P, ...]` tensor lie in a padded `[B, size, ...]` one."""

    starts: Tensor  # int64 [B]: each sample's first row
    lengths: Tensor  # int64 [B]
    places: Tensor  # int64 [P]: sample * size + slot
    size: int

    def padded(self, rows: Tensor) -> Tensor:
        count = self.starts.shape[0]
        blank = rows.new_zeros(count * self.size, rows.shape[1])
        return blank.index_copy_(0, self.places, rows).view(count, self.size, rows.shape[1])

    def flat(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1).index_select(0, self.places)

    def rows(self, slots: Tensor) -> Tensor:
        """Indices `[B, ...]` into each sample, as rows of the flat tensor. -1 stays."""
        starts = self.starts.view(-1, *[1] * (slots.dim() - 1))
        return torch.where(slots >= 0, slots + starts, -1)


@never_compiled
def sample_count(name: str, batch: Tensor, points: Tensor) -> int:
    """Checks a batch vector, and returns its last sample + 1."""
    check_tensor(name, batch, (points.shape[0],), INTEGERS)
    check_same_device(points=points, **{name: batch})
    if not batch.shape[0]:
        return 0
    steps = batch.long().diff(prepend=batch.new_zeros(1, dtype=torch.int64))
    lowest_step, last = torch.stack([steps.min(), batch[-1].long()]).tolist()
    if lowest_step < 0:
        row = int((steps < 0).nonzero()[0])
        rule = f"be sorted, but {name}[{row}] is {int(batch[row])} after {int(batch[row - 1])}"
        raise ValueError(f"{name} must {rule if row else f'not be negative, got {int(batch[0])}'}")
    return int(last) + 1


@never_compiled
def layout_of(batch: Tensor, count: int) -> Layout:
    """For a checked batch vector with values below `count`."""
    batch = batch.long().contiguous()
    check_fits_in_memory(f"a batch of {count} samples", 24 * count, batch.device)
    bounds = torch.searchsorted(batch, torch.arange(count + 1, device=batch.device))
    starts, lengths = bounds[:-1], bounds.diff()
    size = int(lengths.max()) if count else 0
    check_fits_in_memory(f"{count} clouds padded to {size} points", 12 * count * size, batch.device)
    slots = torch.arange(batch.shape[0], device=batch.device) - starts[batch]
    return Layout(starts, lengths, batch * size + slots, size)
