"""What the first lines of a table settle: its separator, its header and where its body starts."""

import itertools
import re
from pathlib import Path
from typing import NamedTuple

from ..._warn import warn
from ._cells import (
    GAPS,
    cells_of,
    count_numbers,
    delimiter_of,
    is_comment,
    is_number,
    without_remarks,
)
from ._columns import XYZ
from ._lines import Lines
from ._text_names import ADVICE, is_header, names_in

_LONGEST_TITLE, _SAMPLE = 1000, 20  # lines that are no comments
_RASTER = re.compile(r"(?i)[\s\"]*(ncols\b|rows:|dsaa\b)")  # of ESRI, GRASS and Surfer
_UNITS = re.compile(r"(?i)\b([cmk]?m|\w*met(er|re)s?|ft|feet)\b|^[-=_:|+,;\s]+$")  # or a rule
_STARTS_AS_NUMBER = re.compile(r"[-+]?[.,]?\d")  # as 1.5m
_DECORATED_NUMBER = re.compile(r"[(\[]?[-+]?[.,]?\d[\d.,]*[A-Za-z]*[)\]]?")  # as "(1.5" or "2m"
_RUN_TOGETHER = re.compile(r"(?!\d{4}-\d\d-\d\d)[-+.,]*\d[-+.,\d]*")  # as 1.5-2.5, but no date
is_prose = re.compile(
    "and|are|as|at|by|for|from|in|is|of|on|the|with|cloud|columns|coordinates|data|export(ed)?"
    "|fields|format|header|points|positions|vertices|created|generated|scanned|using"
).fullmatch


class Layout(NamedTuple):
    delimiter: str
    sample: list[list[str]]  # the cells of the first rows
    width: int  # of the widest of those
    above: Lines  # all before the body
    header: int | None  # the row of `above` that names x, y and z

    @property
    def header_line(self) -> str:
        return "" if self.header is None else self.above.at(self.header)

    @property
    def stated_count(self) -> int | None:
        """A PTS file states one before each scan."""
        return int(self.above.at(-1)) if self.above and _is_count(self.above.at(-1)) else None


def layout_of(path: Path, lines: Lines, has_given_names: bool) -> Layout:
    above, delimiter, sample = _first_rows(lines)
    if any(map(_RASTER.match, above)):
        raise ValueError("it is a raster grid (ncols, nrows), not a table: export it as XYZ points")
    # Two tabs in a row may only align.
    width = max((len(row) - row.count("") * (delimiter == "\t") for row in sample), default=0)
    header = _header_row(above, 0 if has_given_names else width)
    start = _body_start(path, above, header, delimiter, width)
    return Layout(delimiter, sample, width, lines[:start], header)


def _first_rows(lines: Lines) -> tuple[Lines, str, list[list[str]]]:
    """The lines above the first that holds three numbers, its separator, and the first cells."""
    unmarked = ((row, text) for row, text in enumerate(lines) if not is_comment(text))
    for row, text in itertools.islice(unmarked, _LONGEST_TITLE):
        before = text.partition(" # ")[0]  # a comment's separators mislead, but it may be a name
        is_whole = count_numbers(cells_of(before, delimiter_of(before))) >= 3
        delimiter = delimiter_of(before if is_whole else text)
        cells = _cells(text, delimiter)
        if count_numbers(cells) >= 3 and not _is_title(lines[row : row + 2], len(cells)):
            rows = [_cells(text, delimiter) for _, text in itertools.islice(unmarked, _SAMPLE)]
            return lines[:row], delimiter, [cells, *(r for r in rows if count_numbers(r) >= 3)]
    return lines[:_LONGEST_TITLE], delimiter_of(lines.at(-1)), []


def _cells(text: str, delimiter: str) -> list[str]:
    cells = cells_of(without_remarks(text, delimiter, len(XYZ)), delimiter)
    return cells if count_numbers(cells) >= 3 else cells_of(text, delimiter)


def _is_title(pair: Lines, width: int) -> bool:
    """Despite its numbers: "x,y,z,450,550,650", or "Survey 12 05 2024" above "x y z"."""
    first, *following = pair
    if is_header(first):
        return True
    return first[0].isalpha() and any(is_header(t) and len(names_in(t)) != width for t in following)


def _header_row(above: Lines, width: int) -> int | None:
    """The last line to name x, y and z; a comment only if no other line does."""
    rows = [row for row, text in enumerate(above) if is_header(text)][::-1]
    rows.sort(key=lambda row: bool(is_comment(above.at(row))))
    return next((row for row in rows if not (width and _is_sentence(above, row, width))), None)


def _is_sentence(above: Lines, row: int, width: int) -> bool:
    """Whether it only mentions the axes, as "Points in x y z format" does. Doubt raises."""
    names = names_in(above.at(row))
    if count_numbers(names) and len(names) != width:  # as "scale x y z 0.01"
        return True
    if delimiter_of(above.at(row)) != " " or not any(map(is_prose, names)):
        return False
    before = names[: min(map(names.index, XYZ))]
    is_in_order = [name for name in names if name in XYZ] == list(XYZ)
    # One word before the axes could name a column, as the "points" of "points x y z" does.
    if is_in_order and (width == 3 or (all(map(is_prose, before)) and len(before) != 1)):
        return bool(before) or len(names) != width
    if any(map(is_prose, before)):
        raise ValueError(f"{above.fault(row, 'may be a title or a header')}; {ADVICE}")
    return False


def _body_start(path: Path, above: Lines, header: int | None, delimiter: str, width: int) -> int:
    """A damaged row belongs to the body, so that it raises and is not passed over as a title."""
    first = 0 if header is None else header + 1
    for row, text in enumerate(above[first:], first):
        cells = list(filter(None, cells_of(text, delimiter)))
        if is_comment(text) and header is not None and count_numbers(cells[1:]) >= 3:
            return row  # its mark may be part of a name
        if is_comment(text) or _is_count(text) or not cells:
            continue
        opens_a_quote = header is not None and text.count('"') % 2
        if opens_a_quote or _is_meant_as_row(cells, width, header is not None):
            return row
        if header is not None and not _UNITS.search(text):
            warn(f"{path}: {above.fault(row, 'holds no numbers and is skipped')}")
    return len(above)


def _is_count(text: str) -> bool:
    return text.strip().isdecimal()


def _is_meant_as_row(cells: list[str], width: int, is_under_header: bool) -> bool:
    numbers = count_numbers(cells) + sum(cell.lower() in GAPS and cell != "-" for cell in cells)
    if is_under_header:
        return numbers > 0 or any(map(_STARTS_AS_NUMBER.match, cells))
    are_values = all(map(_DECORATED_NUMBER.fullmatch, cells))
    if len(cells) == width and (numbers > 1 or is_number(cells[0]) or are_values):
        return True
    is_run_together = len(cells) > 1 and _RUN_TOGETHER.fullmatch("".join(cells))
    return 2 * numbers > len(cells) or bool(is_run_together)
