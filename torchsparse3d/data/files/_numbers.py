"""Rows of numbers in text, however they are separated and spelled."""

import contextlib
import csv
import dataclasses
import itertools
import re
from collections.abc import Iterable, Sequence

import numpy as np

from ._lines import Lines

SPREADSHEET_ERROR = r"#(?:N/A|NV|[A-Z/0]+[!?])(?![^\s,;|\"])"  # as #VALUE! or #DIV/0!
GAPS = dict.fromkeys(
    ("", "na", "n/a", "#n/a", "null", "none", "-", "-nan(ind)", "1.#qnan", "-1.#ind"), "nan"
)
_NO_VALUE = re.compile("|".join([*map(re.escape, GAPS), SPREADSHEET_ERROR]), re.IGNORECASE)
_OTHER_MARK = {".": ",", ",": "."}
_SWAP_MARKS = bytes.maketrans(b".,", b",.")
_SPACERS = " '\xa0\u202f\u2019"  # between thousands, as the other mark may be
_DOUBT = 'line {}: the mark in {!r} may set off decimals or thousands; pass decimal="," or "."'
_NUMBER = {
    mark: re.compile(
        rf"[-+\u2212]?(?:(?=\{mark}?\d)(?:[1-9]\d{{0,2}}(?:[{other}{_SPACERS}]\d{{3}})+|\d*)"
        rf"(?:\{mark}\d*)?(?:[eE][-+]?\d+)?|(?i:nan|inf|infinity))"
    )
    for mark, other in _OTHER_MARK.items()
}


def is_number(cell: str) -> bool:
    """With either decimal mark; a date such as 05.01.2024 is none."""
    return bool(_NUMBER["."].fullmatch(cell) or _NUMBER[","].fullmatch(cell))


def count_numbers(cells: Sequence[str]) -> int:
    return sum(map(is_number, cells))


def delimiter_of(text: str) -> str:
    """What separates the cells of this line; a space stands for any white space."""
    text = re.sub(r'"[^"]*"', "0", text).strip()
    marks = [m for m in ";|\t" if text.count(m) >= 2 and not (m == "\t" and ",\t" in text)]
    usual = ", " if re.search(r",\s|\s,", text) else " ,"
    with_xyz = (m for m in (*marks, *usual) if count_numbers(cells_of(text, m)) >= 3)
    return next(with_xyz, marks[0] if marks else "," if "," in text else " ")


def cells_of(text: str, delimiter: str, trim: bool = True) -> list[str]:
    """`trim` drops the empty cells at its end."""
    text = " ".join(text.split()) if delimiter == " " else text
    cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))
    while trim and cells and not cells[-1].strip():
        cells.pop()
    return [cell.strip() for cell in cells]


def parse_columns(lines: Lines, width: int) -> list[np.ndarray]:
    """`width` columns of float64."""
    return parse_table(
        lines, width, delimiter_of(lines.at(0) if lines else ""), None, range(width)
    )[0]


def parse_table(
    lines: Lines, width: int, delimiter: str, decimal: str | None, required: Sequence[int]
) -> tuple[list[np.ndarray], str]:
    """The columns and the decimal mark. Columns that are not `required` may hold words or gaps."""
    if not lines:
        return [np.zeros(0)] * width, "."
    rows = [cells_of(text, delimiter, trim=False) for text in lines[:20]]
    if delimiter == "\t" and any(len(row) < width or any(row[width:]) for row in rows):
        delimiter = " "  # tabs that align, or are mixed with spaces
    decimal = decimal or _decimal_mark(lines, delimiter, required)
    table = _load(lines, width, delimiter, decimal)
    columns = [table[name] for name in table.dtype.names or ()]
    for k in (k for k, column in enumerate(columns) if column.dtype == object):
        columns[k] = _column(lines, columns[k].tolist(), decimal, k in required)
    return columns, decimal


