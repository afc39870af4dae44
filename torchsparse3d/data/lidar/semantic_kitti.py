"""The SemanticKITTI data set (Behley et al., 2019)."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from ..._checks import INTEGERS, as_int, check_tensor, require_all
from ..._warn import warn
from .._folders import NEARLY_NONE, Names, check_links, files_in, listing
from ._scan import ScanColumns, ScanReader

# The benchmark's 19 classes, each with the ids that the files use for it.
RAW_IDS = {
    "car": (10, 252),
    "bicycle": (11,),
    "motorcycle": (15,),
    "truck": (18, 258),
    "other-vehicle": (20, 13, 16, 256, 257, 259),
    "person": (30, 254),
    "bicyclist": (31, 253),
    "motorcyclist": (32, 255),
    "road": (40, 60),
    "parking": (44,),
    "sidewalk": (48,),
    "other-ground": (49,),
    "building": (50,),
    "fence": (51,),
    "vegetation": (70,),
    "trunk": (71,),
    "terrain": (72,),
    "pole": (80,),
    "traffic-sign": (81,),
}
_IGNORED_IDS = (0, 1, 52, 99)
_UNKNOWN = -2
_TEST_SEQUENCES = tuple(map(str, range(11, 22)))


def _label_table(label_map: Mapping[str, Sequence[int]] | None) -> np.ndarray:
    table = np.full(2**16, -1 if label_map else _UNKNOWN, np.int16)
    table[list(_IGNORED_IDS)] = -1
    for label, (name, ids) in enumerate((label_map or RAW_IDS).items()):
        for raw in ids:
            if table[as_int(f"an id of {name}", raw, 0, 2**16 - 1)] >= 0:
                raise ValueError(f"label_map has the id {raw} twice")
            table[raw] = label
    return table


class SemanticScan(NamedTuple):
    points: Tensor  # float32 [P, 4]: x, y, z, remission, and any more of `columns`
    labels: Tensor  # int64 [P], into `SemanticKitti.label_names`; -1 is unlabelled


class SemanticKitti(Dataset[SemanticScan]):
    """The scans of `sequences/NN/velodyne`, with the labels of `sequences/NN/labels`.

    In a sequence without a `labels` folder every point is unlabelled. `paths` has the scans' files.

    Args:
        root: `sequences`, or a folder that holds it.
        sequences: names or numbers; by default, all that have labels.
        columns: the number of the scans' float32 columns or their names, as for `read_points`.
        label_map: each class's name and ids, in place of the benchmark's. Other ids are unlabelled.
    """

    label_names = tuple(RAW_IDS)

    def __init__(
        self,
        root: str | os.PathLike[str],
        sequences: Iterable[str | int] | None = None,
        *,
        columns: ScanColumns = None,
        label_map: Mapping[str, Sequence[int]] | None = None,
    ) -> None:
        self.label_map = dict(label_map or RAW_IDS)
        self.label_names, self._label_of = tuple(self.label_map), _label_table(label_map)
        folders = (Path(root) / "dataset" / "sequences", Path(root) / "sequences", Path(root))
        folder = next((f for f in folders if any(f.glob("*/velodyne"))), None)
        if folder is None:
            raise FileNotFoundError(f"{root} has no folder sequences/NN/velodyne")
        if sequences is None:
            for own in (folder, *(scans.parent for scans in folder.glob("*/velodyne"))):
                check_links(own)
            sequences = sorted(path.parent.name for path in folder.glob("*/labels"))
            if not sequences:
                raise FileNotFoundError(f"no sequence in {folder} has a labels folder")
        elif isinstance(sequences, str | int):
            sequences = [sequences]
        present = sorted(path.parent.name for path in folder.glob("*/velodyne"))
        self.sequences = tuple(Names(present).spelled(str(name), 2) for name in sequences)
        if not self.sequences:
            warn("sequences names none, so the data set is empty")
        self.paths: list[Path] = []
        self._reader, self._warned_of_labels = ScanReader(columns), False
        for name in self.sequences:
            scans = files_in(folder / name / "velodyne", (".bin",))
            if not scans:
                raise FileNotFoundError(
                    f"{folder} has no scans of sequence {name}; it has {', '.join(present)}"
                )
            if name not in _TEST_SEQUENCES and not (folder / name / "labels").is_dir():
                warn(f"there is no {folder / name / 'labels'}, so no point there has a label")
            self.paths += scans

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> SemanticScan:
        points = self._reader.read(self.paths[index])
        path = _label_file(self.paths[index], len(points))
        if path is None:
            return SemanticScan(points, torch.full((len(points),), -1))
        raw = np.fromfile(path, "<u4") & 0xFFFF  # the high half is the instance
        labels = self._label_of[raw]
        if (labels == _UNKNOWN).any():
            raise ValueError(
                f"{path} has {raw[labels.argmin()]}, which is no SemanticKITTI class id. "
                f"The ids found are: {listing(raw.tolist())}"
            )
        if (labels >= 0).sum() < NEARLY_NONE * len(labels) and not self._warned_of_labels:
            self._warned_of_labels = True
            warn(
                f"{path} labels nearly no point with a class. "
                f"The ids found are: {listing(raw.tolist())}"
            )
        return SemanticScan(points, torch.from_numpy(labels).long())

    def write_prediction(self, folder: str | os.PathLike[str], index: int, labels: Tensor) -> Path:
        """Writes a scan's labels to `folder/sequences/NN/predictions`, as the benchmark takes them.

        Args:
            labels: `[P]`, into `label_names`. Each class is written as its first id, and -1 as 0.

        Returns:
            The file's path.
        """
        scan, last = self.paths[index], len(self.label_names) - 1
        check_tensor("labels", labels, (self._reader.count(scan),), INTEGERS)
        labels = labels.cpu().long()
        require_all("labels", labels, (labels >= -1) & (labels <= last), f"from -1 to {last}")
        ids = np.array([*(own[0] for own in self.label_map.values()), 0], "<u4")
        path = Path(folder, "sequences", scan.parent.parent.name, "predictions", scan.name)
        path.parent.mkdir(parents=True, exist_ok=True)
        ids[labels.numpy()].tofile(path.with_suffix(".label"))
        return path.with_suffix(".label")

    def _check_files(self) -> None:
        """Raises what reading would, as far as the files' sizes tell."""
        for index, scan in enumerate(self.paths):
            try:
                _label_file(scan, self._reader.count(scan))
            except ValueError:
                self[index]  # the scan itself may be at fault


def _label_file(scan: Path, points: int) -> Path | None:
    path = scan.parent.parent / "labels" / f"{scan.stem}.label"
    if not path.parent.is_dir():
        return None
    if (size := path.stat().st_size) != 4 * points:
        width, rest = divmod(scan.stat().st_size, size or 1)
        hint = f"; if the scan has {width} columns, pass columns={width}"
        raise ValueError(
            f"{path} must have 4 bytes for each of its scan's {points} points, but has {size}"
            + hint * (size > 0 and not rest and width >= 3)
        )
    return path
