"""OBJ and OFF, with their vertices in stored order. Mesh libraries split and drop vertices."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ._columns import NORMALS, RGB, XYZ, Columns, Header, check_count, column_names, named
from ._lines import Lines, lines_of
from ._lists import NO_LISTS, Lists, parse_lists, spans, word_counts
from ._numbers import parse_columns
from ._text_writer import write_rows

_SPACES = list(b" \t")
_OFF_KEYWORD = re.compile(r"\s*(?:ST)?(C?)(N?)OFF(.*)", re.IGNORECASE)


def read_obj(path: Path, with_faces: bool = False) -> tuple[Columns, Header, Lists]:
    lines = _statements(path.read_bytes())
    letters = np.frombuffer(lines.data, np.uint8)
    indented = np.arange(len(lines))
    while len(indented := indented[np.isin(letters[lines.starts[indented]], _SPACES)]):
        lines.starts[indented] += 1
    is_letter = np.isin(letters[lines.starts + 1], _SPACES)
    is_vertex, is_face = (is_letter & (letters[lines.starts] == key) for key in b"vf")
    if lines and not is_vertex.any():
        raise ValueError("it has no xyz: no line starts with 'v'")
    letters[lines.starts[is_vertex | is_face]] = ord(" ")
    vertices = lines[is_vertex]
    widths = word_counts(vertices)
    width = max(3, widths.min()) if vertices else 3
    for row in np.flatnonzero(widths > width).tolist():  # only some have colours
        vertices.shorten(row, " ".join(vertices.at(row).split()[:width]))
    columns = _vertex_columns(vertices, width, RGB if width >= 6 else ())
    if not with_faces:
        return columns, {}, NO_LISTS
    corners, lengths = parse_lists(lines[is_face])
    seen = np.repeat(np.cumsum(is_vertex)[is_face], lengths) if (corners < 0).any() else 0
    return columns, {}, Lists(corners + np.where(corners < 0, seen, -1), lengths)


def read_off(path: Path, with_faces: bool = False) -> tuple[Columns, Header, Lists]:
    lines = _statements(path.read_bytes())
    keyword = _OFF_KEYWORD.fullmatch(lines.at(0)) if lines else None
    if not keyword:
        raise ValueError("it is not an OFF file: it does not start with 'OFF'")
    # ModelNet has the counts on the first line, with no space before them.
    lines.shorten(0, keyword[3])
    lines = lines if keyword[3].strip() or len(lines) == 1 else lines[1:]
    if not (counts := re.match(r"\s*(\d+)\s+(\d+)(?!\S)", lines.at(0))):
        raise lines.fault(0, "is cut short or damaged: it should count the vertices and faces")
    points, polygons = map(int, counts.groups())
    check_count(points, len(lines) - 1)
    check_count(polygons, len(lines) - 1 - points, "faces")
    vertices, faces = lines[1 : 1 + points], lines[1 + points :][: polygons if with_faces else 0]
    usual = [*(NORMALS if keyword[2] else ()), *((*RGB, "alpha") if keyword[1] else ())]
    columns = _vertex_columns(
        vertices, max(3, len(vertices.at(0).split() if vertices else "")), usual
    )

    numbers, widths = parse_lists(faces)  # a count, the corners, and perhaps a colour
    starts = np.cumsum(widths) - widths
    lengths = numbers[starts]
    if (wrong := ~((lengths >= 0) & (lengths < widths))).any():
        raise faces.fault(int(wrong.argmax()), "is cut short or damaged")
    lengths = lengths.astype(np.int64)
    return columns, {}, Lists(numbers[spans(starts + 1, lengths)], lengths)


def write_vertices(file: BinaryIO, columns: Columns, suffix: str) -> None:
    if len(columns) > 3:
        fields = ", ".join(name for name in columns if name not in XYZ)
        raise ValueError(f"{suffix} would lose the fields {fields}: leave them out, or use .ply")
    header = b"OFF\n%d 0 0\n" if suffix == ".off" else b"# %d vertices\n"
    file.write(header % len(columns["x"]))
    write_rows(file, columns, prefix="v " if suffix == ".obj" else "")


def _statements(data: bytes) -> Lines:
    """Lines without comments. A backslash joins a line to the next."""
    if not data or data.isspace():
        raise ValueError("it is empty")
    return lines_of(data, without=(r"#.*", r"\\\n"))


def _vertex_columns(lines: Lines, width: int, usual: Sequence[str]) -> Columns:
    return named(column_names(None, width, usual), parse_columns(lines, width))
