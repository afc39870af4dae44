"""KITTI's label and result files, and the text rules that its other files share."""

import csv
import math
import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .._warn import warn
from .files._cells import SPREADSHEET_ERROR, is_total
from .files._lines import decoded

_CLASSES = ("Car", "Van", "Truck", "Pedestrian", "Person_sitting", "Cyclist", "Tram", "Misc")
KITTI_NAMES = (*_CLASSES, "DontCare")
_SPELLINGS = {name.lower(): name for name in KITTI_NAMES}
_LABEL_FIELDS = 15
_LABEL_COLUMNS = (
    *("left", "top", "right", "bottom"),
    *("height|h", "width|w", "length|l", "x", "y", "z"),
)
# Neither a spreadsheet's #DIV/0! nor the end of a name such as "Pole #1" is a comment.
_COMMENT = re.compile(rf"(^|\s)(?!{SPREADSHEET_ERROR}|(?<=[^\d\s]\s)#\d)#.*")
_PUNCTUATION = re.compile("[,;\"']")
_DECIMAL_COMMA = re.compile(r"[-+]?\d*,\d+([eE][-+]?\d+)?")


class KittiLabels(NamedTuple):
    """The lines of one file, in order and in the camera's frame. Numbers are float64."""

    names: np.ndarray  # [N]
    truncation: np.ndarray  # [N]
    occlusion: np.ndarray  # [N]
    alpha: np.ndarray  # [N]
    image_boxes: np.ndarray  # [N, 4]: left, top, right, bottom
    sizes: np.ndarray  # [N, 3]: height, width, length
    locations: np.ndarray  # [N, 3]: the centre of the bottom face
    rotation_y: np.ndarray  # [N]
    scores: np.ndarray | None  # [N], if the lines have a sixteenth field


def read_kitti_labels(path: str | os.PathLike[str]) -> KittiLabels:
    """Reads a label or result file. A broken line raises `ValueError` with its number."""
    names: list[str] = []
    rows: list[list[float]] = []
    lines = text_lines(path)
    for number, text in lines:
        if rows and number == lines[-1][0] and is_total(text):
            warn(f"{path}, line {number}: it is taken for a row of totals, and skipped")
            break
        try:
            fields = split_fields(text)
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}") from None
        # Text with no table after it is not a title: it would read as a frame without objects.
        could_head_a_table = number < lines[-1][0] or len(fields) >= _LABEL_FIELDS
        if not rows and could_head_a_table and _is_header(text, fields):
            check_header(path, number, fields, _LABEL_COLUMNS)
            continue
        allowed = (len(rows[0]) + 1,) if rows else (_LABEL_FIELDS, _LABEL_FIELDS + 1)
        if len(fields) not in allowed:
            wanted = f"{allowed[0]} fields as above" if rows else "15 fields, or 16 with a score"
            raise ValueError(f"{path}, line {number}: expected {wanted}, got {len(fields)}")
        if is_number(fields[0]):
            raise ValueError(f"{path}, line {number}: expected a class name, got {fields[0]!r}")
        name = unicodedata.normalize("NFKC", fields[0])
        names.append(_SPELLINGS.get(name.lower(), name))
        rows.append([parse_number(field, path, number) for field in fields[1:]])
    table = np.array(rows) if rows else np.empty((0, _LABEL_FIELDS - 1))
    return KittiLabels(
        names=np.array(names, dtype=str),
        truncation=table[:, 0],
        occlusion=table[:, 1],
        alpha=table[:, 2],
        image_boxes=table[:, 3:7],
        sizes=table[:, 7:10],
        locations=table[:, 10:13],
        rotation_y=table[:, 13],
        scores=table[:, 14] if table.shape[1] == _LABEL_FIELDS else None,
    )


def read_true_labels(path: str | os.PathLike[str]) -> KittiLabels:
    """A sixteenth field must look like a score, because a stray space also makes one."""
    labels = read_kitti_labels(path)
    if labels.scores is not None:
        turned = (np.abs(labels.rotation_y) > math.tau) & (labels.names != "DontCare")
        for row in np.flatnonzero(turned | (labels.scores < 0) | (labels.scores > 1))[:1]:
            raise ValueError(
                f"{path}, label {row + 1}: expected 15 fields, got 16 that do not end in a "
                "rotation and a score from 0 to 1"
            )
    return labels


def text_lines(path: str | os.PathLike[str]) -> list[tuple[int, str]]:
    """The numbered lines of a file, without those that are empty or a comment."""
    text = decoded(Path(path).read_bytes())
    if "\0" in text:
        raise ValueError(f"{path} is not text: expected UTF-8 or UTF-16")
    lines = (_COMMENT.sub("", line).strip() for line in text.splitlines())
    return [
        (number, line)
        for number, line in enumerate(lines, 1)
        if line.strip(",;\"' \t\x1a") and not line.startswith("//")
    ]


def split_fields(text: str) -> list[str]:
    """Splits at semicolons, commas or white space, and turns decimal commas into points."""
    text = text.rstrip(",; \t")
    if not _PUNCTUATION.search(text):
        return text.split()
    words = [word.strip("\"'") for word in text.split()]
    if ";" in text:
        fields = text.split(";")
    elif len(words) > 1 and all("," not in w or _DECIMAL_COMMA.fullmatch(w) for w in words):
        fields = words
    else:
        fields = next(csv.reader([text], skipinitialspace=True))
    fields = [field.strip().strip("\"'") for field in fields]
    while fields and not fields[-1]:
        fields.pop()
    if "" in fields:
        raise ValueError(f"field {fields.index('') + 1} is empty")
    with_comma = next(filter(_DECIMAL_COMMA.fullmatch, fields), None)
    with_point = next((f for f in fields if "." in f and is_number(f)), None)
    if with_comma and with_point:
        raise ValueError(
            f"{with_comma!r} and {with_point!r} disagree on the decimal mark; write numbers "
            "without thousands separators"
        )
    return [f.replace(",", ".") if _DECIMAL_COMMA.fullmatch(f) else f for f in fields]


def check_header(
    path: str | os.PathLike[str], line_number: int, fields: list[str], columns: Sequence[str]
) -> None:
    """Columns are read by position, so a header must not put those that it names otherwise."""
    named = [c for field in fields for c in columns if field.lower() in c.split("|")]
    if len(named) == len(set(named)) and named != sorted(named, key=columns.index):
        order = ", ".join(column.partition("|")[0] for column in columns)
        raise ValueError(f"{path}, line {line_number}: the columns must be in the order {order}")


def parse_number(field: str, path: str | os.PathLike[str], line_number: int) -> float:
    try:
        value = float(field)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise ValueError(f"{path}, line {line_number}: expected a finite number, got {field!r}")
    return value


def is_number(field: str) -> bool:
    try:
        float(field)
    except ValueError:
        return False
    return True


def _is_header(text: str, fields: list[str]) -> bool:
    """A title or a row of column names, as opposed to a label that is cut short or damaged."""
    # A stray separator can leave all of a label's numbers in one field.
    if 2 * sum(map(is_number, _PUNCTUATION.sub(" ", text).split())) >= _LABEL_FIELDS:
        return False
    first = fields[0].lower()
    cut_short = len(fields) == 1 and any(name.startswith(first) for name in _SPELLINGS)
    is_class = cut_short or first in _SPELLINGS
    return not is_class and 2 * sum(map(is_number, fields)) < len(fields)
