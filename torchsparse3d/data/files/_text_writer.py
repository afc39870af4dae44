"""Writing rows of text, and tables as the cloud's own file had them."""

import re
from typing import BinaryIO

import numpy as np

from ._columns import RGB, XYZ, Columns, Header, exactly_as, flattened, named, spelling
from ._text_layout import Layout
from ._text_names import names_in, spellings_in

PTS_FIELDS = {4: ("intensity",), 6: RGB, 7: ("intensity", *RGB)}
_BLOCK = 2**16


def header_of(columns: Columns, layout: Layout, decimal: str, is_unnamed: bool) -> Header:
    """What `write_text` needs to write a table as it was read."""
    first_cells = zip(columns, map("".join, zip(*layout.sample)))
    header: Header = {
        "types": {name: "i8" for name, cells in first_cells if not re.search("[.,eE]", cells)},
        "delimiter": layout.delimiter,
        "decimal": decimal,
    }
    line = layout.header_line
    is_own = _reads_as(line, columns)  # else the names came from columns=
    header["names"] = dict(zip(columns, spellings_in(line) if is_own else columns))
    if is_own or is_unnamed:
        header["preamble"] = [text for text in layout.above if not text.strip().isdecimal()]
        header["header_line"] = line
    return header


def write_text(file: BinaryIO, columns: Columns, header: Header, suffix: str) -> None:
    columns = flattened(columns)
    delimiter = header.get("delimiter") or {".csv": ",", ".tsv": "\t"}.get(suffix, " ")
    if suffix == ".pts":
        usual = PTS_FIELDS.get(len(columns), ())
        if {*columns} != {*XYZ, *usual}:
            raise ValueError(
                "PTS holds only intensity and red, green, blue, "
                f"got {', '.join(name for name in columns if name not in XYZ)}: use .csv or .ply"
            )
        columns = {name: columns[name] for name in (*XYZ, *usual)}
        for name in {*RGB} & {*usual}:  # Open3D reads garbage from "255.0"
            whole = exactly_as(columns[name], "i8")
            columns[name] = columns[name] if whole is None else whole
        above = [str(len(columns["x"]))]
    else:
        above = _lines_above(columns, header, delimiter)
    file.write("".join(f"{line}\n" for line in above).encode())
    write_rows(file, columns, delimiter, decimal=header.get("decimal", "."))


def write_rows(
    file: BinaryIO, columns: Columns, delimiter: str = " ", prefix: str = "", decimal: str = "."
) -> None:
    """Each number gets the fewest digits that read back as the same value of its dtype."""
    arrays = list(flattened(columns).values())
    for start in range(0, len(arrays[0]), _BLOCK):
        cells = [_cells(array[start : start + _BLOCK], delimiter, decimal) for array in arrays]
        file.write("".join(f"{prefix}{delimiter.join(row)}\n" for row in zip(*cells)).encode())


def _lines_above(columns: Columns, header: Header, delimiter: str) -> list[str]:
    preamble, old = header.get("preamble", []), header.get("header_line")
    is_same = "preamble" in header and list(columns) == list(header["names"])
    is_bare = delimiter == " " and list(columns) == list(XYZ) and not old
    if (is_same or is_bare) and len(columns["x"]):
        return preamble
    mark = old[: -len(old.lstrip("#/% "))] if old else "# " if delimiter == " " else ""
    line = delimiter.join(_quoted(name, delimiter) for name in spelling(columns, header))
    if not _reads_as(line, columns):  # a new "elevation" beside a z called Height
        line = delimiter.join(_quoted(name, delimiter) for name in columns)
    return [*preamble[: preamble.index(old) if old else None], mark + line]


def _reads_as(line: str, columns: Columns) -> bool:
    names = names_in(line)
    return (
        len(names) == len(columns)
        and {*XYZ} <= {*names}
        and list(named(names, columns.values())) == list(columns)
    )


def _cells(array: np.ndarray, delimiter: str, decimal: str) -> list[str]:
    if array.dtype.kind in "OU":
        return [_quoted(cell, delimiter) for cell in array.tolist()]
    cells = array.astype(str).tolist()
    if decimal == ",":
        return [_quoted(cell.replace(".", ","), delimiter) for cell in cells]
    return cells


def _quoted(cell: str, delimiter: str) -> str:
    if len(cell.splitlines()) > 1 or cell != cell.strip("\r\n"):
        raise ValueError(f"a table's cell cannot hold a line break, got {cell!r}")
    if (
        delimiter in cell
        or '"' in cell
        or "#" in cell
        or "\t" in cell
        or (not cell and delimiter in " \t")
    ):
        return '"' + cell.replace('"', '""') + '"'
    return cell
