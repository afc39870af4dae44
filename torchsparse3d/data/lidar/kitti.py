"""The KITTI object detection data set (Geiger, Lenz and Urtasun, 2012)."""

import operator
import os
import re
import struct
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from ..._checks import as_int
from ..kitti_labels import read_true_labels, text_lines
from ._scan import read_scan
from .calibration import USUAL_IMAGE_SIZE, KittiCalibration, lidar_boxes

CLASS_NAMES = ("Car", "Pedestrian", "Cyclist")
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"


class KittiFrame(NamedTuple):
    points: Tensor  # float32 [P, 4]: x, y, z, reflectance
    boxes: Tensor  # float32 [M, 7] in the LiDAR frame: every label but DontCare
    classes: Tensor  # int64 [M], into `class_names`; -1 for any other class
    frame_id: str
    calibration: KittiCalibration


class Kitti(Dataset[KittiFrame]):
    """The frames of `training/{velodyne,calib,label_2}`, or of `testing/` for the split "test".

    Args:
        root: the folder that holds `training` and `ImageSets`.
        split: the name of a list in `ImageSets`, or the frame ids themselves. None is every scan.
        class_names: the classes to number.
        camera_view: keeps only the points that the camera sees; nothing else is labelled.

    Images are optional: only their size is read, and without them it is 1242 x 375. `frame_ids`
    and `label_dir` are what `kitti_ap` takes. Without that folder, frames have no boxes.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        split: str | Iterable[str | int] | None = "train",
        *,
        class_names: Sequence[str] = CLASS_NAMES,
        camera_view: bool = True,
    ) -> None:
        if not isinstance(split, Iterable | None):
            raise TypeError(f"split must be a name like 'val', or frame ids, got {split!r}")
        self.class_names, self.camera_view = checked_names(class_names), camera_view
        self._folder = Path(root) / (
            "testing" if isinstance(split, str) and split == "test" else "training"
        )
        self.label_dir = self._folder / "label_2"
        scans = {path.stem for path in self._folder.glob("velodyne/[!.]*.bin")}
        if not scans:
            raise FileNotFoundError(f"there are no scans in {self._folder / 'velodyne'}")
        if isinstance(split, str):
            self.frame_ids = read_split(Path(root) / "ImageSets" / f"{split}.txt")
        else:
            self.frame_ids = sorted(scans) if split is None else list(map(_frame_id, split))
        if missing := [name for name in self.frame_ids if name not in scans]:
            raise FileNotFoundError(
                f"{self._folder / 'velodyne'} lacks {len(missing)} of the split's scans, "
                f"such as {missing[0]}.bin"
            )

    def __len__(self) -> int:
        return len(self.frame_ids)

    def __getitem__(self, index: int) -> KittiFrame:
        name = self.frame_ids[operator.index(index)]
        size = _image_size(self._folder / "image_2" / f"{name}.png")
        calibration = KittiCalibration.read(self._folder / "calib" / f"{name}.txt", size)
        points = read_scan(self._folder / "velodyne" / f"{name}.bin")
        if self.camera_view:
            points = points[calibration.in_view(points)]
        return KittiFrame(points, *self._objects(name, calibration), name, calibration)

    def _objects(self, name: str, calibration: KittiCalibration) -> tuple[Tensor, Tensor]:
        if not self.label_dir.is_dir():
            return torch.zeros(0, 7), torch.zeros(0, dtype=torch.int64)
        path = self.label_dir / f"{name}.txt"
        labels = read_true_labels(path)
        real = labels.names != "DontCare"
        for row in np.flatnonzero(real & (labels.sizes <= 0).any(1))[:1]:
            raise ValueError(
                f"{path}, label {row + 1}: sizes must be positive, got {labels.sizes[row].tolist()}"
            )
        numbers = {name.lower(): number for number, name in enumerate(self.class_names)}
        classes = [numbers.get(name.lower(), -1) for name in labels.names[real]]
        return lidar_boxes(labels, calibration)[real], torch.tensor(classes, dtype=torch.int64)


def checked_names(class_names: Sequence[str]) -> tuple[str, ...]:
    if isinstance(class_names, str):
        raise TypeError(f"class_names must be a sequence of names, got {class_names!r}")
    return tuple(class_names)


def _frame_id(given: str | int) -> str:
    return (given if isinstance(given, str) else str(as_int("split", given, 0))).zfill(6)


def read_split(path: Path) -> list[str]:
    """One frame id a line. A spreadsheet's lost leading zeros are put back."""
    if not path.is_file():
        present = ", ".join(sorted(other.stem for other in path.parent.glob("*.txt"))) or "none"
        raise FileNotFoundError(f"there is no split {path}; that folder has: {present}")
    lines: dict[str, int] = {}
    for number, text in text_lines(path):
        match = re.fullmatch(r"([0-9]+)(\.(bin|txt|png))?", text.strip(",;\"' \t"))
        if match is None:
            raise ValueError(
                f"{path}, line {number}: expected a frame id like 000123, got {text!r}"
            )
        if (first := lines.setdefault(match[1].zfill(6), number)) != number:
            raise ValueError(f"{path}, line {number}: frame {match[1]} is on line {first} too")
    if not lines:
        raise ValueError(f"{path} lists no frames")
    return list(lines)


def _image_size(path: Path) -> tuple[int, ...]:
    if not path.exists():
        return USUAL_IMAGE_SIZE
    with path.open("rb") as file:
        header = file.read(24)
    if len(header) < 24 or not header.startswith(_PNG_SIGNATURE):
        raise ValueError(f"{path} is not a PNG image")
    return struct.unpack(">II", header[16:])
