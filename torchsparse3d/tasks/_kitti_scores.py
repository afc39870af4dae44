"""A detector's result files and AP by KITTI's rules, for frames that have a camera."""

import itertools
from collections.abc import Sequence
from pathlib import Path

from ..data import write_kitti_results
from ..data.lidar.kitti import CLASS_NAMES, KittiFrame
from ..metrics import kitti_ap
from ..models import Detections

STAGES = ("proposals", "refined")
_DIFFICULTIES = ("easy", "moderate", "hard")
_Table = dict[str, dict[str, dict[str, float]]]


def write_results(
    folder: Path, found: Detections, frames: Sequence[KittiFrame], class_names: Sequence[str]
) -> None:
    for index, frame in enumerate(frames):
        boxes, scores, classes, _ = found.select(found.batch == index)
        path = folder / f"{frame.frame_id}.txt"
        write_kitti_results(
            path, boxes, scores, classes, frame.calibration, class_names=class_names
        )


def score_results(
    folder: Path, label_dir: Path, ids: Sequence[str]
) -> tuple[dict[str, _Table], str]:
    """Each stage's AP, and a table of it."""
    stages = {stage: kitti_ap(label_dir, folder / stage, ids) for stage in STAGES}
    lines = [f"{'AP (R40)':22}{'3D easy / moderate / hard':>28}{'BEV easy / moderate / hard':>30}"]
    for name, (stage, ap) in itertools.product(CLASS_NAMES, stages.items()):
        solid, flat = (
            " / ".join(f"{ap[name][metric][level]:5.1f}" for level in _DIFFICULTIES)
            for metric in ("3d", "bev")
        )
        lines.append(f"{name:12}{stage:10}{solid:>28}{flat:>30}")
    return stages, "\n".join(lines)
