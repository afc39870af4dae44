"""KITTI average precision, by the rules of the benchmark's development kit.

All frames are handled at once: objects are rows of one table, and only the pairs of a label and a
detection that overlap are kept.
"""

import math
import os
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from .._warn import warn
from ..data._folders import listing
from ..data.kitti_labels import KITTI_NAMES, KittiLabels, read_kitti_labels, read_true_labels
from ..nn import functional as F
from ._pairs import pairs_within_frames

__all__ = ["kitti_ap"]

_SLOTS = 41
_UNKNOWN_ALPHA = -10


class _Class(NamedTuple):
    neighbour: str  # a class so similar that its labels count neither way
    overlap: float
    loose_overlap: float


class _Level(NamedTuple):
    height: float
    occlusion: int
    truncation: float


_CLASSES = {
    "Car": _Class("Van", 0.7, 0.5),
    "Pedestrian": _Class("Person_sitting", 0.5, 0.25),
    "Cyclist": _Class("", 0.5, 0.25),
}
_LEVELS = {"easy": _Level(40, 0, 0.15), "moderate": _Level(25, 1, 0.3), "hard": _Level(25, 2, 0.5)}
_LEAST_OVERLAP = min(rules.loose_overlap for rules in _CLASSES.values())


def kitti_ap(
    label_dir: str | os.PathLike[str],
    result_dir: str | os.PathLike[str],
    frame_ids: Iterable[str],
    *,
    recall_points: int = 40,
    loose: bool = False,
) -> dict[str, dict[str, dict[str, float]]]:
    """Scores the result files `<id>.txt` against the label files of the same names.

    Args:
        frame_ids: ids like `"000123"`. A frame without detections needs an empty result file.
        recall_points: 40, or 11 as in papers from before 2020.
        loose: in BEV and 3D, ask for an IoU above 0.5 (Car) and 0.25 instead of 0.7 and 0.5.

    Returns:
        `ap[class][metric][difficulty]` in percent, for the classes `"Car"`, `"Pedestrian"` and
        `"Cyclist"`, the metrics `"2d"`, `"bev"`, `"3d"` and `"aos"`, and the difficulties `"easy"`,
        `"moderate"` and `"hard"`. As on the benchmark, 100 takes at least 41 objects. `"aos"` is
        NaN if a detection's alpha is -10, which stands for unknown.
    """
    if recall_points not in (11, 40):
        raise ValueError(f"recall_points must be 40 or 11, got {recall_points!r}")
    ids = _checked_ids(frame_ids)
    labels, found = _read(label_dir, ids, "label"), _read(result_dir, ids, "result")
    _warn_of_unscored(labels.fields, found.fields, label_dir, result_dir)
    overlaps, dont_care = _overlaps(labels, found)
    slots = slice(1, None) if recall_points == 40 else slice(None, None, 4)
    has_alpha = not (found.fields.alpha == _UNKNOWN_ALPHA).any()

    ap: dict[str, dict[str, dict[str, float]]] = {}
    for name, rules in _CLASSES.items():
        table = ap[name] = {metric: {} for metric in (*overlaps, "aos")}
        for difficulty, level in _LEVELS.items():
            roles = _roles(labels.fields, found.fields, name, level)
            for metric, pairs in overlaps.items():
                flat = metric == "2d"
                least = rules.loose_overlap if loose and not flat else rules.overlap
                excused = flat & (dont_care > least)
                precision, similarity = _curves(labels, found, pairs, least, roles, excused)
                table[metric][difficulty] = 100 * float(precision[slots].mean())
                if flat:
                    aos = 100 * float(similarity[slots].mean())
                    table["aos"][difficulty] = aos if has_alpha else math.nan
    return ap


class _Objects(NamedTuple):
    """The lines of many files, in order."""

    fields: KittiLabels
    scores: np.ndarray
    frames: np.ndarray


def _checked_ids(frame_ids: Iterable[str]) -> list[str]:
    if isinstance(frame_ids, str) or not isinstance(frame_ids, Iterable):
        raise TypeError(f"frame_ids must be a list of ids like '000123', got {frame_ids!r}")
    ids = list(frame_ids)
    if not ids:
        raise ValueError("frame_ids must name at least one frame, got none")
    for position, frame_id in enumerate(ids):
        if not isinstance(frame_id, str):
            raise TypeError(f"frame_ids[{position}] must be text like '000123', got {frame_id!r}")
    frame_id, count = Counter(ids).most_common(1)[0]
    if count > 1:
        raise ValueError(f"frame_ids must differ, but {frame_id!r} comes {count} times")
    return ids


