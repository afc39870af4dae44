"""XYZ, PTS and CSV. The first lines settle the separator and the names; the body has to agree."""

import itertools
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..._warn import warn
from . import _text_names as titles
from ._columns import XYZ, Columns, Header, check_count, check_has_xyz, column_names, named
from ._lines import Lines, lines_of
from ._numbers import GAPS, cells_of, count_numbers, delimiter_of, is_number, parse_table
from ._text_writer import PTS_FIELDS, layout_of

_LONGEST_TITLE, _SAMPLE = 1000, 20  # lines that are no comments
_UNITS = re.compile(r"(?i)\b([cmk]?m|\w*met(er|re)s?|ft|feet)\b|^[-=_:|+,;\s]+$")
_is_comment = re.compile(titles.COMMENT).match


def read_text(
    path: Path, given: int | Sequence[str] | None, decimal: str | None
) -> tuple[Columns, Header]:
    lines = lines_of(path.read_bytes())
    if not lines:
        raise ValueError("it is empty")
    above, delimiter, sample = _first_rows(lines)
    # Two tabs in a row may only align.
    width = max((len(row) - row.count("") * (delimiter == "\t") for row in sample), default=0)
    header = titles.header_row(above, 0 if isinstance(given, Sequence) else width)
    start = _body_start(path, above, header, delimiter, width)
    counted = start > 0 and lines.at(start - 1).strip().isdecimal()
    if header is None and not sample and not (given or (counted and start == len(lines))):
        raise ValueError(f"it has no xyz: no line holds three numbers: {lines.at(-1)[:60]!r}")
    own = titles.names_of(above, header, given, width)
    usual = PTS_FIELDS.get(width, ()) if path.suffix.lower() == ".pts" else ()
    is_given = isinstance(given, Sequence) or header is None
    names = column_names(own, max(width * is_given, len(own or XYZ)), usual)
    check_has_xyz(names)

    body = lines[start:]
    if header is not None:
        body = body[
            ~body.containing(f"\n(?:\ufeff)?{re.escape(lines.at(header))}(?=\n)")
        ]  # joined files
    body = _without_comments(path, body, names, delimiter)
    if counted:  # a PTS file has one count before each scan
        counts = body.containing(r"\n[ \t]*\d+[ \t]*(?=\n)")
        body, claimed = body[~counts], sum(map(int, [lines.at(start - 1), *body[counts]]))
        check_count(claimed, len(body))
    if own is None and sample:
        titles.check_cells(path, body, sample, delimiter)
    arrays, decimal = parse_table(body, len(names), delimiter, decimal, [*map(names.index, XYZ)])
    if own is None and width > 3 and not (counted and "." in sample[0][0]):
        titles.check_has_no_ids(arrays, sample)
    columns = named(names, arrays)
    above = above if names[0] in XYZ else lines[:start]
    if lines[start if header is None else header :].containing("\ufffd").any():
        warn(f"{path} is not UTF-8, so some of its letters are lost: save it as UTF-8")
    return columns, layout_of(columns, above, header, sample, delimiter, decimal, own is None)


def _first_rows(lines: Lines) -> tuple[Lines, str, list[list[str]]]:
    """The lines above the first that holds three numbers, its separator, and the first cells."""
    unmarked = ((row, text) for row, text in enumerate(lines) if not _is_comment(text))
    for row, text in itertools.islice(unmarked, _LONGEST_TITLE):
        delimiter = delimiter_of(text.partition(" # ")[0])
        cells = cells_of(_before_comment(text, delimiter), delimiter)
        headers = filter(titles.is_header, lines[row + 1 : row + 2] if text[0].isalpha() else ())
        is_title = any(len(titles.names_in(header)) != len(cells) for header in headers)
        if count_numbers(cells) > 2 and not is_title:
            texts = [text, *(text for _, text in itertools.islice(unmarked, _SAMPLE))]
            rows = [cells_of(_before_comment(text, delimiter), delimiter) for text in texts]
            return lines[:row], delimiter, [cells for cells in rows if count_numbers(cells) > 2]
    return lines[:_LONGEST_TITLE], delimiter_of(lines.at(-1)), []


def _body_start(path: Path, above: Lines, header: int | None, delimiter: str, width: int) -> int:
    """A damaged row belongs to the body, so that it raises and is not passed over as a title."""
    start = 0 if header is None else header + 1
    for row, text in enumerate(above[start:], start):
        if _is_comment(text):
            continue
        cells = list(filter(None, cells_of(text, delimiter)))
        if cells and not text.strip().isdecimal():
            if _is_meant_as_row(cells, width, header is not None):
                break
            if header is not None and not _UNITS.search(text):
                warn(f"{path}: {above.fault(row, 'holds no numbers and is skipped')}")
        start = row + 1
    return start


def _is_meant_as_row(cells: list[str], width: int, under_header: bool) -> bool:
    numbers = count_numbers(cells) + sum(cell.lower() in GAPS and cell != "-" for cell in cells)
    if under_header:
        return numbers > 0 or any(re.match(r"[-+]?[.,]?\d", cell) for cell in cells)  # as 1.5m
    run_together = re.fullmatch(r"(?!\d{4}-\d\d-\d\d)[-+.,]*\d[-+.,\d]*", "".join(cells))  # 1.5-2.5
    is_as_wide = len(cells) == width and (numbers > 1 or is_number(cells[0]))
    return is_as_wide or 2 * numbers > len(cells) or bool(run_together and cells[1:])


def _before_comment(text: str, delimiter: str, width: int = 3) -> str:
    """A comment may follow a whole row, but "Tree #12" is a name."""
    for mark in re.finditer(r"[ \t]#( \D)?", text):
        row = text[: mark.start()]
        cells = cells_of(row, delimiter, trim=not mark[1])
        is_whole = len(cells) >= width and not row.count('"') % 2
        if is_whole and (mark[1] or delimiter == " " or is_number(cells[-1])):
            return row
    return text


def _without_comments(path: Path, body: Lines, names: Sequence[str], delimiter: str) -> Lines:
    if not any(mark in body.data for mark in (b"#", b"%", b"/")):
        return body
    marked = body.containing("\n" + titles.COMMENT)
    after_a_value = r"#(?<=\s#)" if delimiter == " " else r"#(?:(?<=[\d\s,;|]\s#)| \D)"
    unquoted = r'(?![^"\n]*"(?:[^"\n]*"[^"\n]*")*[^"\n]*\n)'
    for row in np.flatnonzero(body.containing(after_a_value + unquoted) & ~marked).tolist():
        body.shorten(row, _before_comment(body.at(row), delimiter, len(names)))
    for text in filter(titles.is_header, body[marked & (np.cumsum(~marked) > 0)][:1000]):
        if (other := titles.names_in(text)) != names and sorted(other) == sorted(names):
            raise ValueError(f"its columns change order at {text[:60]!r}: split it there")
    if names[0] not in XYZ and marked.any():  # the mark may be part of a name, as in "#12"
        is_words = not count_numbers([cells_of(t, delimiter)[0] for t in body[~marked][:_SAMPLE]])
        for row in np.flatnonzero(marked).tolist():
            cells = dict(zip(names, cells_of(body.at(row), delimiter)))
            if all(is_number(cells.get(axis, "")) for axis in XYZ):
                marked[row] = not (is_words and re.match(r"[#/%]+\w", cells[names[0]]))
                if marked[row]:
                    warn(f"{path}: {body.fault(row, 'may be a point, but is taken for a comment')}")
    return body[~marked]
