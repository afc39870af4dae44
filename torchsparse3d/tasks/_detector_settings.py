"""Chooses a detector's classes, features, anchors, range and voxels from its data."""

import math
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from ..data import BoxFolder, Kitti
from ..data.lidar._scan import ScanColumns
from ..data.lidar.kitti import CLASS_NAMES
from ..models.detector.two_stage import KITTI_RANGE
from ._clouds import (
    Features,
    feature_names,
    fitted_scaling,
    numbered_features,
)
from ._frames import anchors_of, boxes_of, check_frames, frame_of, range_of
from ._loading import (
    Items,
    sampled,
    source_of,
)
from ._task import Data, Settings

PRESET_SETTINGS: dict[str, Settings] = {
    "full": {
        "point_range": KITTI_RANGE,
        "voxel_size": (0.05, 0.05, 0.1),
        "proposals": 100,
        "width": 1.0,
    },
    "small": {
        "point_range": (0, -12.8, -2.6, 32, 12.8, 1),
        "voxel_size": (0.1, 0.1, 0.15),
        "proposals": 32,
        "width": 0.5,
    },
}
_GRIDS = {"full": (1600, 40), "small": (640, 24)}  # the side of the largest square grid, and z


def settings_for(
    data: Data,
    own: Settings,
    classes: Sequence[str] | None,
    features: Sequence[str] | None,
    columns: ScanColumns,
    decimal: str | None,
    train_split: str | None,
) -> Settings:
    """The settings `own`, with all that they lack."""
    names = None if features is None else feature_names(features)
    if isinstance(data, str | os.PathLike) and is_kitti(Path(data)):
        options: Settings = {"class_names": classes or CLASS_NAMES, "columns": columns}
        listed = train_split or Path(data, "ImageSets", "train.txt").is_file()
        data = Kitti(data, train_split or "train" if listed else None, **options)
        own["reading"] = (".bin", columns)
        found = data._reader.settle_features(data._scans[data.frame_ids[0]])
        if names not in (None, found):
            raise ValueError(f"the features of these KITTI scans are {found}, got {names}")
        names = found
    elif isinstance(data, str | os.PathLike):
        options = {"class_names": classes, "columns": columns, "decimal": decimal}
        data = BoxFolder(data, train_split or "train", features=names, **options)
        own["reading"] = (
            "".join(p.suffix.lower() for p in data.paths[:1]),
            data.columns,
            decimal,
        )
    if len(data) == 0:
        raise ValueError("there is no training data")
    scans = [frame_of(item).points for item in sampled(data, 16)]
    if names is None:
        usual = numbered_features(scans[0].shape[1] - 3)
        names = feature_names(getattr(source_of(data), "features", usual))
    samples = list(map(Features(names, None).columns, scans))
    own = fitted_scaling(names, samples) | own
    classes = classes or getattr(source_of(data), "class_names", None)
    if not isinstance(data, Kitti) or data.class_names != CLASS_NAMES:
        own = _fitted_geometry(data, classes, own)
    return {"classes": classes, "features": names, **own}


def is_kitti(folder: Path) -> bool:
    if (folder / "points").is_dir():
        return False
    if not any((folder / part).is_dir() for part in ("training", "testing")):
        raise FileNotFoundError(f"{folder} has neither points and labels, nor KITTI's training")
    return True


def _fitted_geometry(data: Items, names: Sequence[str] | None, given: Settings) -> Settings:
    """`given`, with the anchors, range, voxels and proposals that it lacks."""
    frames = [(b[c >= 0], c[c >= 0]) for b, c in boxes_of(data, 200)]
    boxes, classes = map(torch.cat, zip(*frames))
    if len(boxes) == 0:
        check_frames(data, names or (), KITTI_RANGE)
        raise ValueError("the first frames have too few boxes to choose anchors and a range from")
    names = names or [str(number) for number in range(int(classes.max()) + 1)]
    usual, (side, layers) = PRESET_SETTINGS[given["preset"]], _GRIDS[given["preset"]]
    bounds = given.get("point_range") or range_of(boxes)
    extents = np.subtract(bounds[3:], bounds[:3])
    anchors = anchors_of(boxes, classes, len(names))
    # The preset's voxels suit pedestrians. Smaller things get smaller ones, as the grid allows.
    wanted = usual["voxel_size"][0] * min(min(min(own[1:3]) for own in anchors) / 0.5, 1)
    across = float(f"{max(wanted, math.sqrt(abs(extents[:2].prod())) / side):.2g}")
    crowd = int(np.quantile([len(own) for own, _ in frames], 0.95))
    return {
        "classes": names,
        "anchors": anchors,
        "point_range": bounds,
        "voxel_size": (across, across, math.ceil(1000 * extents[2] / layers - 1e-6) / 1000),
        "proposals": min(max(usual["proposals"], 2 * crowd), 1000),
        **given,
    }
