"""A layer's footprint: fine = stride * coarse - padding + dilation * tap, on each axis."""

import math
from typing import NamedTuple

import torch

from .._checks import ALWAYS_FITS, Size3, Triple, as_triple, check_fits_in_memory

_LARGEST = 2**20
_MOST_TAPS = 2**15
_SMALL_TABLE = 2**20  # entries


class Window(NamedTuple):
    kernel: Triple
    stride: Triple
    padding: Triple
    dilation: Triple

    @staticmethod
    def checked(
        kernel_size: Size3, stride: Size3, padding: Size3 | None, dilation: Size3
    ) -> "Window":
        kernel = as_triple("kernel_size", kernel_size, 1, _LARGEST)
        if kernel[0] * kernel[1] * kernel[2] > _MOST_TAPS:
            raise ValueError(f"kernel_size may have at most {_MOST_TAPS} taps, got {kernel}")
        spacing = as_triple("dilation", dilation, 1, _LARGEST)
        if padding is None:
            padding = _centred(kernel, spacing)
        steps = as_triple("stride", stride, 1, _LARGEST)
        return Window(kernel, steps, as_triple("padding", padding, 0, _LARGEST), spacing)

    def flat(self) -> tuple[int, ...]:
        return self.kernel + self.stride + self.padding + self.dilation

    def centred_padding(self) -> tuple[int, ...]:
        return _centred(self.kernel, self.dilation)

    def is_symmetric(self) -> bool:
        """Whether reversing the links of a set with itself only reverses the order of the taps."""
        (kx, ky, kz), stride, (px, py, pz), (dx, dy, dz) = self
        reach = (dx * (kx - 1), dy * (ky - 1), dz * (kz - 1))
        return stride == (1, 1, 1) and reach == (2 * px, 2 * py, 2 * pz)

    def fan_out(self, toward_fine: bool) -> int:
        """The most sites that one voxel can reach."""
        most = 1
        for k, s, d in zip(self.kernel, self.stride, self.dilation):
            most *= k if toward_fine else min(k, d * (k - 1) // s + 1)
        return most

    def most_overlap(self, toward_fine: bool) -> int:
        """How many voxels of a solid block reach each site, at most."""
        return self.fan_out(toward_fine) // (self.fewest_children() if toward_fine else 1)

    def along(self, axis: int) -> "Window":
        """This window on one axis, and pointwise on the others."""
        return Window._make(
            (*other[:axis], own[axis], *other[axis + 1 :]) for own, other in zip(self, POINTWISE)
        )

    def piece_rows(self, rows: int, transposed: bool) -> int:
        """How many of a layer's output rows one neighbour table should hold.

        A fine voxel uses only one tap in each stride^3, so past stride 2 a transposed table is
        mostly empty. It is then made in pieces, each as large as the whole would be at stride 2.
        """
        taps = math.prod(self.kernel)
        if not transposed or taps * rows <= _SMALL_TABLE:
            return rows
        return min(rows, max(8 * self.fan_out(False) * rows, _SMALL_TABLE) // taps)

    def check_table_fits(self, rows: int, transposed: bool, device: torch.device) -> None:
        taps, rows = math.prod(self.kernel), self.piece_rows(rows, transposed)
        if (size := 4 * taps * rows) >= ALWAYS_FITS:  # the message takes longer than the check
            check_fits_in_memory(f"a map of {taps:,} taps for {rows:,} voxels", size, device)

    def fewest_children(self) -> int:
        """The fewest distinct sites that each coarse voxel adds, if none is clipped."""
        axes = zip(self.kernel, self.stride, self.dilation)
        return math.prod(min(k, s // math.gcd(s, d)) for k, s, d in axes)

    def output_shape(self, shape: Triple, transposed: bool, output_padding: Triple) -> Triple:
        """The shape that torch's dense layer would give."""
        sizes = []
        for axis, size, k, s, p, d, extra in zip("xyz", shape, *self, output_padding):
            reach = d * (k - 1) + 1
            if transposed:
                sizes.append((size - 1) * s - 2 * p + reach + extra)
            else:
                sizes.append((size + 2 * p - reach) // s + 1)
            if not 1 <= sizes[-1] < 2**31:
                raise ValueError(
                    f"on axis {axis}, extent {size} with kernel size {k}, stride {s}, padding {p} "
                    f"and dilation {d} gives an output extent of {sizes[-1]}"
                )
        return sizes[0], sizes[1], sizes[2]


def _centred(kernel: Triple, dilation: Triple) -> tuple[int, ...]:
    return tuple([d * (k - 1) // 2 for k, d in zip(kernel, dilation)])


POINTWISE = Window((1, 1, 1), (1, 1, 1), (0, 0, 0), (1, 1, 1))
