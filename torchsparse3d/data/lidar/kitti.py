"""The KITTI object detection data set (Geiger, Lenz and Urtasun, 2012)."""

import math
import operator
import os
import struct
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from ..._checks import as_int
from ..._optional import require
from ..._warn import warn
from .._folders import NEARLY_NONE, Names, files_in, listing, read_split
from ..kitti_labels import KITTI_NAMES, read_true_labels
from ._scan import ScanColumns, ScanReader
from .calibration import KittiCalibration, lidar_boxes

CLASS_NAMES = ("Car", "Pedestrian", "Cyclist")
_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"


class KittiFrame(NamedTuple):
    points: Tensor  # float32 [P, 4]: x, y, z, reflectance, and any more of `columns`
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
        columns: the number of the scans' float32 columns or their names, as for `read_points`.
        image_size: (width, height), in place of that of the images in `image_2`.

    Images are optional: only their size is read, and without any it is 1242 x 375. `frame_ids`
    and `label_dir` are what `kitti_ap` takes. Without that folder, frames have no boxes.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        split: str | Iterable[str | int] | None = "train",
        *,
        class_names: Sequence[str] = CLASS_NAMES,
        camera_view: bool = True,
        columns: ScanColumns = None,
        image_size: Sequence[int] | None = None,
    ) -> None:
        if not isinstance(split, Iterable | None):
            raise TypeError(f"split must be a name like 'val', or frame ids, got {split!r}")
        self.class_names, self.camera_view = checked_names(class_names), camera_view
        self._reader, self._image_size = ScanReader(columns), image_size
        testing = isinstance(split, str) and split == "test"
        self._folder = Path(root) / ("testing" if testing else "training")
        self.label_dir = self._folder / "label_2"
        self._scans = {path.stem: path for path in files_in(self._folder / "velodyne", (".bin",))}
        if not self._scans:
            raise FileNotFoundError(f"there are no .bin scans in {self._folder / 'velodyne'}")
        self._images = {p.stem: p for p in files_in(self._folder / "image_2", _IMAGE_SUFFIXES)}
        names = Names(self._scans)
        if isinstance(split, str):
            self.frame_ids = read_split(Path(root) / "ImageSets" / f"{split}.txt", names)
        elif split is None:
            self.frame_ids = sorted(self._scans)
        else:
            given = (i if isinstance(i, str) else str(as_int("split", i, 0)) for i in split)
            self.frame_ids = list(map(names.spelled, given))
        if missing := [name for name in self.frame_ids if name not in names]:
            raise FileNotFoundError(
                f"{self._folder / 'velodyne'} lacks {len(missing)} of the split's scans, "
                f"such as {missing[0]}.bin"
            )
        self._warned_of_view = False
        if not self.frame_ids:
            warn("split names no frame, so the data set is empty")
        elif self.label_dir.is_dir():
            self._warn_of_missing_classes()
        elif not testing:
            warn(f"there is no {self.label_dir}, so no frame has a box")

    def __len__(self) -> int:
        return len(self.frame_ids)

    def __getitem__(self, index: int) -> KittiFrame:
        name = self.frame_ids[operator.index(index)]
        calibration = self._calibration(name)
        points = self._reader.read(self._scans[name])
        if self.camera_view:
            points = self._seen(points, calibration, name)
        return KittiFrame(points, *self._objects(name, calibration), name, calibration)

    def _check_files(self) -> None:
        """Raises what reading would, as far as that is known without reading the scans."""
        for name in self.frame_ids:
            self._objects(name, self._calibration(name))
            self._reader.count(self._scans[name])

    def _classes_found(self) -> str:
        paths = (self.label_dir / f"{name}.txt" for name in self.frame_ids)
        return listing(name for path in paths for name in read_true_labels(path).names.tolist())

    def _calibration(self, name: str) -> KittiCalibration:
        size = self._image_size
        if size is None and self._images:
            size = _size_of_image(self._images.get(name) or next(iter(self._images.values())))
        return KittiCalibration.read(self._folder / "calib" / f"{name}.txt", size)

    def _seen(self, points: Tensor, calibration: KittiCalibration, name: str) -> Tensor:
        seen = points[calibration.in_view(points)]
        if len(seen) < NEARLY_NONE * len(points) and not self._warned_of_view:
            self._warned_of_view = True
            width, height = calibration.image_size
            warn(
                f"only {len(seen):,} of the {len(points):,} points of {self._scans[name]} are in "
                f"the camera's view of {width} x {height} pixels. Check the calibration and "
                "image_size=, or pass camera_view=False"
            )
        return seen

    def _warn_of_missing_classes(self) -> None:
        """Reads labels until each class has been seen, which on KITTI takes a few files."""
        wanted = {name.lower() for name in self.class_names}
        missing, found = set(wanted), []
        for name in self.frame_ids:
            try:
                names = read_true_labels(self.label_dir / f"{name}.txt").names.tolist()
            except (ValueError, OSError):
                return  # reading that frame raises it
            found += names
            missing -= {name.lower() for name in names}
            if not missing:
                return
        foreign = any(name not in KITTI_NAMES and name.lower() not in wanted for name in found)
        if foreign or missing == wanted:
            absent = " or ".join(name for name in self.class_names if name.lower() in missing)
            warn(
                f"no label of this split in {self.label_dir} is a {absent}. The classes found "
                f"are: {listing(found)}; class_names= chooses among them"
            )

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
        if (np.abs(labels.rotation_y[real]) > 2 * math.tau).any():
            warn(f"{self.label_dir} has rotations of over two turns: they must be in radians")
        numbers = {name.lower(): number for number, name in enumerate(self.class_names)}
        classes = [numbers.get(name.lower(), -1) for name in labels.names[real]]
        if self.class_names == CLASS_NAMES:
            for other in sorted(set(labels.names.tolist()) - set(KITTI_NAMES)):
                warn(f"{self.label_dir} has labels named {other}, which class_names= lacks")
        return lidar_boxes(labels, calibration)[real], torch.tensor(classes, dtype=torch.int64)


def checked_names(class_names: Sequence[str]) -> tuple[str, ...]:
    if isinstance(class_names, str):
        raise TypeError(f"class_names must be a sequence of names, got {class_names!r}")
    return tuple(class_names)


def _size_of_image(path: Path) -> tuple[int, ...]:
    with path.open("rb") as file:
        header = file.read(24)
    if len(header) == 24 and header.startswith(_PNG_SIGNATURE):  # KITTI's own need no package
        return struct.unpack(">II", header[16:])
    images = require("PIL.Image", f"Reading the size of {path}", "pillow")
    try:
        with images.open(path) as image:
            return image.size
    except OSError:
        raise ValueError(f"{path} is not a PNG image, nor one of another known format") from None
