"""Which columns of a text table are x, y and z, and the doubts that refuse a table."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..._warn import warn
from ._columns import RGB, XYZ, chosen_names
from ._lines import Lines
from ._numbers import SPREADSHEET_ERROR, cells_of, count_numbers, delimiter_of

COMMENT = rf'[ \t"]*(?!{SPREADSHEET_ERROR})(?:#|//|%)'
_ADVICE = 'name the columns in a header, or pass them, as in columns=["id", "x", "y", "z"]'
_UNIT = re.compile(r"\s*(?:\([^)]*\)|\[[^]]*\])")
_AXIS = r"(?:(?:p|pos|position|point|coord)[_.]?)?{}(?:_(?:m|coord|coordinate))?"
_OTHER_NAMES = {  # the first pattern to match decides: beside an altitude, a height is an object's
    "x": ("x", _AXIS.format("x"), "easting|east|points:0"),
    "y": ("y", _AXIS.format("y"), "northing|north|points:1"),
    "z": ("z", _AXIS.format("z"), "elevation|elev|altitude|alt|points:2", "height"),
}
_PROSE = re.compile(
    "and|are|as|at|by|for|from|in|is|of|on|the|with|cloud|columns|coordinates|data|export(ed)?"
    "|fields|format|header|points|positions|vertices|created|generated|scanned|using"
)
_COLUMN_WORD = re.compile(r"(\w?|\w+_)[xyz](\d|_\w+)?|id|time|l(at|on|ong)(itude)?|\w+(st|th)ing")


def spellings_in(line: str) -> list[str]:
    text = re.sub(r"^[A-Za-z ]+:\s", "", line.lstrip("#/% "))  # as in "Columns: x y z"
    if " #" in text and is_header(text.partition(" #")[0]):
        text = text.partition(" #")[0]
    units, text = iter(_UNIT.findall(text)), _UNIT.sub("\a", text)  # which may hold separators
    return [re.sub("\a", lambda _: next(units), c) for c in cells_of(text, delimiter_of(text))]


def names_in(line: str, strict: bool = False) -> list[str]:
    """Lower-case names without units, with the usual spellings of xyz and colours unified."""
    names = ["_".join(_UNIT.sub("", c).lower().strip("'").split()) for c in spellings_in(line)]
    own, pair = {*names}, {"easting", "northing"}
    for axis, patterns in _OTHER_NAMES.items():
        matches = ([name for name in names if re.fullmatch(p, name)] for p in patterns)
        if found := next(filter(None, matches), None):
            if strict and len(found) > 1:
                raise ValueError(f"{found[0]!r} and {found[1]!r} could both be {axis}; {_ADVICE}")
            names[names.index(found[0])] = axis
    if strict and len(pair & {*names}) == 1 and pair <= own:
        raise ValueError(f"it has easting and northing, but also x or y; {_ADVICE}")
    is_colour = {*"rgb"} <= {*names} and not {*RGB} & {*names}
    return [dict(zip("rgb", RGB)).get(name, name) for name in names] if is_colour else names


def is_header(line: str) -> bool:
    names = names_in(line)
    return {*XYZ} <= {*names} and not count_numbers(names)


def header_row(above: Lines, width: int) -> int | None:
    """The last line to name x, y and z; a comment only if no other line does."""
    if any(re.match(r"(?i)\s*(ncols\s|rows:|dsaa\b)", text) for text in above):  # ESRI and others
        raise ValueError("it is a raster grid (ncols, nrows), not a table: export it as XYZ points")
    rows = [row for row, text in enumerate(above) if is_header(text)][::-1]
    rows.sort(key=lambda row: bool(re.match(COMMENT, above.at(row))))
    return next((row for row in rows if not (width and _is_sentence(above, row, width))), None)


def _is_sentence(above: Lines, row: int, width: int) -> bool:
    """Whether it only mentions the axes, as "Points in x y z format" does. Doubt raises."""
    names = names_in(above.at(row))
    prose, first = [bool(_PROSE.fullmatch(name)) for name in names], min(map(names.index, XYZ))
    if delimiter_of(above.at(row)) != " " or not any(prose):
        return False
    is_in_order = [name for name in names if name in XYZ] == list(XYZ)
    if is_in_order and (width == 3 or (all(prose[:first]) and first != 1)):
        return first > 0 or len(names) != width
    if any(prose[:first]):
        raise ValueError(f"{above.fault(row, 'may be a title or a header')}; {_ADVICE}")
    return False


def names_of(
    above: Lines, header: int | None, given: int | Sequence[str] | None, width: int
) -> Sequence[str] | None:
    """The user's names, or the header's. None if nothing above the table could be a header."""
    if header is not None and not isinstance(given, Sequence):
        names = names_in(above.at(header), strict=True)
        if width > len(names) and delimiter_of(above.at(header)) == " ":
            fault = f"names {len(names)} columns, but the rows hold {width} values; {_ADVICE}"
            raise ValueError(f"the header on line {above.numbers[header]} {fault}")
        return chosen_names(given, names) or names
    for row, text in enumerate(above if given is None else ()):
        names, is_spaced = names_in(text), delimiter_of(text) == " "
        is_prose = is_spaced and any(map(_PROSE.fullmatch, names))
        is_phrase = is_spaced and re.match(r"[#/% ]*[A-Z][a-z]+ [a-z]{2,} |\W*$", text)
        is_remark = row < len(above) - 1 or is_phrase or (width == 3 and re.match(COMMENT, text))
        has_names = any(map(_COLUMN_WORD.fullmatch, names)) or not is_remark
        if len(names) == width and has_names and not is_prose and not count_numbers(names):
            raise ValueError(f"it has no xyz: {above.fault(row, 'may be its header')}; {_ADVICE}")
    return chosen_names(given)


def check_cells(path: Path, body: Lines, sample: list[list[str]], delimiter: str) -> None:
    """For a table without names, whose first three columns are about to become x, y and z."""
    is_whole = not re.search("[.,]", "".join(map("".join, sample)))
    # 1,5,2,25,3,05 could be the point (1.5, 2.25, 3.05).
    leading_zero = any(re.fullmatch(r"0\d+", cell) for row in sample for cell in row[1:6])
    in_pairs = all(len(row) >= 6 and "".join(row[1:6:2]).isdecimal() for row in sample)
    if delimiter == "," and is_whole and (leading_zero or in_pairs):
        raise ValueError(f"commas may mark both decimals and columns; {_ADVICE}")
    if all(len(row) > 3 and not count_numbers(row[:1]) for row in sample):
        raise ValueError(f"its first column holds words, so it is not x; {_ADVICE}")
    if len(sample) > 1 and sample[0] == [str(k) for k in range(len(sample[0]))]:  # as of pandas
        doubt = f"line {body.numbers[0]} may be a point or column numbers: delete it, or keep it"
        if not is_whole:
            raise ValueError(f"{doubt} with columns=")
        warn(f"{path}: {doubt} with columns=, as it is kept now")


def check_has_no_ids(columns: list[np.ndarray], sample: list[list[str]]) -> None:
    """Refuses whole numbers, few repeated, that run, rise, or are unlike the columns after them."""
    ids, fractions = columns[0], [bool(re.search("[.,]", "".join(c))) for c in zip(*sample)]
    if (ids % 1).any():
        return
    steps = np.diff(ids)
    if fractions[:4] == [False, True, True, True]:
        ids, is_odd = ids[:50], len(ids) > 1
    else:
        is_run = len(ids) > (3 if any(fractions) else 1) and np.ptp(ids) < len(ids)
        is_sorted = len(ids) > 3 and not fractions[0] and steps.min() * steps.max() >= 0
        is_line = (steps == np.diff(columns[1])).all() and not fractions[1]
        is_small = (
            not any(fractions) and 100 * (np.abs(ids).max() + 10) < np.abs(columns[1:3]).min()
        )
        is_odd = is_small or ((is_run or is_sorted) and not is_line)
    if is_odd and 3 * len(np.unique(ids)) >= 2 * len(ids):
        raise ValueError(f"its first column counts the rows, so it may not be x; {_ADVICE}")
