"""Detection of objects as rotated boxes."""

import contextlib
import csv
import itertools
import math
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import pictures
from .._checks import Length3, as_lengths, check_choice
from ..data import BoxFolder, Kitti, ObjectBank, read_points
from ..data.lidar._scan import ScanColumns
from ..data.lidar.kitti import CLASS_NAMES
from ..metrics import average_precision
from ..models import BoxTargets, Detections, TwoStageDetector
from ..models.detector.two_stage import FEWEST_LAYERS, KITTI_ANCHORS
from ._clouds import (
    FARTHEST_MEDIAN,
    CloudLike,
    Features,
    Reading,
    Scaling,
    check_has_points,
    check_near_sensor,
    device_of,
)
from ._detector_settings import PRESET_SETTINGS, is_kitti, settings_for
from ._frames import Augmentation, check_frames, frame_of
from ._kitti_scores import STAGES, score_results, write_results
from ._loading import (
    Items,
    Mapped,
    batches,
    joined,
    progress_bar,
    to_device,
)
from ._run import Device, PathLike, Run, choose_device, say
from ._task import PRESETS, Data, Scores, Settings, Task, initialising, own_folder, without_none

_EPOCHS, _FEWEST_STEPS = 80, 1000
_MOST_PASTED_FRAMES = 50_000  # a larger data set has objects enough
_DRAWN_ABOVE = 0.3


class Batch(NamedTuple):
    points: Tensor  # [P, 3 + C], the frames one after another
    frame: Tensor  # [P], the frame that each point is from
    size: int
    targets: BoxTargets


