"""A user's labelled point files: their classes, their split, and the copy with new labels."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import Dataset

from .._warn import warn
from ..data import PointCloud, read_points, write_points
from ..data._folders import POINT_SUFFIXES, files_below
from ..data.files._las_parts import read_las_fields, replace_las_field
from ._clouds import INTENSITY_FIELDS, check_has_points, fields_listed
from ._tiles import LEFT_OUT, chunks

Value = int | str
Classes = Mapping[str, Value | Sequence[Value]] | Sequence[str] | str
LABEL_FIELDS = tuple(
    prefix + name
    for prefix in ("", "scalar_")
    for name in ("classification", "label", "labels", "class", "semantic")
)
_MOST_CLASSES = 256
_HELD_OUT_EVERY = 5


class LabelledCloud(NamedTuple):
    points: PointCloud
    labels: np.ndarray  # int16
    name: str


def classes_of(given: Classes) -> dict[str, list[Value]]:
    """Each class's values, from a dict, from names, or from "ground=2,plants=3+4+5"."""
    pairs: list[tuple[str, Any]]
    if isinstance(given, str):
        parts = [part.partition("=") for part in given.split(",") if part.strip()]
        pairs = [(name.strip(), (values or name).split("+")) for name, _, values in parts]
    elif isinstance(given, Mapping):
        pairs = list(given.items())
    else:
        pairs = [(name, number) for number, name in enumerate(given)]
    classes = {str(name): list(map(_value, np.ravel(values).tolist())) for name, values in pairs}
    values = [value for own in classes.values() for value in own]
    if len(classes) < max(len(pairs), 1) or "" in (*classes, *values) or not all(classes.values()):
        raise ValueError(f"classes must be like ground=2,plants=3+4, each name once, got {given!r}")
    if len(set(values)) < len(values):
        raise ValueError(f"classes has the value {Counter(values).most_common()[0][0]} twice")
    return classes


def _value(raw: object) -> Value:
    """Files hold the class 2 as 2, 2.0 or "2"."""
    try:
        number = float(raw)  # type: ignore[arg-type]
    except ValueError:
        return str(raw).strip()
    return int(number) if number.is_integer() else "" if math.isnan(number) else str(number)


def label_field_of(cloud: PointCloud, given: str | None, name: object) -> str:
    found = [field for field in ([given.lower()] if given else LABEL_FIELDS) if field in cloud]
    if not found or np.ndim(cloud[found[0]]) != 1:
        raise ValueError(
            f"{name} has no {given or 'field of labels'}; it has: {fields_listed(cloud)}. "
            "--label-field names one, and --columns those of a file that does not"
        )
    return found[0]


def count_values(field: np.ndarray) -> Counter[Value]:
    counts: Counter[Value] = Counter()
    for rows in chunks(len(field)):
        values, numbers = np.unique(field[rows], return_counts=True)
        for value, number in zip(values.tolist(), numbers.tolist()):
            counts[_value(value)] += number
        if len(counts) > 16 * _MOST_CLASSES:
            break
    del counts[""]
    return counts


def classes_found(counts: Counter[Value], field: str) -> dict[str, list[Value]]:
    if not 2 <= len(counts) <= _MOST_CLASSES:
        raise ValueError(
            f"training needs from 2 to {_MOST_CLASSES} classes, but the values of {field} are: "
            f"{counts_listed(counts)}"
        )
    return {str(value): [value] for value in sorted(counts, key=lambda v: (isinstance(v, str), v))}


def counts_listed(counts: Counter[Value]) -> str:
    shown = [f"{value} ({count:,})" for value, count in counts.most_common(20)]
    return ", ".join(shown + ["..."] * (len(counts) > 20)) or "none"


def read_cloud(path: Path, fields: Collection[str], options: Mapping[str, Any]) -> PointCloud:
    """Of a LAS file, which may be very large, only what could be these fields."""
    if path.suffix.lower() not in (".las", ".laz") or options["columns"]:
        return read_points(path, **options)
    spellings = {*fields, *(f"scalar_{name}" for name in fields)}
    return read_las_fields(
        path, spellings | {*INTENSITY_FIELDS} if "intensity" in fields else spellings
    )


def files_of(folder: Path, split: str | None) -> tuple[list[Path], bool]:
    """A split's files, and whether it is only a region of each."""
    if folder.is_file():
        return [folder], split in ("train", "val")
    own = {name: folder / name for name in ("train", "val") if (folder / name).is_dir()}
    if "val" in own and split in ("val", None):
        return _point_files([own["val"]]), False
    if "val" in own and split == "train":
        files = _point_files([own.get("train", folder)])
        return [path for path in files if not path.is_relative_to(own["val"])], False
    files = _point_files(list(own.values()) if "train" in own else [folder])
    if split not in ("train", "val") or len(files) < _HELD_OUT_EVERY:
        return files, split in ("train", "val")
    held_out = files[_HELD_OUT_EVERY - 1 :: _HELD_OUT_EVERY]
    return held_out if split == "val" else sorted(set(files) - set(held_out)), False


