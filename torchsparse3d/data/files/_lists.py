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
    return np.concatenate([NO_LISTS.lengths, *(_count_words(b.text()) for b in lines.blocks())])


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


def _letters(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("ascii", "replace"), np.uint8)


def _count_words(text: str) -> np.ndarray:
    letters = _letters(text)
    is_space = letters <= ord(" ")
    starts = np.flatnonzero(is_space[:-1] > is_space[1:])
    return np.diff(np.searchsorted(starts, np.flatnonzero(letters == ord("\n"))))


def _before_slashes(text: str) -> str:
    letters = _letters(text)
    is_slash, is_space = letters == ord("/"), letters <= ord(" ")
    if (is_space[:-1] & is_slash[1:]).any():
        raise ValueError
    marks = np.flatnonzero(is_slash | is_space)
    is_cut = np.repeat(is_slash[marks], np.diff(marks, append=len(letters)))
    return letters[~is_cut].tobytes().decode()


def _parse(text: str) -> Lists:
    text = _before_slashes(text) if "/" in text else text
    lengths = _count_words(text)
    if not lengths.any():
        return Lists(NO_LISTS.values, lengths)
    dtype = float if "." in text or "e" in text or "n" in text else np.int64
    values = np.loadtxt([text.replace("\n", " ")], dtype, comments=None, ndmin=1)
    if len(values) != lengths.sum():
        raise ValueError
    return Lists(values, lengths)
