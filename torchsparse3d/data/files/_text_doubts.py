"""A table without names has x, y and z first. These checks refuse one that looks otherwise."""

import re
from pathlib import Path

import numpy as np

from ..._warn import warn
from ._cells import count_numbers, delimiter_of, is_comment
from ._lines import Lines
from ._text_layout import Layout, is_prose
from ._text_names import ADVICE, names_in

_COLUMN_WORD = re.compile(r"(\w?|\w+_)[xyz](\d|_\w+)?|id|time|l(at|on|ong)(itude)?|\w+(st|th)ing")
_PHRASE = re.compile(r"[#/% ]*[A-Z][a-z]+ [a-z]{2,} |\W*$")  # as "Leica scan export", or a rule
_FIRST_IDS = 50


def check_has_no_header(path: Path, layout: Layout) -> None:
    """A line of words as wide as the table may name its columns, in words that we do not know."""
    above = layout.above
    for row, text in enumerate(above):
        names, is_spaced = names_in(text), delimiter_of(text) == " "
        is_sentence = is_spaced and any(map(is_prose, names))
        if len(names) != layout.width or count_numbers(names) or is_sentence:
            continue
        has_names = any(map(_COLUMN_WORD.fullmatch, names)) or all(
            len(name) == 1 and name.isalpha() for name in names
        )
        is_remark = (
            row < len(above) - 1
            or (is_spaced and _PHRASE.match(text))
            or (layout.width == 3 and is_comment(text))
        )
        if has_names or not is_remark:
            raise ValueError(f"it has no xyz: {above.fault(row, 'may be its header')}; {ADVICE}")
        if layout.width > 3 and any(map(str.isalpha, text)):
            warn(f"{path}: {above.fault(row, 'is taken for a title')}; if it is not, {ADVICE}")


def check_first_rows(path: Path, body: Lines, layout: Layout) -> None:
    sample = layout.sample
    is_whole = not any(_with_fractions(sample))
    # 1,5,2,25,3,05 could be the point (1.5, 2.25, 3.05).
    leading_zero = any(re.fullmatch(r"0\d+", cell) for row in sample for cell in row[1:6])
    in_pairs = all(len(row) >= 6 and "".join(row[1:6:2]).isdecimal() for row in sample)
    if layout.delimiter == "," and is_whole and (leading_zero or in_pairs):
        raise ValueError(f"commas may mark both decimals and columns; {ADVICE}")
    if all(len(row) > 3 and not count_numbers(row[:1]) for row in sample):
        raise ValueError(f"its first column holds words, so it is not x; {ADVICE}")
    first = sample[0][not sample[0][0] :]  # pandas leaves the cell above its index empty
    if len(sample) > 1 and first == [str(k) for k in range(len(first))]:
        doubt = f"line {body.numbers[0]} may be a point or column numbers: delete it, or keep it"
        if not is_whole or first != sample[0]:
            raise ValueError(f"{doubt} with columns=")
        warn(f"{path}: {doubt} with columns=, as it is kept now")


@np.errstate(invalid="ignore")
def check_first_column(columns: list[np.ndarray], layout: Layout) -> None:
    """With four or more columns, the first may number the points or give their times."""
    first, fractions = columns[0], _with_fractions(layout.sample)
    if layout.width <= 3 or (layout.stated_count is not None and fractions[0]):
        return
    size, others = np.abs(first), np.median(np.abs(np.stack(columns[1:3])[:, :1000]), 1)
    if size.min() > max(1e8, 1e4 * others.max()) and _is_sorted(first):
        raise ValueError(f"its first column may be times, and not x; {ADVICE}")
    is_small = not fractions[0] and 100 * (size.max() + 10) < others.min()
    if not (first % 1).any() and (is_small or _looks_like_ids(first, columns[1], fractions)):
        raise ValueError(f"its first column counts the rows, so it may not be x; {ADVICE}")


def _looks_like_ids(first: np.ndarray, second: np.ndarray, fractions: list[bool]) -> bool:
    """Whole numbers, few of them repeated, that precede three fractions, or run, or are sorted."""
    if fractions[:4] == [False, True, True, True]:
        return len(first) > 1 and _mostly_differ(first[:_FIRST_IDS])
    is_run = len(first) > (3 if any(fractions) else 1) and np.ptp(first) < len(first)
    is_sorted = len(first) > 3 and not fractions[0] and _is_sorted(first)
    is_diagonal = not fractions[1] and (np.diff(first) == np.diff(second)).all()
    return (is_run or is_sorted) and not is_diagonal and _mostly_differ(first)


def _with_fractions(sample: list[list[str]]) -> list[bool]:
    return [bool(re.search("[.,]", "".join(cells))) for cells in zip(*sample)]


def _is_sorted(values: np.ndarray) -> bool:
    steps = np.diff(values)
    return bool((steps >= 0).all() or (steps <= 0).all())


def _mostly_differ(values: np.ndarray) -> bool:
    return 3 * len(np.unique(values)) >= 2 * len(values)
