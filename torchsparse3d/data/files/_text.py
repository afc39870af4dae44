"""XYZ, PTS and CSV. The first lines settle the separator and the names; the body has to agree."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..._warn import warn
from . import _text_doubts as doubts
from ._cells import (
    COMMENT,
    cells_of,
    count_numbers,
    delimiter_of,
    is_total,
    row_pattern,
    without_remarks,
)
from ._columns import (
    XYZ,
    Columns,
    Header,
    check_count,
    check_has_xyz,
    chosen_names,
    column_names,
    named,
)
from ._lines import Lines, lines_of
from ._numbers import parse_table
from ._text_layout import Layout, layout_of
from ._text_names import ADVICE, check_axes_are_clear, is_header, names_in
from ._text_writer import PTS_FIELDS, header_of

_COUNT = r"\n[ \t]*\d+[ \t]*(?=\n)"


def read_text(
    path: Path, given: int | Sequence[str] | None, decimal: str | None
) -> tuple[Columns, Header]:
    lines = lines_of(path.read_bytes())
    if not lines:
        raise ValueError("it is empty")
    layout = layout_of(path, lines, isinstance(given, Sequence))
    body = lines[len(layout.above) :]
    is_unnamed = given is None and layout.header is None
    if is_unnamed and not layout.sample and (body or layout.stated_count is None):
        raise ValueError(f"it has no xyz: no line holds three numbers: {lines.at(-1)[:60]!r}")
    names = _names(path, layout, given)
    check_has_xyz(names)
    body = _rows_only(path, body, layout, names)

    if is_unnamed and body:
        doubts.check_has_no_header(path, layout)
        doubts.check_first_rows(path, body, layout)
    axes = [names.index(axis) for axis in XYZ]
    arrays, decimal = parse_table(body, len(names), layout.delimiter, decimal, axes)
    if is_unnamed and body:
        doubts.check_first_column(arrays, layout)
    if "\ufffd" in layout.header_line or body.containing("\ufffd").any():
        warn(f"{path} is not UTF-8, so some of its letters are lost: save it as UTF-8")
    columns = named(names, arrays)
    return columns, header_of(columns, layout, decimal, is_unnamed)


def _names(path: Path, layout: Layout, given: int | Sequence[str] | None) -> list[str]:
    """The user's, or the header's, or else x, y and z first."""
    if layout.header is None or isinstance(given, Sequence):
        own = chosen_names(given)
        usual = PTS_FIELDS.get(layout.width, ()) if path.suffix.lower() == ".pts" else ()
        return column_names(own, max(layout.width, len(own or XYZ)), usual)
    check_axes_are_clear(layout.header_line)
    names = names_in(layout.header_line)
    if layout.width > len(names) and delimiter_of(layout.header_line) == " ":
        raise ValueError(
            f"the header on line {layout.above.numbers[layout.header]} names {len(names)} columns, "
            f"but the rows hold {layout.width} values; {ADVICE}"
        )
    return list(chosen_names(given, names) or names)


def _rows_only(path: Path, body: Lines, layout: Layout, names: list[str]) -> Lines:
    """Without comments, totals, and the headers and counts of files that were joined to it."""
    if layout.header_line:
        body = body[~body.containing(f"\n(?:\ufeff)?{re.escape(layout.header_line)}(?=\n)")]
    if any(mark in body.data for mark in (b"#", b"%", b"/")):
        body = body[~_comments(path, body, names, layout.delimiter)]
    if layout.stated_count is not None:
        is_count = body.containing(_COUNT)
        check_count(layout.stated_count + sum(map(int, body[is_count])), len(body) - is_count.sum())
        body = body[~is_count]
    if body and is_total(body.at(-1)):
        warn(f"{path}: {body.fault(-1, 'is taken for a row of totals, and skipped')}")
        body = body[:-1]
    # Far quicker to rule out than to cut: most tables have no " #", or only as in "Tree #12".
    mark = r"#(?<=[ \t]#)" if layout.delimiter == " " else r'#(?:(?<=[\d"\s,;|][ \t]#)| )'
    if body and re.compile(mark.encode()).search(body.data, body.starts[0]):
        body = body.with_text(without_remarks(body.text(), layout.delimiter, len(names)))
    return body


def _comments(path: Path, body: Lines, names: list[str], delimiter: str) -> np.ndarray:
    """A mask. Where the first column is no axis, the mark may be part of a name, as in "#12"."""
    marked = body.containing("\n" + COMMENT)
    if names[0] not in XYZ and marked.any():
        is_axis = [name in XYZ for name in names[: max(map(names.index, XYZ)) + 1]]
        points = marked & body.containing("\n" + row_pattern(delimiter, is_axis))
        holds_words = not count_numbers([cells_of(t, delimiter)[0] for t in body[~marked][:20]])
        marked &= ~(points & body.containing(r'\n *(?:"|[#/%]+\w)' if holds_words else r'\n *"'))
        if doubtful := body[marked & points]:
            fault = doubtful.fault(0, "may be a point, but is taken for a comment")
            warn(f"{path}: {fault} ({len(doubtful):,} in all)")
    for text in filter(is_header, body[marked][:1000]):
        if (other := names_in(text)) != names and sorted(other) == sorted(names):
            raise ValueError(f"its columns change order at {text[:60]!r}: split it there")
    return marked
