"""The body of a table as columns. `np.loadtxt` parses it; gaps and words it leaves as text."""

import contextlib
import itertools
import re
from collections.abc import Collection, Sequence

import numpy as np

from ._cells import (
    GAPS,
    NUMBER,
    OTHER_MARK,
    SPACERS,
    SPREADSHEET_ERROR,
    cells_of,
    count_numbers,
    delimiter_of,
    is_number,
)
from ._lines import Lines

_AS_NAN = dict.fromkeys(GAPS, "nan")
_NO_VALUE = re.compile("|".join([*map(re.escape, GAPS), SPREADSHEET_ERROR]), re.IGNORECASE)
_SWAP_MARKS = bytes.maketrans(b".,", b",.")
_DOUBT = 'line {}: the mark in {!r} may set off decimals or thousands; pass decimal="," or "."'
_FIRST_ROWS = 20
_MOST_PADDING = 2**26  # letters; NumPy pads every word of a column to the longest


def parse_columns(lines: Lines, width: int) -> list[np.ndarray]:
    """`width` columns of float64."""
    delimiter = delimiter_of(lines.at(0) if lines else "")
    return parse_table(lines, width, delimiter, None, range(width))[0]


def parse_table(
    lines: Lines, width: int, delimiter: str, decimal: str | None, required: Sequence[int]
) -> tuple[list[np.ndarray], str]:
    """The columns and the decimal mark. Columns that are not `required` may hold words or gaps."""
    if not lines:
        return [np.zeros(0)] * width, "."
    rows = [cells_of(text, delimiter, trim=False) for text in lines[:_FIRST_ROWS]]
    if delimiter == "\t" and any(len(row) < width or any(row[width:]) for row in rows):
        delimiter = " "  # tabs that align, or are mixed with spaces
    body = _Body(lines, width, delimiter, decimal or _decimal_mark(lines, delimiter, required))
    return [body.column(k, k in required) for k in range(width)], body.decimal


class _Body:
    """Parsed in blocks, so that a gap or a word makes text of one column, from there on."""

    def __init__(self, lines: Lines, width: int, delimiter: str, decimal: str) -> None:
        self.lines, self.width, self.delimiter, self.decimal = lines, width, delimiter, decimal
        self.as_text: set[int] = set()
        self.tables = [self._parse(block) for block in lines.blocks()]

    def column(self, k: int, required: bool) -> np.ndarray:
        parts = [table[f"f{k}"] for table in self.tables]
        with contextlib.suppress(ValueError):
            return np.concatenate(
                [
                    part
                    if part.dtype == float
                    else _floats(self._cells(part), self.decimal, required)
                    for part in parts
                ]
            )
        cells = []
        for block, part in zip(self.lines.blocks(), parts):
            part = self._load(block, {k, *self.as_text})[f"f{k}"] if part.dtype == float else part
            cells += self._cells(part)
        return _odd_column(cells, self.lines.numbers, self.decimal, required)

    def _parse(self, block: Lines) -> np.ndarray:
        if self.delimiter != " " and _has_more_cells(block.text(), self.width, self.delimiter):
            _check_rows(block, self.width, self.delimiter)
        with contextlib.suppress(ValueError):
            return self._load(block, self.as_text)
        try:
            table = self._load(block, range(self.width))
        except ValueError:
            _check_rows(block, self.width, self.delimiter)
            raise ValueError("it is not a text table: its quotes do not pair up") from None
        self.as_text |= {k for k in range(self.width) if not _are_plain(table[f"f{k}"])}
        return table

    def _load(self, block: Lines, as_text: Collection[int]) -> np.ndarray:
        text, mark = block.text(), self.delimiter
        if self.decimal == ",":  # NumPy knows only the point
            text, mark = _swap_marks(text), OTHER_MARK.get(mark, mark)
        rows, separator = _rows_for_numpy(text, mark)
        dtype = [(f"f{k}", object if k in as_text else float) for k in range(self.width)]
        kept = None if mark == " " else range(self.width)  # rows may end in separators
        table = np.loadtxt(rows, dtype, None, separator, usecols=kept, ndmin=1, quotechar='"')
        if len(table) != len(block):  # an open quote has joined lines
            raise ValueError
        return table

    def _cells(self, part: np.ndarray) -> list[str]:
        """As they are in the file, without the spaces round them."""
        cells = part.tolist()
        text = "\n".join(cells)
        cells = _swap_marks(text).split("\n") if self.decimal == "," else cells
        return list(map(str.strip, cells)) if " " in text or "\t" in text else cells


def _swap_marks(text: str) -> str:
    return text.encode().translate(_SWAP_MARKS).decode()


def _rows_for_numpy(text: str, delimiter: str) -> tuple[list[str], str | None]:
    """NumPy sees a quote only directly after a single separator."""
    if delimiter == " " and '"' in text:
        return list(map(" ".join, map(str.split, text.split("\n")))), " "
    if ' "' in text:
        text = re.sub(rf'([\n{delimiter}]) *("(?:[^"\n]|"")*")', r"\1\2", text)
    return text.split("\n"), None if delimiter == " " else delimiter


