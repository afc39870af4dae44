"""OBJ and OFF, with their vertices in stored order. Mesh libraries split and drop vertices."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

from ._columns import RGB, XYZ, Columns, Header, check_count, column_names, named
from ._numbers import Line, lines_of, parse_columns, write_rows

Faces = list[Sequence[float]]

_OFF_KEYWORD = re.compile(r"(?:ST)?(C?)(N?)OFF(.*)", re.IGNORECASE)


def read_obj(path: Path, with_faces: bool = False) -> tuple[Columns, Header, Faces]:
    data = path.read_bytes()
    if not data.strip():
        raise ValueError("it is empty")
    lines = _statements(data.replace(b"\\\r\n", b" ").replace(b"\\\n", b" "))
    vertices: list[Line] = []
    faces: Faces = []
    for number, text in lines:
        keyword, rest = text[:2].rstrip(), text[2:]
        if keyword == "v":
            vertices.append((number, rest))
        elif keyword == "f" and with_faces:
            corners = _integers((number, text), [word.split("/")[0] for word in rest.split()])
            faces.append([c + len(vertices) if c < 0 else c - 1 for c in corners])
    if lines and not vertices:
        raise ValueError("it has no xyz: no line starts with 'v'")
    width = min((len(text.split()) for _, text in vertices), default=3)
    if width >= 3 and any(len(text.split()) > width for _, text in vertices):  # some have colours
        vertices = [(number, " ".join(text.split()[:width])) for number, text in vertices]
    return _vertex_columns(vertices, RGB if width >= 6 else ()), {}, faces


def read_off(path: Path, with_faces: bool = False) -> tuple[Columns, Header, Faces]:
    lines = _statements(path.read_bytes())
    keyword = _OFF_KEYWORD.fullmatch(lines[0][1]) if lines else None
    if not keyword:
        raise ValueError("it is not an OFF file: it does not start with 'OFF'")
    # ModelNet has the counts on the first line, with no space before them.
    lines = [(lines[0][0], keyword[3]), *lines[1:]] if keyword[3] else lines[1:] or [(1, "")]
    points, polygons = _integers(lines[0], [*lines[0][1].split(), "", ""][:2])
    check_count(points, len(lines) - 1)
    check_count(polygons, len(lines) - 1 - points, "faces")
    faces: Faces = []
    for line in lines[1 + points :][: polygons if with_faces else 0]:
        words = line[1].split()
        (count,) = _integers(line, words[:1])
        check_count(count, len(words) - 1, f"corners on line {line[0]}")
        faces.append(_integers(line, words[1 : 1 + count]))
    usual = [*(("nx", "ny", "nz") if keyword[2] else ()), *((*RGB, "alpha") if keyword[1] else ())]
    return _vertex_columns(lines[1 : 1 + points], usual), {}, faces


def write_vertices(file: BinaryIO, columns: Columns, suffix: str) -> None:
    if len(columns) > 3:
        fields = ", ".join(name for name in columns if name not in XYZ)
        raise ValueError(f"{suffix} would lose the fields {fields}: leave them out, or use .ply")
    header = b"OFF\n%d 0 0\n" if suffix == ".off" else b"# %d vertices\n"
    file.write(header % len(columns["x"]))
    write_rows(file, columns, prefix="v " if suffix == ".obj" else "")


def _statements(data: bytes) -> list[Line]:
    lines = ((number, text.partition("#")[0].strip()) for number, text in lines_of(data))
    return [line for line in lines if line[1]]


def _integers(line: Line, words: Sequence[str]) -> list[int]:
    try:
        return [int(word) for word in words]
    except ValueError:
        raise ValueError(f"line {line[0]} is cut short or damaged: {line[1][:60]!r}") from None


def _vertex_columns(lines: Sequence[Line], usual: Sequence[str]) -> Columns:
    width = max(3, len(lines[0][1].split()) if lines else 3)
    return named(column_names(None, width, usual), parse_columns(lines, width))