def _point_files(folders: list[Path]) -> list[Path]:
    found = [path for folder in folders for path in files_below(folder, POINT_SUFFIXES)]
    found = [path for path in found if not _is_set_apart(path, folders[0])]
    notes = [p for p in found if p.stem.lower() in ("readme", "license", "licence", "classes")]
    for path in notes:
        warn(f"{path} is taken for a note, and left out")
    if len(notes) == len(found):
        raise FileNotFoundError(f"there are no point files in {folders[0]}")
    return [path for path in found if path not in notes]


def _is_set_apart(path: Path, folder: Path) -> bool:
    """A test set, or a prediction in a run's folder that lies among the data."""
    predicted = path.stem.endswith(("-labelled", "-labels"))
    return path.is_relative_to(folder / "test") or (
        predicted and path.with_name("checkpoint.pt").exists()
    )


class PointFiles(Dataset[LabelledCloud]):
    def __init__(
        self,
        folder: Path,
        split: str | None,
        label_field: str,
        classes: Mapping[str, Sequence[Value]],
        features: Sequence[str],
        options: Mapping[str, Mapping[str, Any]],  # those of `read_points`, by suffix
    ) -> None:
        self.paths, by_region = files_of(folder, split)
        self.region = split if by_region else None
        self._field, self._features, self._options = label_field, features, options
        self._numbers = {v: number for number, own in enumerate(classes.values()) for v in own}

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> LabelledCloud:
        path = self.paths[index]
        cloud = read_cloud(path, (*self._features, self._field), self._options[path.suffix.lower()])
        check_has_points(cloud.xyz.numpy(), str(path))
        field = np.asarray(cloud[label_field_of(cloud, self._field, path)])
        labels = np.empty(len(field), np.int16)
        for rows in chunks(len(field)):
            values, places = np.unique(field[rows], return_inverse=True)
            labels[rows] = np.array([self._numbers.get(_value(v), -1) for v in values.tolist()])[
                places
            ]
        if labels.max() < 0:
            found = counts_listed(count_values(field))
            warn(f"no point of {path} has one of the classes. Its {self._field} has: {found}")
        if self.region:
            labels[_held_out(cloud.xyz.numpy(), labels) == (self.region == "train")] = LEFT_OUT
        return LabelledCloud(cloud, labels, str(path))


def _held_out(xyz: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """A strip with a fifth of the points, on the side where that best splits every class."""
    step = max(len(xyz) // 200_000, 1)
    some, own = xyz[::step], labels[::step]
    usable = np.isfinite(some).all(1)
    some, own = some[usable], own[usable] + 1
    totals = np.bincount(own)
    strips = []
    for axis, sign in ((0, 1), (0, -1), (1, 1), (1, -1)):
        edge = np.quantile(sign * some[:, axis], 1 - 1 / _HELD_OUT_EVERY)
        held = np.bincount(own[sign * some[:, axis] > edge], minlength=len(totals))
        shares = (held / totals.clip(1))[1:][totals[1:] > 0].clip(1e-3, 1 - 1e-6)
        odds = shares / (1 - shares) * (_HELD_OUT_EVERY - 1)
        strips.append((np.abs(np.log(odds)).sum(), axis, sign, sign * edge))
    _, axis, sign, edge = min(strips)
    return xyz[:, axis] > edge if sign > 0 else xyz[:, axis] < edge


def write_labelled(
    source: Path,
    out: Path,
    field: str,
    values: Sequence[Value],
    labels: np.ndarray,
    options: Mapping[str, Any],
) -> Path:
    """Writes a copy with each class's value in `field`. A point of class -1 keeps its old one."""
    suffix = source.suffix if source.suffix.lower() in POINT_SUFFIXES else ".ply"
    target, table = out / f"{source.stem}-labelled{suffix}", np.array(values)
    if table.dtype.kind == "i" and 0 <= table.min() <= table.max() < 256:
        table = table.astype(np.uint8)
    is_las = suffix.lower() in (".las", ".laz")
    if is_las and replace_las_field(source, target, field, table[labels]):
        return target
    cloud = read_points(source, **options)
    if table.dtype.kind == "U" and suffix.lower() in (
        ".las",
        ".laz",
        ".ply",
        ".pcd",
        ".bin",
        ".npy",
    ):
        table = np.arange(len(table))
        warn(f"{suffix} holds no words, so {target} gets each class's number")
    new = table[labels]
    old = np.asarray(cloud[field]) if field in cloud else np.full(len(new), -1, np.int32)
    if old.dtype.kind == "U" or new.dtype.kind == "U":
        old, new = old.astype(str), new.astype(str)
    elif np.array_equal(table.astype(old.dtype), table):
        new = new.astype(old.dtype)
    write_points(target, cloud, {field: np.where(labels < 0, old, new)})
    return target