def _has_more_cells(text: str, width: int, delimiter: str) -> bool:
    """Whether a line may hold more than separators after `width` cells."""
    letters = np.frombuffer(text.encode().translate(None, b" "), np.uint8)
    marks, ends = (np.flatnonzero(letters == ord(letter)) for letter in (delimiter, "\n"))
    if '"' in text:
        is_quoted = np.logical_xor.accumulate(letters == ord('"'))
        marks = marks if is_quoted[ends].any() else marks[~is_quoted[marks]]
    marks_before = np.searchsorted(marks, ends)
    surplus = np.diff(marks_before) - (width - 1)
    rows = np.flatnonzero(surplus > 0)
    last_cell_ends = marks[marks_before[rows] + width - 1]
    return bool((ends[rows + 1] - last_cell_ends > surplus[rows]).any())


def _are_plain(cells: np.ndarray) -> bool:
    try:
        cells.astype(float)
    except ValueError:
        return False
    return True


def _check_rows(lines: Lines, width: int, delimiter: str) -> None:
    for row, text in enumerate(lines):
        cells = cells_of(text, delimiter, trim=False)
        if text.count('"') % 2 and len(cells_of(f"{text}{delimiter}0", delimiter)) == len(cells):
            raise lines.fault(row, "opens a quote that it does not close")
        if len(cells) < width or any(cells[width:]):
            surplus = "decimal commas need another separator" if delimiter == "," else "rows differ"
            cause = surplus if len(cells) > width else "the file may be truncated"
            raise lines.fault(
                row, f"holds {len(cells)} values where {width} are expected ({cause})"
            )


def _decimal_mark(lines: Lines, delimiter: str, required: Sequence[int]) -> str:
    """Decided by the first number that can be read only one way.

    Another column, such as a time of 12.30, cannot make thousands of a required one's 1,234.
    """
    with_comma = lines.containing(r'"[-+\d.]*,\d' if delimiter == "," else r",(?<=\d,)\d", 5000)
    sample = lines[with_comma | (np.arange(len(lines)) < _FIRST_ROWS)]
    mark, doubts = _first_clear_mark(sample, delimiter, required, True)
    if mark:
        return mark
    mark, other_doubts = _first_clear_mark(sample, delimiter, required, False)
    if doubt := doubts.get(OTHER_MARK[mark]) if mark else (other_doubts | doubts).get(","):
        raise ValueError(doubt)
    return mark or "."


def _first_clear_mark(
    lines: Lines, delimiter: str, columns: Sequence[int], inside: bool
) -> tuple[str | None, dict[str, str]]:
    """Among these columns or the others; and for each mark, the first number to leave it open."""
    doubts: dict[str, str] = {}
    for number, text in zip(lines.numbers, lines):
        for cell in (
            c for k, c in enumerate(cells_of(text, delimiter)) if (k in columns) == inside
        ):
            marks = [mark for mark in ".," if NUMBER[mark].fullmatch(cell)]
            if len(marks) == 1:
                return marks[0], doubts
            for mark in (mark for mark in marks if mark in cell):
                doubts.setdefault(mark, _DOUBT.format(number, cell))
    return None, doubts


def _floats(cells: list[str], decimal: str, required: bool) -> np.ndarray:
    """Numbers with gaps, thousands separators or a typeset minus."""
    text = "\n".join(cells)
    groups = [mark for mark in OTHER_MARK[decimal] + SPACERS + "_" if mark in text]
    # `float` finds every fault but a misplaced separator and a required gap.
    if (groups or (required and not all(cells))) and _first_misfit(cells, decimal, required):
        raise ValueError
    plain = text.lower()
    for old, new in (*((mark, "") for mark in groups), (decimal, "."), ("\u2212", "-")):
        plain = plain.replace(old, new)
    cells = cells if plain == text else plain.split("\n")
    return np.fromiter(map(float, map(_AS_NAN.get, cells, cells)), float, len(cells))


def _first_misfit(cells: list[str], decimal: str, required: bool) -> tuple[int, str] | None:
    others = itertools.filterfalse(NUMBER[decimal].fullmatch, cells)
    wrong = (cell for cell in others if cell.lower() not in GAPS or (required and not cell))
    return next(((cells.index(cell), cell) for cell in wrong), None)


def _odd_column(cells: list[str], numbers: np.ndarray, decimal: str, required: bool) -> np.ndarray:
    """One that is not all numbers. A field may have the other decimal mark, or be words."""
    if not required:
        filled = list(filter(None, cells))
        sample = [c for c in filled[:: len(filled) // 1000 + 1] if not _NO_VALUE.fullmatch(c)]
        if 2 * count_numbers(sample) <= len(sample):  # codes: TREE may sit beside 101
            return _words(cells)
        with contextlib.suppress(ValueError):
            return _floats(cells, OTHER_MARK[decimal], required)
    row, cell = _first_misfit(cells, decimal, required) or (0, cells[0])
    hint = f" with the decimal mark {decimal!r}" if is_number(cell) else ""
    raise ValueError(f"line {numbers[row]}: {cell[:30]!r} is not a number{hint}")


def _words(cells: list[str]) -> np.ndarray:
    longest = max(map(len, cells))
    padded = longest * len(cells)
    is_wasteful = padded > _MOST_PADDING and padded > 8 * sum(map(len, cells))
    return np.array(cells, object if is_wasteful else f"U{longest}")