class Detector(Task):
    """Finds objects in a scan that is in metres, with z up and the sensor at the origin.

    An item has `points` `[P, 3 + C]`, `boxes` `[M, 7]` and `classes` `[M]`, where -1 is background.
    The scores are `ap`, each class's `average_precision`, and their mean `map`; on KITTI also
    `kitti`, each stage's `kitti_ap`. The defaults suit KITTI; `from_data` chooses for other data.

    Args:
        classes: their names.
        preset: "full", or "small" for a CPU. It gives the other defaults.
        anchors, point_range, voxel_size, width, pooling, proposals: as for `TwoStageDetector`. A
            range that is too flat for it is extended upwards.
        features: the fields that follow x, y and z.
        scaling: for some features, an (offset, scale) that brings them to about unit size.
        rescale_above: `predict` takes larger intensities for 8 or 16 bits, and scales them to 1.
        reading: the training files' (suffix, columns, decimal), for later files of that suffix.
        seed: of the first weights.
    """

    _name, _held_out = "detect", "Held-out frames"
    _training_defaults: ClassVar = {
        "full": {"batch_size": 4, "lr": 3e-3},
        "small": {"batch_size": 2, "lr": 5e-3, "steps": 400},
    }
    network: TwoStageDetector

    def __init__(
        self,
        classes: Sequence[str] = CLASS_NAMES,
        *,
        preset: str = "full",
        anchors: Sequence[Sequence[float]] = KITTI_ANCHORS,
        point_range: Sequence[float] | None = None,
        voxel_size: Length3 | None = None,
        width: float | None = None,
        pooling: str = "aware",
        proposals: int | None = None,
        features: Sequence[str] = ("intensity",),
        scaling: Scaling | None = None,
        rescale_above: float | None = None,
        reading: Sequence[Any] = (),
        seed: int = 0,
    ) -> None:
        check_choice("preset", preset, PRESETS)
        if isinstance(classes, str) or len(classes) != len(anchors):
            raise ValueError(
                f"classes must have a name for each of {len(anchors)} anchors, got {classes!r}"
            )
        given = {"point_range": point_range, "voxel_size": voxel_size, "proposals": proposals}
        own = PRESET_SETTINGS[preset] | without_none({**given, "width": width, "pooling": pooling})
        sizes = np.ravel(own["voxel_size"]).tolist()
        own["voxel_size"] = as_lengths("voxel_size", sizes[0] if len(sizes) == 1 else sizes)
        if len(bounds := own["point_range"]) == 6 and bounds[2] < bounds[5]:
            top = round(bounds[2] + FEWEST_LAYERS * own["voxel_size"][2], 9)
            own["point_range"] = (*bounds[:5], max(bounds[5], top))
        super().__init__(
            **own,
            **{"classes": classes, "preset": preset, "anchors": anchors, "seed": seed},
            **{"features": features, "scaling": scaling, "rescale_above": rescale_above},
            reading=reading,
        )
        self._features, self._reading = (
            Features(features, scaling, rescale_above),
            Reading(*reading),
        )
        self.class_names, self.features = tuple(classes), self._features.names
        with initialising(seed):
            self.network = TwoStageDetector(3 + len(self.features), anchors=anchors, **own)
        self.anchors = self._settings["anchors"]
        self.point_range, self.voxel_size = self.network.point_range, self.network.voxel_size

    @classmethod
    def from_data(
        cls,
        data: Data,
        *,
        classes: Sequence[str] | None = None,
        features: Sequence[str] | None = None,
        columns: ScanColumns = None,
        decimal: str | None = None,
        train_split: str | None = None,
        device: Device | None = None,
        **settings: Any,
    ) -> "Detector":
        """An untrained detector whose classes, features, anchors, range and voxels suit the data.

        Args:
            data: a folder that `dataset` reads, or a data set. KITTI keeps its usual recipe.
            classes, features: names, to take only these.
            train_split: the list in `ImageSets` whose frames are looked at; by default "train".
            columns, decimal: as for `read_points`.
            device: by default a GPU if there is one.
            settings: the constructor's arguments, in place of those that would be chosen.
        """
        own = {"preset": "full", **without_none(settings)}
        check_choice("preset", own["preset"], PRESETS)
        task = cls(**settings_for(data, own, classes, features, columns, decimal, train_split))
        say(f"Classes: {', '.join(task.class_names)}")
        say(f"Columns: {', '.join(('x', 'y', 'z', *task.features))}")
        say(f"Range: {task.point_range}; voxel size: {task.voxel_size}")
        return task.to(choose_device(device))

    def dataset(
        self,
        folder: PathLike,
        split: str | None = None,
        *,
        train_split: str | None = None,
        val_split: str | None = None,
        columns: ScanColumns = None,
        decimal: str | None = None,
    ) -> Items:
        """The frames of a `BoxFolder` or of `Kitti`, with this detector's classes.

        Args:
            split: "train", "val" or "all". None is "val" if the folder has that list, else "all".
            train_split, val_split: the names of those two lists in `ImageSets`.
            columns, decimal: as for `read_points`.
        """
        lists = {"train": train_split or "train", "val": val_split or "val", "all": None}
        if split is None:
            listed = val_split or Path(folder, "ImageSets", "val.txt").is_file()
            split = "val" if listed else "all"
        name, own = lists.get(split, split), self._reading
        if is_kitti(Path(folder)):
            columns = own.options(".bin", columns, None)["columns"]
            return Kitti(folder, name, class_names=self.class_names, columns=columns)
        suffix = next((path.suffix for path in Path(folder).glob("points/[!.]*")), "")
        options = own.options(suffix, columns, decimal)
        frames = BoxFolder(folder, name, class_names=self.class_names, **options)
        if frames.features != self.features and len(frames):
            sample = read_points(
                frames.paths[0], columns=frames.columns, decimal=options["decimal"]
            )
            self._features.columns(sample, str(frames.paths[0]))
            fields = [field for field in self._features.fields_of(sample) if field]
            frames = BoxFolder(
                folder, name, class_names=self.class_names, features=fields, **options
            )
        return frames

    def collate(self, items: list[Any]) -> Batch:
        """A batch for `forward`, with the features scaled."""
        scans, boxes, classes = zip(*map(frame_of, items))
        points = [self._features.scan(self._features.columns(scan)) for scan in scans]
        return Batch(*joined(points), len(items), BoxTargets(torch.cat(boxes), *joined(classes)))

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """The named losses, which are to be summed."""
        return self.network(batch.points, batch.frame, batch.size, targets=batch.targets)

    def predict(
        self,
        cloud: CloudLike,
        *,
        sensor: Sequence[float] | None = None,
        amp: str | None = None,
        columns: ScanColumns = None,
        decimal: str | None = None,
    ) -> Detections:
        """Finds the objects in one scan.

        Args:
            cloud: a path, a `PointCloud`, or a tensor of x, y, z and the `features`.
            sensor: its (x, y, z) in the cloud, for a scan in a map's frame. Boxes are then float64.
            columns, decimal: as for `read_points`.

        Returns:
            `Detections` in the cloud's own frame, best first. Classes index `class_names`.
        """
        points = self._scan(cloud, sensor, columns, decimal)
        return to_device(_moved(self._detect(points, amp), sensor), device_of(cloud))

    def predict_file(
        self,
        path: PathLike,
        out: PathLike,
        *,
        picture: bool = False,
        sensor: Sequence[float] | None = None,
        amp: str | None = None,
        columns: ScanColumns = None,
        decimal: str | None = None,
    ) -> list[Path]:
        """Writes `predict`'s answer to `out/NAME-boxes.csv`, and returns the files written."""
        points = self._scan(path, sensor, columns, decimal)
        found = self._detect(points, amp)
        written = [Path(out, f"{Path(path).stem}-boxes.csv")]
        written[0].parent.mkdir(parents=True, exist_ok=True)
        with written[0].open("w", encoding="utf-8", newline="") as file:
            table = csv.writer(file, lineterminator="\n")
            table.writerow(["class", "score", "x", "y", "z", "dx", "dy", "dz", "heading"])
            for box, score, kind, _ in zip(*(field.tolist() for field in _moved(found, sensor))):
                table.writerow([self.class_names[kind], *(f"{v:.3f}" for v in (score, *box))])
        if picture:
            written.append(written[0].with_suffix(".png"))
            self._draw(points, found, None, written[1])
        return written

    def draw(self, data: Items, path: PathLike) -> None:
        """Draws the first item from above, with its predicted and true boxes."""
        points, _, _, (boxes, classes, _) = self.collate([data[0]])
        self._draw(points, self._detect(points, None), boxes[classes >= 0], path)

    def _scan(
        self,
        cloud: CloudLike,
        sensor: Sequence[float] | None,
        columns: ScanColumns,
        decimal: str | None,
    ) -> Tensor:
        own = self._features.columns(*self._reading.opened(cloud, columns, decimal), strict=False)
        if isinstance(cloud, str | os.PathLike):
            check_has_points(own.xyz, own.name)
        check_near_sensor(own, sensor, max(FARTHEST_MEDIAN, 2 * max(map(abs, self.point_range))))
        points = self._features.scan(self._features.for_prediction(own), sensor)
        low, high = points.new_tensor(self.point_range).view(2, 3)
        xyz = points[points.isfinite().all(1), :3]
        if len(xyz) and not ((xyz >= low) & (xyz < high)).all(1).any():
            raise ValueError(
                f"{own.name} has no point in the detector's range, {self.point_range} from the "
                "sensor. Its axes and the sensor's height must be those of the training scans"
            )
        return points

    def _detect(self, points: Tensor, amp: str | None) -> Detections:
        with self._predicting(amp):
            return to_device(self.network(points.to(self._device)), torch.device("cpu"))

    def _draw(
        self, points: Tensor, found: Detections, truth: Tensor | None, path: PathLike
    ) -> None:
        boxes, scores, classes, _ = found.select(found.scores > _DRAWN_ABOVE)
        shown: Settings = {"boxes": boxes, "box_scores": scores, "box_labels": classes}
        pictures.draw(
            points[:, :3],
            path,
            true_boxes=truth,
            class_names=self.class_names,
            crop=self.point_range,
            width=1200,
            **shown,
        )

    def _check(self, data: Items, split: str) -> None:
        super()._check(data, split)
        if split == "train":
            check_frames(data, self.class_names, self.point_range)

    def samples(
        self, data: Items, augment: bool = True
    ) -> contextlib.AbstractContextManager[Items]:
        if not augment:
            return contextlib.nullcontext(data)
        bank = None
        if len(data) <= _MOST_PASTED_FRAMES:
            rows = progress_bar("collecting objects", range(len(data)), leave=False)
            bank = ObjectBank(frame_of(data[row]) for row in rows)
        change = Augmentation(self.point_range, bank, len(self.class_names))
        return contextlib.nullcontext(Mapped(data, change))

    def _usual_steps(self, samples: Items, batch_size: int) -> int:
        return max(_EPOCHS * len(samples) // batch_size, _FEWEST_STEPS)

    def _evaluate_in(self, run: Run, data: Items, batch_size: int) -> Scores:
        # KITTI's scores are read back from files, which another run must not replace.
        with own_folder(run) if hasattr(data, "label_dir") else contextlib.nullcontext():
            return self._score(run, data, batch_size)

    def _scores(self, run: Run, data: Items, batch_size: int) -> Scores:
        label_dir: Path | None = getattr(data, "label_dir", None)
        with tempfile.TemporaryDirectory() as scratch:
            folder = run.out or Path(run.gather(scratch)[0])
            found, true, ids = self._detect_all(run, data, 2 * batch_size, label_dir and folder)
            if label_dir and not label_dir.is_dir():
                scores = Scores()
                scores.text = f": there is no {label_dir}, so results are written and not scored"
                return scores
            ap = average_precision(found, true, len(self.class_names))
            scores = Scores(map=float(ap.nanmean()), ap=dict(zip(self.class_names, ap.tolist())))
            each = (
                f"{name} {'-' if math.isnan(v) else f'{v:.3f}'}" for name, v in scores["ap"].items()
            )
            scores.text = f": AP at IoU 0.5: {', '.join(each)}"
            if label_dir and self.class_names == CLASS_NAMES:
                own = score_results(folder, label_dir, ids) if run.is_main else ({}, "")
                scores["kitti"], table = run.gather(own)[0]
                scores.text += f"\n{table}"
            return scores

    def _detect_all(
        self, run: Run, data: Items, batch_size: int, kitti_folder: Path | None
    ) -> tuple[Detections, BoxTargets, list[str]]:
        """All processes' boxes, numbered by frame, and the ids of the result files written."""
        found, true, ids = [], [], []
        for number, items in enumerate(batches(run, data, batch_size, list)):
            points, frame, size, targets = self.collate(items)
            inputs = points.to(run.device), frame.to(run.device), size
            for stage in STAGES if kitti_folder else STAGES[-1:]:
                with run.autocast():
                    own = to_device(self.network(*inputs, refine=stage == "refined"), points.device)
                if kitti_folder:
                    write_results(kitti_folder / stage, own, items, self.class_names)
            ids += [item.frame_id for item in items] if kitti_folder else []
            first = (number * run.world_size + run.rank) * batch_size
            found.append(own._replace(batch=own.batch + first))
            true.append(targets._replace(batch=targets.batch + first))
        found, true, ids = (
            [*itertools.chain(*own)] for own in zip(*run.gather((found, true, ids)))
        )
        return (
            Detections(*map(torch.cat, zip(*found))),
            BoxTargets(*map(torch.cat, zip(*true))),
            ids,
        )

    @classmethod
    def _settings_of_format_1(cls, config: Settings) -> Settings:
        own = {name: config[name] for name in ("preset", "seed", "width", "pooling")}
        return own | {"rescale_above": 1}


def _moved(found: Detections, sensor: Sequence[float] | None) -> Detections:
    if sensor is None:
        return found
    shift = torch.tensor([*map(float, sensor), 0, 0, 0, 0], dtype=torch.float64)
    return found._replace(boxes=found.boxes + shift)
