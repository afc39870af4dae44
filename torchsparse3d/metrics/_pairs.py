"""The pairs of a true box and a detection that may match."""

from collections.abc import Iterator

import numpy as np

_PAIRS_AT_ONCE = 2**18


def pairs_within_frames(
    label_frames: np.ndarray, found_frames: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each label with each detection of its frame, in one or more pieces of bounded size.

    `found_frames` must be sorted.
    """
    first = np.searchsorted(found_frames, label_frames)
    counts = np.searchsorted(found_frames, label_frames, side="right") - first
    starts, total = counts.cumsum() - counts, int(counts.sum())
    for begin in range(0, max(total, 1), _PAIRS_AT_ONCE):
        pair = np.arange(begin, min(begin + _PAIRS_AT_ONCE, total))
        label = np.searchsorted(starts, pair, side="right") - 1
        yield label, first[label] + pair - starts[label]
