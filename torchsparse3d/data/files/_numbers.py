"""Rows of numbers in text, however they are separated and spelled."""

import contextlib
import csv
import json
import re
from collections.abc import Sequence
from typing import BinaryIO

import numpy as np

from ._columns import Columns, flattened

Line = tuple[int, str]  # its number in the file, and its text

SPREADSHEET_ERROR = re.compile(r"#(N/A|NV|[A-Z/0]+[!?])([\s,;|\"]|$)")  # as #VALUE! or #DIV/0!
_BLANK = ' \t,;|"\x1a\xa0'
_MISSING = {"", "na", "n/a", "#n/a", "null", "none", "-", "-nan(ind)", "1.#qnan", "-1.#ind"}
_NUMBER = re.compile(r"[-+]?([.,]?\d[\d.,]*(e[-+]?\d+)?|nan|inf(inity)?)", re.IGNORECASE)
_GROUPED = {mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+") for mark in ".,"}
_OTHER_MARK = {".": ",", ",": "."}
_GROUP_GAP = re.compile(r"(?<=\d)[ '\xa0\u202f\u2019](?=\d{3}(?!\d))")


def lines_of(data: bytes, first: int = 1) -> list[Line]:
    """The lines that hold something."""
    text = data.decode(json.detect_encoding(data), errors="replace")
    return [line for line in enumerate(text.splitlines(), first) if line[1].strip(_BLANK)]


def delimiter_of(text: str) -> str | None:
    """What separates the cells of this line; None for white space."""
    text = re.sub(r'"[^"]*"', "0", text).strip()
    for mark in ";|\t":
        if text.count(mark) >= 2 and not (mark == "\t" and ",\t" in text):
            return mark
    words = text.split()
    spaced = len(words) >= 3 and all(_NUMBER.fullmatch(w) and w[-1] != "," for w in words[:3])
    return "," if "," in text and not spaced else None


def cells_of(text: str, delimiter: str | None) -> list[str]:
    if '"' not in text:
        return [cell.strip() for cell in text.split(delimiter)]
    if delimiter is None:
        text = " ".join(text.split())
    try:
        cells = next(csv.reader([text], delimiter=delimiter or " ", skipinitialspace=True))
    except csv.Error as error:
        raise ValueError(f"it is not a text table: {error}") from error
    return [cell.strip() for cell in cells]


def is_number(cell: str) -> bool:
    """With either decimal mark; a date such as 05.01.2024 is none."""
    spelled_as_one = bool(_NUMBER.fullmatch(_plain(cell)))
    return spelled_as_one and any(_value(cell, decimal) is not None for decimal in ".,")


def parse_columns(
    lines: Sequence[Line],
    width: int,
    *,
    decimal: str | None = None,
    required: Sequence[int] | None = None,
) -> list[np.ndarray]:
    """`width` float64 columns. Those not `required` (by default all are) may be words or gaps."""
    if not lines:
        return [np.zeros(0)] * width
    delimiter = delimiter_of(lines[0][1])
    if decimal != ",":
        with contextlib.suppress(ValueError):  # anything unusual is left to the careful parser
            texts = (text for _, text in lines)
            table = np.loadtxt(texts, delimiter=delimiter, comments=None, ndmin=2)
            if table.shape[1] == width:
                return list(table.T)
    rows = [_row(line, delimiter, width) for line in lines]
    required = range(width) if required is None else required
    decimal = decimal or _decimal_mark(lines, rows, required)
    return [
        _column(lines, cells, decimal, position in required)
        for position, cells in enumerate(zip(*rows))
    ]


def as_declared(column: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Parsed text in the integer type that a header gives it, if it fits that; else float64."""
    if dtype.kind == "f":
        return column
    with np.errstate(invalid="ignore"):
        integers = column.astype(dtype)
    return integers if (integers == column).all() else column


def write_rows(file: BinaryIO, columns: Columns, delimiter: str = " ", prefix: str = "") -> None:
    """Each number gets the fewest digits that read back as the same value of its dtype."""
    arrays = list(flattened(columns).values())
    for start in range(0, len(arrays[0]), 65536):
        cells = [array[start : start + 65536].astype(str).tolist() for array in arrays]
        file.write("".join(f"{prefix}{delimiter.join(row)}\n" for row in zip(*cells)).encode())


def _plain(cell: str) -> str:
    return _GROUP_GAP.sub("", cell).replace("\u2212", "-")


def _row(line: Line, delimiter: str | None, width: int) -> list[str]:
    number, text = line
    cells = cells_of(text.partition(" #")[0], delimiter)
    if len(cells) != width and delimiter == "\t":  # tabs used to align, or mixed with spaces
        cells = cells if not any(cells[width:]) and len(cells) > width else cells_of(text, None)
    if len(cells) < width or any(cells[width:]):
        cause = "the file may be truncated"
        if len(cells) > width:
            cause = "decimal commas need another separator" if delimiter == "," else "rows differ"
        raise ValueError(
            f"line {number} holds {len(cells)} values where {width} are expected ({cause}): "
            f"{text[:60]!r}"
        )
    return cells[:width]


def _decimal_mark(
    lines: Sequence[Line], rows: Sequence[Sequence[str]], required: Sequence[int]
) -> str:
    """Decided by the first number that can be read only one way.

    Another column, such as a time of 12.30, cannot make thousands of a required one's 1,234.
    """
    decimal, in_required = _first_plain_mark(lines, rows, required)
    if decimal:
        return decimal
    optional = [k for k in range(len(rows[0])) if k not in required]
    decimal, in_optional = _first_plain_mark(lines, rows, optional)
    doubt = (
        in_required.get(_OTHER_MARK[decimal]) if decimal else (in_optional | in_required).get(",")
    )
    if doubt:
        raise ValueError(
            f"line {doubt[0]}: the mark in {doubt[1]!r} may set off decimals or thousands; "
            'pass decimal="," or decimal="."'
        )
    return decimal or "."


def _first_plain_mark(
    lines: Sequence[Line], rows: Sequence[Sequence[str]], columns: Sequence[int]
) -> tuple[str | None, dict[str, tuple[int, str]]]:
    """The mark that these columns settle; and for each mark, the first number to leave it open."""
    doubts: dict[str, tuple[int, str]] = {}
    for (number, _), row in zip(lines, rows):
        for cell in map(_plain, filter(is_number, (row[k] for k in columns))):
            marks = [mark for mark in cell if mark in ".,"]
            if len(set(marks)) == 2 or (marks and not _GROUPED[marks[0]].fullmatch(cell)):
                return marks[-1], doubts
            if len(marks) > 1:
                return _OTHER_MARK[marks[0]], doubts
            if marks:
                doubts.setdefault(marks[0], (number, cell))
    return None, doubts


def _column(
    lines: Sequence[Line], cells: Sequence[str], decimal: str, required: bool
) -> np.ndarray:
    values = [_value(cell, decimal) for cell in cells]
    if not required and None in values:
        if all(_value(cell, _OTHER_MARK[decimal]) is not None for cell in cells):
            return _column(lines, cells, _OTHER_MARK[decimal], required)
        filled = [c for c in cells if c.lower() not in _MISSING and not SPREADSHEET_ERROR.match(c)]
        if 2 * sum(map(is_number, filled)) <= len(filled):  # codes such as TREE may sit beside 101
            return np.array(cells)
    for (number, _), cell, value in zip(lines, cells, values):
        if value is None or (required and not cell):
            hint = f" with the decimal mark {decimal!r}" if is_number(cell) else ""
            raise ValueError(f"line {number}: {cell[:30]!r} is not a number{hint}")
    return np.array(values)


def _value(cell: str, decimal: str) -> float | None:
    if cell.lower() in _MISSING:
        return np.nan
    group = _OTHER_MARK[decimal]
    whole, mark, fraction = _plain(cell).partition(decimal)
    if _GROUPED[group].fullmatch(whole):
        whole = whole.replace(group, "")
    if group in whole or "_" in cell:
        return None
    try:
        return float(f"{whole}.{fraction}" if mark else whole)
    except ValueError:
        return None