def _load(lines: Lines, width: int, delimiter: str, decimal: str) -> np.ndarray:
    """NumPy parses the body. Where it stops at a word or a gap, that column is read as text."""
    source, mark = lines, delimiter
    if decimal == ",":
        source = dataclasses.replace(lines, data=lines.data.translate(_SWAP_MARKS))
        mark = _OTHER_MARK.get(mark, mark)
    texts: Iterable[str] = source
    if mark == " " and b'"' in source.data:  # NumPy misreads quotes among runs of spaces
        texts = list(map(" ".join, map(str.split, source)))
    elif b' "' in source.data:  # and sees none after a space
        texts = re.sub(rf'([\n{mark}]) *("(?:[^"\n]|"")*")', r"\1\2", source.text()).split("\n")
    if mark != " ":  # rows may end in separators, so NumPy is to ignore what follows `width`
        _check_rows(lines[lines.longer_than(width, delimiter)], width, delimiter)
    kept = None if mark == " " else range(width)
    separator = None if mark == " " and texts is source else mark
    numeric = set(range(width))
    while True:
        dtype = [(f"f{k}", float if k in numeric else object) for k in range(width)]
        try:
            table = np.loadtxt(texts, dtype, None, separator, usecols=kept, ndmin=1, quotechar='"')
            if len(table) == len(lines):
                return table
            break
        except ValueError as error:
            if not numeric:
                break
            stop = re.search(r"to float64 at row (\d+)", str(error))
            cells = cells_of(source.at(int(stop[1])), mark) if stop else []
            plain = numeric & {k for k, c in enumerate(cells) if re.fullmatch(r"[-+.\deE]*\d", c)}
            numeric = plain if plain < numeric else set()
    _check_rows(lines, width, delimiter)
    raise ValueError("it is not a text table: its quotes do not pair up")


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
    mask = lines.containing(r'"[-+\d.]*,\d' if delimiter == "," else r",(?<=\d,)\d", 5000)
    sample = lines[mask | (np.arange(len(lines)) < 20)]
    doubts: dict[bool, dict[str, str]] = {True: {}, False: {}}
    for is_required in (True, False):
        for number, text in zip(sample.numbers, sample):
            for k, cell in enumerate(cells_of(text, delimiter)):
                marks = [mark for mark in ".," if _NUMBER[mark].fullmatch(cell)]
                if len(marks) == 1 and (k in required) == is_required:
                    if not is_required and (doubt := doubts[True].get(_OTHER_MARK[marks[0]])):
                        raise ValueError(doubt)
                    return marks[0]
                for mark in (m for m in marks if m in cell):
                    doubts[k in required].setdefault(mark, _DOUBT.format(number, cell))
    if doubt := (doubts[False] | doubts[True]).get(","):
        raise ValueError(doubt)
    return "."


def _column(lines: Lines, cells: list[str], decimal: str, required: bool) -> np.ndarray:
    text = "\n".join(cells)
    if decimal == ",":  # as they were before `_load`
        cells = text.encode().translate(_SWAP_MARKS).decode().split("\n")
    cells = list(map(str.strip, cells)) if " " in text or "\t" in text else cells
    for mark in (decimal,) if required else (decimal, _OTHER_MARK[decimal]):
        with contextlib.suppress(ValueError):
            return _floats(cells, mark, required)
    filled = list(filter(None, cells))
    sample = [cell for cell in filled[:: len(filled) // 1000 + 1] if not _NO_VALUE.fullmatch(cell)]
    if not required and 2 * count_numbers(sample) <= len(sample):  # codes: TREE may sit beside 101
        return np.array(cells)
    row = _first_misfit(cells, decimal, required) or 0
    hint = f" with the decimal mark {decimal!r}" if is_number(cells[row]) else ""
    raise ValueError(f"line {lines.numbers[row]}: {cells[row][:30]!r} is not a number{hint}")


def _first_misfit(cells: list[str], decimal: str, required: bool) -> int | None:
    others = itertools.filterfalse(_NUMBER[decimal].fullmatch, cells)
    wrong = (cell for cell in others if cell.lower() not in GAPS or (required and not cell))
    return next(map(cells.index, wrong), None)


def _floats(cells: list[str], decimal: str, required: bool) -> np.ndarray:
    text = plain = "\n".join(cells)
    groups = [mark for mark in _OTHER_MARK[decimal] + _SPACERS + "_" if mark in text]
    checked = cells if groups or (required and not all(cells)) else cells[:20]
    if _first_misfit(checked, decimal, required) is not None:
        raise ValueError
    for old, new in (*((mark, "") for mark in groups), (decimal, "."), ("\u2212", "-")):
        plain = plain.replace(old, new)
    cells = cells if plain.lower() == text else plain.lower().split("\n")
    return np.fromiter(map(float, map(GAPS.get, cells, cells)), float, len(cells))
