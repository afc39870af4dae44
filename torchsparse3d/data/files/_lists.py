"""Rows of unequal length, such as the corners of polygons, without a Python object for each."""

from typing import NamedTuple

import numpy as np

from ._lines import Lines


class Lists(NamedTuple):
    values: np.ndarray  # of all rows, end to end
    lengths: np.ndarray


NO_LISTS = Lists(np.zeros(0, np.int64), np.zeros(0, np.int64))


def spans(starts: np.ndarray, lengths: np.ndarray, step: int = 1) -> np.ndarray:
    """For each row, `length` positions from its start."""
    firsts = np.cumsum(lengths) - lengths
    return np.repeat(starts - firsts * step, lengths) + np.arange(lengths.sum()) * step


def word_counts(lines: Lines) -> np.ndarray:
    return np.concatenate([NO_LISTS.lengths, *(_words(b.text())[1] for b in lines.blocks())])


def parse_lists(lines: Lines) -> Lists:
    """The numbers of each line. Of OBJ's 7/8/9 only the first counts."""
    return Lists(*map(np.concatenate, zip(NO_LISTS, *map(_parse_block, lines.blocks()))))


def _parse_block(lines: Lines) -> Lists:
    try:
        return _parse(lines.text())
    except ValueError:
        if len(lines) == 1:
            raise lines.fault(0, "is cut short or damaged") from None
    return Lists(
        *map(np.concatenate, zip(*(_parse_block(lines[k : k + 1]) for k in range(len(lines)))))
    )


def _words(text: str) -> tuple[np.ndarray, np.ndarray]:
    """Where each word starts, and how many each line has."""
    letters = np.frombuffer(text.encode("ascii", "replace"), np.uint8)
    is_space = letters <= ord(" ")
    starts = np.flatnonzero(is_space[:-1] > is_space[1:])
    return starts + 1, np.diff(np.searchsorted(starts, np.flatnonzero(letters == ord("\n"))))


def _parse(text: str) -> Lists:
    starts, lengths = _words(text)
    spaced = text.replace("/", " ")
    if not len(starts):
        return Lists(NO_LISTS.values, lengths)
    dtype = float if "." in text or "e" in text or "n" in text else np.int64
    values = np.loadtxt([spaced.replace("\n", " ")], dtype, comments=None, ndmin=1)
    if "/" in text:
        values = values[
            np.frombuffer(text.encode("ascii"), np.uint8)[_words(spaced)[0] - 1] != ord("/")
        ]
    if len(values) != len(starts):
        raise ValueError
    return Lists(values, lengths)
