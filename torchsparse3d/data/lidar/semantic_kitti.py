"""The SemanticKITTI data set (Behley et al., 2019)."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from ._scan import read_scan

# The benchmark's 19 classes, each with the ids that the files use for it.
_RAW_IDS = {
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


def _label_table() -> np.ndarray:
    table = np.full(2**16, _UNKNOWN, np.int8)
    table[list(_IGNORED_IDS)] = -1
    for label, ids in enumerate(_RAW_IDS.values()):
        table[list(ids)] = label
    return table


_LABEL_OF = _label_table()


class SemanticScan(NamedTuple):
    points: Tensor  # float32 [P, 4]: x, y, z, remission
    labels: Tensor  # int64 [P], into `SemanticKitti.label_names`; -1 is unlabelled


class SemanticKitti(Dataset[SemanticScan]):
    """The scans of `sequences/NN/velodyne`, with the labels of `sequences/NN/labels`.

    `root` is `sequences` or a folder that holds it. `sequences` are names or numbers; by default,
    all that have labels. In a sequence without a `labels` folder every point is unlabelled.
    `paths` has the scans' files.
    """

    label_names = tuple(_RAW_IDS)

    def __init__(
        self, root: str | os.PathLike[str], sequences: Iterable[str | int] | None = None
    ) -> None:
        folders = (Path(root) / "dataset" / "sequences", Path(root) / "sequences", Path(root))
        folder = next((f for f in folders if any(f.glob("*/velodyne"))), None)
        if folder is None:
            raise FileNotFoundError(f"{root} has no folder sequences/NN/velodyne")
        if sequences is None:
            sequences = sorted(path.parent.name for path in folder.glob("*/labels"))
            if not sequences:
                raise FileNotFoundError(f"no sequence in {folder} has a labels folder")
        elif isinstance(sequences, str | int):
            sequences = [sequences]
        self.sequences = tuple(str(name).zfill(2) for name in sequences)
        self.paths: list[Path] = []
        for name in self.sequences:
            scans = sorted((folder / name / "velodyne").glob("[!.]*.bin"))
            if not scans:
                present = ", ".join(sorted(p.parent.name for p in folder.glob("*/velodyne")))
                raise FileNotFoundError(
                    f"{folder} has no scans of sequence {name}; it has {present}"
                )
            self.paths += scans

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> SemanticScan:
        scan = self.paths[index]
        points = read_scan(scan)
        path = scan.parent.parent / "labels" / f"{scan.stem}.label"
        if not path.parent.is_dir():
            return SemanticScan(points, torch.full((len(points),), -1))
        if path.stat().st_size != 4 * len(points):
            raise ValueError(
                f"{path} must have 4 bytes for each of its scan's {len(points)} points, "
                f"but has {path.stat().st_size}"
            )
        raw = np.fromfile(path, "<u4") & 0xFFFF  # the high half is the instance
        labels = _LABEL_OF[raw]
        if (labels == _UNKNOWN).any():
            raise ValueError(
                f"{path} has {raw[labels.argmin()]}, which is no SemanticKITTI class id"
            )
        return SemanticScan(points, torch.from_numpy(labels).long())