def _read(folder: str | os.PathLike[str], ids: list[str], kind: str) -> _Objects:
    files = []
    for frame_id in ids:
        path = Path(folder) / f"{frame_id}.txt"
        try:
            file = read_kitti_labels(path) if kind == "result" else read_true_labels(path)
        except FileNotFoundError:
            raise FileNotFoundError(
                f"frame {frame_id!r} has no {kind} file {path} (an empty file means no objects)"
            ) from None
        if file.scores is None:
            if kind == "result" and len(file.names):
                raise ValueError(f"{path} has no scores: expected 16 fields a line, got 15")
            file = file._replace(scores=np.zeros(len(file.names)))
        files.append(file)
    columns = [np.concatenate(column) for column in zip(*files)]
    frames = np.repeat(np.arange(len(ids)), [len(file.names) for file in files])
    return _Objects(KittiLabels(*columns), columns[-1], frames)


def _warn_of_unscored(labels: KittiLabels, found: KittiLabels, *folders: object) -> None:
    """Names the causes of an AP of 0 that lie in the files and not in the detector."""
    roles = [_roles(labels, found, name, _LEVELS["hard"]) for name in _CLASSES]
    valid = ([own.valid_label for own in roles], [own.valid_detection for own in roles])
    for kind, fields, counted, folder in zip(("label", "result"), (labels, found), valid, folders):
        names = fields.names.tolist()
        if kind == "result" and not names:
            continue
        if set(names) - set(KITTI_NAMES) or not set(names) & set(_CLASSES):
            warn(
                f"kitti_ap scores only {', '.join(_CLASSES)}, and the classes of the {kind}s in "
                f"{folder} are: {listing(names)}"
            )
        elif (fields.image_boxes[:, 1] == fields.image_boxes[:, 3]).all():
            warn(
                f"no {kind} in {folder} has an image box. KITTI ignores objects under 25 pixels "
                f"high, in BEV and 3D too, so every AP is 0. write_kitti_{kind}s projects the boxes"
            )
        elif not np.any(counted):
            warn(
                f"no {kind} in {folder} counts, so every AP is 0. KITTI ignores objects under 25 "
                "pixels high, and labels with an occlusion over 2 or a truncation over 0.5"
            )


class _Pairs(NamedTuple):
    """Sorted by label, then by detection."""

    label: np.ndarray
    detection: np.ndarray
    overlap: np.ndarray

    def select(self, rows: np.ndarray) -> "_Pairs":
        return _Pairs(*(column[rows] for column in self))


def _overlaps(labels: _Objects, found: _Objects) -> tuple[dict[str, _Pairs], np.ndarray]:
    """Each metric's overlapping pairs, and each detection's largest share in a DontCare region."""
    parts: dict[str, list[_Pairs]] = {"2d": [], "bev": [], "3d": []}
    dont_care = np.zeros(len(found.frames))
    is_region = labels.fields.names == "DontCare"
    label_boxes, found_boxes = _upright_boxes(labels.fields), _upright_boxes(found.fields)
    for label, detection in pairs_within_frames(labels.frames, found.frames):
        a, b = labels.fields.image_boxes[label], found.fields.image_boxes[detection]
        sides = np.minimum(a[:, 2:], b[:, 2:]) - np.maximum(a[:, :2], b[:, :2])
        shared = sides.clip(0).prod(1)
        area_a, area_b = ((box[:, 2:] - box[:, :2]).prod(1) for box in (a, b))
        region = is_region[label]
        np.maximum.at(dont_care, detection[region], _ratio(shared, area_b)[region])
        solids = torch.from_numpy(label_boxes[label]), torch.from_numpy(found_boxes[detection])
        values = {
            "2d": _ratio(shared, area_a + area_b - shared),
            "bev": F.box_iou_bev(*solids, paired=True).numpy(),
            "3d": F.box_iou3d(*solids, paired=True).numpy(),
        }
        for metric, overlap in values.items():
            parts[metric].append(_Pairs(label, detection, overlap).select(overlap > _LEAST_OVERLAP))
    joined = {metric: _Pairs(*map(np.concatenate, zip(*part))) for metric, part in parts.items()}
    return joined, dont_care


def _upright_boxes(fields: KittiLabels) -> np.ndarray:
    """`[N, 7]`, on the camera's x, z and -y axes."""
    (x, y, z), (height, width, length) = fields.locations.T, fields.sizes.T
    return np.column_stack([x, z, height / 2 - y, length, width, height, -fields.rotation_y])


