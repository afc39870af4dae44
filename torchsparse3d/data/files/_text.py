"""XYZ, PTS and CSV: a table of numbers, perhaps under a title, a header or a count."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

from ._columns import (
    RGB,
    XYZ,
    Columns,
    check_count,
    check_has_xyz,
    chosen_names,
    column_names,
    flattened,
    named,
)
from ._numbers import (
    SPREADSHEET_ERROR,
    Line,
    cells_of,
    delimiter_of,
    is_number,
    lines_of,
    parse_columns,
    write_rows,
)

_COMMENT_MARKS = ("#", "//", "%")
_STARTS_AS_NUMBER = re.compile(r"[-+]?[.,]?\d")  # as 1.5m
_ONLY_NUMERALS = re.compile(r"[-+.,\d]+")  # as 1.5-2.5, which has lost a separator
_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_PROSE = {
    *("are", "as", "at", "in", "is", "of", "the", "with"),
    *("cloud", "columns", "coordinates", "data", "export", "exported", "fields", "format"),
    *("header", "points", "positions", "vertices"),
}
_LONGEST_TITLE = 50
_ADVICE = 'name the columns in a header, or pass them, as in columns=["id", "x", "y", "z"]'
_PTS_FIELDS = {4: ("intensity",), 6: RGB, 7: ("intensity", *RGB)}
_PHRASE = re.compile(r"[A-Z][a-z]+ [a-z]{2,} \S+")  # a title as wide as an xyz table
_LABEL = re.compile(r"^[a-z ]+:\s")  # as in "Columns: x y z"
_UNIT = re.compile(r"\s*(\([^)]*\)|\[[^]]*\])")
_AXIS = re.compile(r"(?:(?:pos|position|point|coord)[_.]?)?([xyz])(?:_(?:m|coord|coordinate))?")
_OTHER_NAMES = {
    "x": ("easting", "east", "points:0"),
    "y": ("northing", "north", "points:1"),
    "z": ("elevation", "elev", "height", "altitude", "points:2"),
    "red": ("r",),
    "green": ("g",),
    "blue": ("b",),
}


def read_text(path: Path, given: int | Sequence[str] | None, decimal: str | None) -> Columns:
    lines = lines_of(path.read_bytes())
    if not lines:
        raise ValueError("it is empty")
    start = _first_row(lines)
    above, rows = lines[:start], [line for line in lines[start:] if not _is_comment(line[1])]
    header = next((line for line in reversed(above) if _is_header(line[1])), None)
    counts = [text for _, text in above[-1:] if _is_count(text)]
    if counts:  # a PTS file has one count before each scan
        counts += [text for _, text in rows if _is_count(text)]
        rows = [line for line in rows if not _is_count(line[1])]
        check_count(sum(map(int, counts)), len(rows))
    if header:
        rows = [line for line in rows if line[1] != header[1]]  # files joined end to end
        if not isinstance(given, Sequence) and _is_sentence(header, rows):
            above, header = [], None
    if not rows and not (header or counts):
        raise ValueError(f"it has no xyz: no line holds three numbers: {lines[-1][1][:60]!r}")

    cells = _without_trailing_gaps(_cells(rows[0][1])) if rows else list(XYZ)
    if rows and "\t\t" in rows[0][1]:  # aligned with tabs
        cells = list(filter(None, cells))
    given = chosen_names(given, _names(header[1]) if header else None)
    if given is not None:
        names = column_names(given, max(len(cells), len(given)))
    elif header:
        names = _names(header[1])
        if len(cells) > len(names) and delimiter_of(rows[0][1]) != ",":
            raise ValueError(
                f"the header on line {header[0]} names {len(names)} columns, but line "
                f"{rows[0][0]} holds {len(cells)} values; {_ADVICE}"
            )
    else:
        _check_needs_no_names(above, rows)
        usual = _PTS_FIELDS.get(len(cells), ()) if path.suffix.lower() == ".pts" else ()
        names = column_names(None, len(cells), usual)
    check_has_xyz(names)
    required = [names.index(axis) for axis in XYZ]
    return named(names, parse_columns(rows, len(names), decimal=decimal, required=required))


def write_text(file: BinaryIO, columns: Columns, suffix: str) -> None:
    columns = flattened(columns)
    delimiter = {".csv": ",", ".tsv": "\t"}.get(suffix, " ")
    if suffix == ".pts":
        usual = _PTS_FIELDS.get(len(columns), ())
        if {*columns} != {*XYZ, *usual}:
            raise ValueError(
                "PTS holds only intensity and red, green, blue, "
                f"got {', '.join(list(columns)[3:])}: use .csv or .ply"
            )
        columns = {name: columns[name] for name in (*XYZ, *usual)}
        file.write(b"%d\n" % len(columns["x"]))
    elif delimiter != " ":
        file.write(f"{delimiter.join(columns)}\n".encode())
    elif len(columns) > 3 or not len(columns["x"]):
        file.write(f"# {' '.join(columns)}\n".encode())
    write_rows(file, columns, delimiter)


def _cells(text: str) -> list[str]:
    return cells_of(text.partition(" #")[0], delimiter_of(text))


def _without_trailing_gaps(cells: list[str]) -> list[str]:
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _is_comment(text: str) -> bool:
    text = text.lstrip(' \t"')
    return text.startswith(_COMMENT_MARKS) and not SPREADSHEET_ERROR.match(text)


def _is_count(text: str) -> bool:
    return text.strip().isdecimal()


def _is_header(text: str) -> bool:
    names = _names(text)
    return {*XYZ} <= {*names} and not any(map(is_number, names))


def _is_sentence(header: Line, rows: Sequence[Line]) -> bool:
    """Whether it only mentions the axes, as "Points in x y z format" does. Doubt raises."""
    number, text = header
    names, widths = _names(text), {len(_cells(row)) for _, row in rows[:2]}
    if not rows or delimiter_of(text) is not None or not _PROSE & {*names}:
        return False
    before = names[: min(map(names.index, XYZ))]
    if [name for name in names if name in XYZ] == list(XYZ):
        if widths == {3} and (len(rows) > 1 or {*before} <= _PROSE):
            return True
        if tuple(names[:3]) == XYZ:
            return widths != {len(names)}
        if len(before) > 1 and {*before} <= _PROSE:
            return True
    if _PROSE & {*before}:
        raise ValueError(f"line {number}, {text[:60]!r}, may be a title or a header; {_ADVICE}")
    return False


def _title_lines(lines: Sequence[Line]) -> int:
    """How many lines precede the header, if there is one. They may hold numbers, such as a date."""
    for position, (_, text) in enumerate(lines[:_LONGEST_TITLE]):
        if _is_header(text):
            return position
        if sum(map(is_number, _cells(text))) >= 3 and not _is_comment(text):
            break
    return 0


def _first_row(lines: Sequence[Line]) -> int:
    under_header = False
    title = _title_lines(lines)
    for position, (_, text) in enumerate(lines[title:], title):
        following = lines[min(position + 1, len(lines) - 1)][1]
        if not _is_comment(text) and _is_meant_as_row(text, following, under_header):
            return position
        under_header = under_header or _is_header(text)
    return len(lines)


def _is_meant_as_row(text: str, following: str, under_header: bool) -> bool:
    """A damaged row counts: it must raise, and not be passed over as a title."""
    cells = list(filter(None, _cells(text)))
    numbers, begun = sum(map(is_number, cells)), any(map(_STARTS_AS_NUMBER.match, cells))
    if under_header:
        return (begun or numbers > 0) and not _is_count(text)
    if numbers >= 3 and len(_cells(text)) == len(_cells(following)):  # beside columns of words
        return True
    only_numerals = begun and all(map(_ONLY_NUMERALS.fullmatch, cells)) and not _DATE.match(text)
    return len(cells) > 1 and (only_numerals or 2 * numbers > len(cells))


def _names(header: str) -> list[str]:
    """Lower-case names without units, with the usual spellings of xyz and colours unified."""
    cells = _cells(_LABEL.sub("", _UNIT.sub("", header).lstrip("#/% ").lower()))
    names = [re.sub(r"\s+", "_", cell.strip("'")) for cell in _without_trailing_gaps(cells)]
    for position, name in enumerate(names):
        axis = _AXIS.fullmatch(name)
        if axis and axis[1] not in names:
            names[position] = axis[1]
    for usual, others in _OTHER_NAMES.items():
        other = next((other for other in others if other in names), None)
        is_colour = {"r", "g", "b"} <= {*cells}
        if other and usual not in names and (usual in XYZ or is_colour):
            names[names.index(other)] = usual
    return names


def _check_needs_no_names(above: Sequence[Line], rows: Sequence[Line]) -> None:
    """Refuses a table whose first three columns may well not be x, y and z."""
    if not rows:
        return
    sample = [_without_trailing_gaps(_cells(text)) for _, text in rows[:50]]
    delimiter = delimiter_of(rows[0][1])
    for number, text in above[-1:]:
        cells = _without_trailing_gaps(cells_of(text, delimiter))
        if len(cells) == len(sample[0]) and not (_is_comment(text) or _PHRASE.fullmatch(text)):
            raise ValueError(
                f"it has no xyz columns in the header on line {number}, {text[:60]!r}; {_ADVICE}. "
                "If that line is a title, start it with #"
            )
    if delimiter == "," and _may_be_split_decimals(sample):
        raise ValueError(f"commas may mark both decimals and columns; {_ADVICE}")
    if all(len(row) > 3 and not is_number(row[0]) for row in sample):
        raise ValueError(f"its first column holds words, so it is not x; {_ADVICE}")
    if not any(_has_fraction(cell) for row in sample[1:] for cell in row):
        return
    if sample[0] == [str(k) for k in range(len(sample[0]))]:
        raise ValueError(f"line {rows[0][0]} may be a point or column numbers; {_ADVICE}")
    if _starts_with_ids(sample):
        raise ValueError(f"its first column counts the rows, so it may not be x; {_ADVICE}")


def _has_fraction(cell: str) -> bool:
    return "." in cell or "," in cell


def _starts_with_ids(rows: Sequence[Sequence[str]]) -> bool:
    """Whether whole numbers, few repeated, come first, and rise or precede three fractions."""
    rows = [row for row in rows if len(row) > 3]
    if len(rows) < 2 or any(_has_fraction(row[0]) for row in rows):
        return False
    ids = [int(row[0]) for row in rows if row[0].isdecimal()]
    if 3 * len({*ids}) < 2 * len(rows):
        return False
    rising = len(ids) > 3 and ids == sorted(ids)
    return rising or all(any(_has_fraction(row[k]) for row in rows) for k in (1, 2, 3))


def _may_be_split_decimals(rows: Sequence[Sequence[str]]) -> bool:
    """Whether 1,5,2,25,3,05 could be the point (1.5, 2.25, 3.05)."""
    if any(_has_fraction(cell) for row in rows for cell in row):
        return False
    leading_zero = any(re.fullmatch(r"0\d+", cell) for row in rows for cell in row[1:6])
    return leading_zero or all(len(row) >= 6 and "".join(row[1:6:2]).isdecimal() for row in rows)
