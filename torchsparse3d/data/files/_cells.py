"""One line of a table: what separates its cells, and which of them are numbers."""

import csv
import re
from collections.abc import Sequence

SPREADSHEET_ERROR = r"#(?:N/A|NV|[A-Z/0]+[!?])(?![^\s,;|\"])"  # as #VALUE! or #DIV/0!
# At the start of a line. A spreadsheet puts quotes round a comment that holds its separator.
COMMENT = rf'[ \t"]*(?!{SPREADSHEET_ERROR})(?:#|//|%)'
GAPS = ("", "na", "n/a", "#n/a", "null", "none", "-", "-nan(ind)", "1.#qnan", "-1.#ind")
OTHER_MARK = {".": ",", ",": "."}
SPACERS = " '\xa0\u202f\u2019"  # between thousands, as the other mark may be
NUMBER = {  # by decimal mark
    mark: re.compile(
        rf"[-+\u2212]?(?:(?=\{mark}?\d)(?:[1-9]\d{{0,2}}(?:[{other}{SPACERS}]\d{{3}})+|\d*)"
        rf"(?:\{mark}\d*)?(?:[eE][-+]?\d+)?|(?i:nan|inf|infinity))"
    )
    for mark, other in OTHER_MARK.items()
}

is_comment = re.compile(COMMENT).match
is_total = re.compile(r'(?i)\s*"?(?:(?:grand )?totals?|sum):?"?(?:\s*[,;|\t]|\s+[-+\d])').match


def is_number(cell: str) -> bool:
    """With either decimal mark; a date such as 05.01.2024 is none."""
    return bool(NUMBER["."].fullmatch(cell) or NUMBER[","].fullmatch(cell))


def count_numbers(cells: Sequence[str]) -> int:
    return sum(map(is_number, cells))


def delimiter_of(text: str) -> str:
    """The likeliest separator that yields three numbers. A space stands for any white space."""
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


def row_pattern(delimiter: str, numeric: Sequence[bool]) -> str:
    """Matches the start of a line whose cells start as numbers where `numeric` says."""
    cell, gap = _cell_and_gap(delimiter)
    return " *" + gap.join(rf'(?= *"?[-+.,]*\d){cell}' if wanted else cell for wanted in numeric)


def without_remarks(text: str, delimiter: str, width: int) -> str:
    """Cuts from each line a comment that follows `width` or more cells.

    "Tree #12" and "Tree # A" are names, so the mark counts only where it cannot be in a cell.
    """
    cell, gap = _cell_and_gap(delimiter)
    if delimiter == " ":
        row = rf"[ \t]*(?:{cell}{gap}){{{width},}}?"
    else:
        plain = rf'[^"\n{delimiter}]*'
        value = r'[-+.,]*\d[-+.,\deE]*|(?i:nan?|n/a|null)|"[^"\n]*"'
        after_a_value = rf" *(?:{value})[ \t{delimiter}]*[ \t]"
        before_more_cells = rf"{plain}?[ \t](?=# [^\d\n]{plain}{gap} *[^\s{delimiter}])"
        after_a_gap = r" +(?=# )"
        last_cell = f"{after_a_value}|{before_more_cells}|{after_a_gap}"
        row = rf"(?:{cell}{gap}){{{width - 1},}}?(?:{last_cell})"
    return re.sub(rf"(?m)^({row})(?!{SPREADSHEET_ERROR})#.*", lambda found: found[1], text)


def _cell_and_gap(delimiter: str) -> tuple[str, str]:
    """Patterns for a cell, which may hold quoted separators, and for what follows it."""
    if delimiter == " ":
        return r'(?:"[^"\n]*"|[^"\s])+', r"[ \t]+"
    plain = rf'[^"\n{delimiter}]*'
    return rf'{plain}(?:"[^"\n]*"{plain})*', f"[{delimiter}]"