def _ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return np.divide(part, whole, out=np.zeros(part.shape), where=whole > 0)


class _Roles(NamedTuple):
    """Masks. An object that takes part but is not valid can be matched, and counts for nothing."""

    valid_label: np.ndarray
    label_takes_part: np.ndarray
    valid_detection: np.ndarray
    detection_takes_part: np.ndarray


def _roles(labels: KittiLabels, found: KittiLabels, name: str, level: _Level) -> _Roles:
    own = labels.names == name
    clear = (
        (labels.image_boxes[:, 3] - labels.image_boxes[:, 1] > level.height)
        & (labels.occlusion <= level.occlusion)
        & (labels.truncation <= level.truncation)
    )
    similar = labels.names == _CLASSES[name].neighbour
    small = abs(found.image_boxes[:, 3] - found.image_boxes[:, 1]) < level.height
    named = found.names == name
    return _Roles(own & clear, own | similar, named & ~small, named | small)


def _curves(
    labels: _Objects,
    found: _Objects,
    pairs: _Pairs,
    least_overlap: float,
    roles: _Roles,
    excused: np.ndarray,
) -> np.ndarray:
    """`[2, 41]`: the interpolated precision and orientation similarity at each recall."""
    pairs = pairs.select(
        (pairs.overlap > least_overlap)
        & roles.label_takes_part[pairs.label]
        & roles.detection_takes_part[pairs.detection]
    )
    scores, valid_detection = found.scores[pairs.detection], roles.valid_detection[pairs.detection]
    valid = valid_detection & roles.valid_label[pairs.label]
    by_score = _claims(pairs, labels.frames, scores, np.ones((len(scores), 1), bool))[:, 0]
    thresholds = _thresholds(scores[by_score & valid], int(roles.valid_label.sum()))

    preference = np.where(valid_detection, pairs.overlap, 0)
    claimed = _claims(pairs, labels.frames, preference, scores[:, None] >= thresholds)
    punishable = roles.valid_detection & ~excused
    suspects = np.sort(found.scores[punishable])
    false = len(suspects) - np.searchsorted(suspects, thresholds)
    false -= claimed[punishable[pairs.detection]].sum(0)
    true = claimed[valid].sum(0)
    error = labels.fields.alpha[pairs.label] - found.fields.alpha[pairs.detection]
    similarity = (claimed[valid] * (1 + np.cos(error[valid, None])) / 2).sum(0)

    curves = np.zeros((2, _SLOTS))
    curves[:, : len(thresholds)] = _ratio(np.stack([true, similarity]), true + false)
    return np.maximum.accumulate(curves[:, ::-1], axis=1)[:, ::-1]


def _claims(
    pairs: _Pairs, label_frames: np.ndarray, preference: np.ndarray, allowed: np.ndarray
) -> np.ndarray:
    """Lets each label in turn claim the free detection that it prefers, the first on ties.

    Each column of `allowed` `[pairs, T]` is a separate trial. The result marks the pairs made.
    Frames do not interact, so the nth labels of all frames take their turn together.
    """
    distinct, label = np.unique(pairs.label, return_inverse=True)
    frames = label_frames[distinct]
    turn = (np.arange(len(distinct)) - np.searchsorted(frames, frames))[label]
    order = np.lexsort((-preference, label, turn))
    detection = np.unique(pairs.detection, return_inverse=True)[1]
    claimed, taken = np.zeros_like(allowed), np.zeros_like(allowed)
    for rows in np.split(order, np.flatnonzero(np.diff(turn[order])) + 1) if len(order) else []:
        free = allowed[rows] & ~taken[detection[rows]]
        positions = np.where(free, np.arange(len(rows))[:, None], len(rows))
        best = np.minimum.reduceat(positions, np.flatnonzero(np.diff(label[rows], prepend=-1)))
        claimant, trial = np.nonzero(best < len(rows))
        chosen = rows[best[claimant, trial]]
        claimed[chosen, trial] = taken[detection[chosen], trial] = True
    return claimed


def _thresholds(scores: np.ndarray, label_count: int) -> np.ndarray:
    """The scores at which recall comes nearest to each fortieth."""
    kept, target = [], 0.0
    for rank, score in enumerate(sorted(scores.tolist(), reverse=True), 1):
        if rank == len(scores) or (rank + 1) / label_count - target >= target - rank / label_count:
            kept.append(score)
            target += 1 / (_SLOTS - 1)
    return np.array(kept)
