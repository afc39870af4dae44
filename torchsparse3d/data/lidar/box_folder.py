"""Scans with boxes in the LiDAR frame, in OpenPCDet's layout for custom data."""

import math
import operator
import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.data import Dataset

from ..._warn import warn
from .._folders import POINT_SUFFIXES, Names, files_in, listing, read_split
from ..files import read_points
from ..kitti_labels import check_header, is_number, parse_number, split_fields, text_lines
from ._scan import ScanColumns, ScanReader
from .kitti import checked_names

_COLUMNS = ("x|cx", "y|cy", "z|cz", "dx|l|length", "dy|w|width", "dz|h|height", "heading|yaw")
_WIDTHS = (4, 3, *range(5, 17))
_HELD_OUT_SHARE = 0.2


class BoxFrame(NamedTuple):
    points: Tensor  # float32 [P, 3 + C]: x, y, z, then `features`
    boxes: Tensor  # float32 [M, 7]
    classes: Tensor  # int64 [M], into `class_names`; -1 for any other class
    frame_id: str


class BoxFolder(Dataset[BoxFrame]):
    """The frames of `points/ID.*`, with the boxes of `labels/ID.txt`.

    A label line is `x y z dx dy dz heading name`: the centre, the sizes, and radians about z.
    All labels are read and checked at once. A frame without objects has an empty label file.

    Args:
        split: the name of a list in `ImageSets`, or None for every scan. Without its list, "train"
            or "val" is the rest of the frames; without either, "val" is the last fifth.
        class_names: the classes to number, in any letter case; by default all in the folder.
        columns, decimal: as for `read_points`. The width of .bin files is found from the files.
        features: the fields that follow x, y and z; by default all numbers of the first scan.

    The attributes `class_names`, `columns`, `features`, `frame_ids` and `paths` say what was found.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        split: str | None = None,
        *,
        class_names: Sequence[str] | None = None,
        columns: ScanColumns = None,
        decimal: str | None = None,
        features: Sequence[str] | None = None,
    ) -> None:
        root = Path(root)
        scans = _scans_by_name(root / "points")
        files = {path.stem: path for path in files_in(root / "labels", (".txt",))}
        self.frame_ids = _frame_ids(root, split, sorted(scans))
        if missing := [name for name in self.frame_ids if name not in scans]:
            raise FileNotFoundError(
                f"{root / 'points'} lacks {len(missing)} of the split's scans, such as {missing[0]}"
            )
        if missing := [name for name in self.frame_ids if name not in files]:
            raise FileNotFoundError(
                f"{root / 'labels'} lacks {len(missing)} label files, such as {missing[0]}.txt "
                "(an empty file means no objects)"
            )
        if unused := sorted(files.keys() - scans.keys()):
            warn(f"{len(unused):,} label files, such as {files[unused[0]]}, have no scan")
        self.paths = [scans[name] for name in self.frame_ids]
        # All splits number their classes alike.
        wanted = files.keys() & scans.keys() if class_names is None else self.frame_ids
        labels = {name: _read_boxes(files[name]) for name in sorted(wanted)}
        found = [kind for _, kinds in labels.values() for kind in kinds]
        self._found = listing(found)
        spellings = {kind.lower(): kind for kind in reversed(found)}
        self.class_names = checked_names(class_names or sorted(spellings.values(), key=str.lower))
        numbers = {kind.lower(): number for number, kind in enumerate(self.class_names)}
        if self.frame_ids and not numbers.keys() & spellings.keys():
            warn(f"no box in {root / 'labels'} counts. The classes found are: {self._found}")
        self._objects = [
            (boxes, [numbers.get(kind.lower(), -1) for kind in kinds])
            for boxes, kinds in map(labels.__getitem__, self.frame_ids)
        ]
        self.columns = _width_of(list(scans.values())) if columns is None else columns
        self._reader = ScanReader(self.columns, decimal, features)
        self.features = self._reader.settle_features(scans[min(scans)])

    def __len__(self) -> int:
        return len(self.frame_ids)

    def __getitem__(self, index: int) -> BoxFrame:
        index = operator.index(index)
        points = self._reader.read(self.paths[index])
        return BoxFrame(points, *self._boxes(index), self.frame_ids[index])

    def _boxes(self, index: int) -> tuple[Tensor, Tensor]:
        boxes, classes = self._objects[index]
        return torch.tensor(boxes).float().view(-1, 7), torch.tensor(classes, dtype=torch.int64)

    def _classes_found(self) -> str:
        return self._found

    def _check_files(self) -> None:
        for path in self.paths:
            if path.suffix.lower() == ".bin":
                self._reader.count(path)


def _scans_by_name(folder: Path) -> dict[str, Path]:
    scans: dict[str, Path] = {}
    for path in files_in(folder, POINT_SUFFIXES):
        if (other := scans.setdefault(path.stem.removesuffix(".pcd"), path)) != path:
            raise ValueError(f"{other} and {path.name} are two scans of one frame")
    if not scans:
        raise FileNotFoundError(f"there are no point files in {folder}")
    return scans


def _frame_ids(root: Path, split: str | None, everything: list[str]) -> list[str]:
    if split is None:
        return everything
    own, names = root / "ImageSets" / f"{split}.txt", Names(everything)
    if own.is_file() or split not in ("train", "val"):
        return read_split(own, names)
    if (other := own.with_stem("val" if split == "train" else "train")).is_file():
        return sorted(set(everything) - set(read_split(other, names)))
    # Neighbouring frames look alike, so a stretch is held out and not every fifth.
    trained = max(int(len(everything) * (1 - _HELD_OUT_SHARE)), 1)
    return everything[:trained] if split == "train" else everything[trained:]


def _read_boxes(path: Path) -> tuple[list[list[float]], list[str]]:
    boxes: list[list[float]] = []
    names = []
    lines = text_lines(path)
    for number, text in lines:
        try:
            fields = split_fields(text)
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}") from None
        could_be_title = not boxes and (number < lines[-1][0] or len(fields) == 8)
        if could_be_title and not is_number(fields[0]) and len(re.findall(r"\d+", text)) < 7:
            check_header(path, number, fields, _COLUMNS)
            continue
        name = " ".join(fields[7:])  # which may have spaces, but is not further columns
        has_more = len(fields) > 8 and (
            name not in text or any(map(is_number, (fields[7], fields[-1])))
        )
        if len(fields) < 8 or has_more or not is_number(fields[0]):
            raise ValueError(
                f"{path}, line {number}: expected x y z dx dy dz heading name, got {text!r}"
            )
        box = [parse_number(field, path, number) for field in fields[:7]]
        if min(box[3:6]) <= 0:
            raise ValueError(f"{path}, line {number}: sizes must be positive, got {box[3:6]}")
        if abs(box[6]) > 2 * math.tau:
            raise ValueError(f"{path}, line {number}: the heading must be in radians, got {box[6]}")
        boxes.append(box)
        names.append(unicodedata.normalize("NFKC", name))
    return boxes, names


def _width_of(paths: list[Path]) -> int | None:
    """Of .bin files: the first that fits every size and passes the reader's checks."""
    if not all(path.suffix.lower() == ".bin" for path in paths):
        return None
    common, largest = math.gcd(*(p.stat().st_size for p in paths)), max(paths, key=os.path.getsize)
    for width in (width for width in _WIDTHS if common % (4 * width) == 0):
        try:
            read_points(largest, columns=width)
        except ValueError:
            continue
        return width
    return None  # reading then names the file at fault
