"""Semantic segmentation: a class for every point."""

import contextlib
import math
import os
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .. import pictures
from .._checks import INTEGERS, ORDERS, as_lengths, as_real, check_choice, check_tensor
from .._warn import warn
from ..data import SemanticKitti, SimulatedStreets, augment_scan
from ..data._folders import POINT_SUFFIXES
from ..data.lidar._scan import ScanColumns
from ..data.lidar.semantic_kitti import RAW_IDS
from ..metrics import confusion_matrix, segmentation_scores
from ..models import SPVCNN, MinkUNet, PointTransformerV3
from ..nn import BatchNorm
from ..nn import functional as F
from ._clouds import (
    FARTHEST_MEDIAN,
    CloudLike,
    Columns,
    Features,
    Reading,
    Scaling,
    check_has_points,
    check_near_sensor,
    device_of,
)
from ._loading import (
    Items,
    Mapped,
    batches,
    joined,
    parts_of,
    progress_bar,
    sampled,
    spread,
    to_device,
)
from ._point_files import Classes, PointFiles, classes_of, read_cloud, write_labelled
from ._run import Device, PathLike, Run, choose_device, say
from ._segmenter_settings import settings_for
from ._sequences import Names, is_semantic_kitti, split_sequences
from ._task import PRESETS, Data, Scores, Settings, Task, initialising, without_none
from ._tiles import GEOMETRY_CHANNELS, LEFT_OUT, Crops, Tiles, Window, chunks, with_geometry

_SETTINGS = {
    "full": {"width": 1.0, "voxel_size": 0.05},
    "small": {"width": 0.25, "voxel_size": 0.2},
}
_EPOCHS, _FEWEST_STEPS = 15, 800
_XY_SCALE = 30  # at their own scale, x and y would drown height and intensity
_POINT_CHANNELS, _POINTS_AT_ONCE = 48, 2**18
_DRAWN_POINTS = 500_000


class Batch(NamedTuple):
    xyz: Tensor  # [P, 3], the samples one after another
    feats: Tensor  # [P, C]
    labels: Tensor  # [P]
    sample: Tensor  # [P], the sample that each point is from
    size: int


class Segmenter(Task):
    """Gives every point of a cloud a class. z must be up.

    An item has `points` `[P, 3 + C]`, which are x, y, z and the `features`, and `labels` `[P]`,
    where -1 is unlabelled. The scores are `accuracy`, each class's `iou`, and their mean: `miou`
    over the classes that occur, and `miou_of_all` with 0 for the others. `from_data` chooses the
    arguments from the data.

    Args:
        classes: their names, or each name with the values that files have for it.
        preset: "full", or "small" for a CPU. It gives the other defaults.
        model, width: "minkunet", "spvcnn" or "ptv3", and the scale of its channel counts.
        tile_size: the side of a training crop. With it, clouds of any size and position are taken
            in parts. Without it they are whole scans, in metres and in the sensor's frame.
        label_field: the field of a file that holds the labels.
        features, scaling, rescale_above, reading, seed: as for `Detector`.

    Example:
        >>> scans = ts3.data.SimulatedStreets(1, beams=8, columns=64)
        >>> task = ts3.tasks.Segmenter(scans.label_names, preset="small")
        >>> task.predict(scans[0].points).shape == scans[0].labels.shape
        True
    """

    _name, _held_out, _names_of_data = "segment", "Held-out scans", "label_names"
    _training_defaults: ClassVar = {
        "full": {"batch_size": 2, "lr": 3e-3},
        "small": {"batch_size": 2, "lr": 1e-2, "steps": 400},
    }

    def __init__(
        self,
        classes: Classes,
        *,
        preset: str = "full",
        model: str = "minkunet",
        width: float | None = None,
        voxel_size: float | None = None,
        tile_size: float | None = None,
        label_field: str = "label",
        features: Sequence[str] = ("intensity",),
        scaling: Scaling | None = None,
        rescale_above: float | None = None,
        reading: Sequence[Any] = (),
        seed: int = 0,
    ) -> None:
        check_choice("preset", preset, PRESETS)
        check_choice("model", model, ("minkunet", "spvcnn", "ptv3"))
        own = _SETTINGS[preset] | without_none({"width": width, "voxel_size": voxel_size})
        self.classes = classes_of(classes)
        super().__init__(
            **own,
            **{"classes": self.classes, "preset": preset, "model": model, "seed": seed},
            **{"features": features, "scaling": scaling, "rescale_above": rescale_above},
            **{"tile_size": tile_size, "label_field": label_field, "reading": reading},
        )
        self._features, self._reading = (
            Features(features, scaling, rescale_above),
            Reading(*reading),
        )
        self.class_names, self.features = tuple(self.classes), self._features.names
        self.voxel_size, self.label_field = (
            as_lengths("voxel_size", own["voxel_size"])[0],
            label_field.lower(),
        )
        self.tile_size = None if tile_size is None else as_lengths("tile_size", tile_size)[0]
        self._class_weights = torch.ones(len(self.class_names))
        channels = len(self.features) + (GEOMETRY_CHANNELS if tile_size else 3)
        self.point_head: nn.Module | None = None
        with initialising(seed):
            count, width = len(self.class_names), own["width"]
            if model == "spvcnn":
                self.network = SPVCNN(channels, count, width, voxel_size=self.voxel_size)
            else:
                make = MinkUNet if model == "minkunet" else _point_transformer
                self.network = make(channels, _POINT_CHANNELS if tile_size else count, width)
            if model != "spvcnn" and tile_size:
                # Where voxels are coarse, the ground shares them with what stands on it.
                first = nn.Linear(_POINT_CHANNELS + channels, _POINT_CHANNELS)
                self.point_head = nn.Sequential(first, nn.ReLU(), nn.Linear(_POINT_CHANNELS, count))

    @classmethod
    def from_data(
        cls,
        data: Data,
        *,
        columns: ScanColumns = None,
        decimal: str | None = None,
        device: Device | None = None,
        **settings: Any,
    ) -> "Segmenter":
        """An untrained segmenter whose classes, features, voxels and crops suit the data.

        Args:
            data: what `dataset` reads, or a data set. Point files are taken in parts, and so is a
                data set that lies far from the origin; other data is taken for whole scans.
            columns, decimal: as for `read_points`.
            device: by default a GPU if there is one.
            settings: the constructor's arguments, in place of those that would be chosen. With
                `classes`, other values are unlabelled; without, each value found is a class.
        """
        given = {"preset": "full", **without_none(settings)}
        check_choice("preset", given["preset"], PRESETS)
        task = cls(**settings_for(data, given, {"columns": columns, "decimal": decimal}))
        say(f"Classes: {', '.join(task.class_names)}")
        say(f"Features: {', '.join(task.features) or 'none'}")
        say(f"Voxel size: {task.voxel_size:g}; tile size: {task.tile_size or 'whole scans'}")
        return task.to(choose_device(device))

    def dataset(
        self,
        folder: PathLike,
        split: str | None = None,
        *,
        train_sequences: Names = None,
        val_sequences: Names = None,
        val_scans: int | None = None,
        columns: ScanColumns = None,
        decimal: str | None = None,
    ) -> Items:
        """The clouds of a SemanticKITTI folder, of a folder of labelled point files, or of one.

        Point files lie in `train` and `val`. Otherwise every fifth is held out, and of fewer than
        five a strip with a fifth of each one's points.

        Args:
            split: "train", "val" or "all". None is "val" if the folder has one, else "all".
            train_sequences, val_sequences: by default 08 or the last is held out.
            val_scans: scores only so many, evenly spread.
            columns, decimal: as for `read_points`.
        """
        check_choice("split", split or "all", ("train", "val", "all"))
        folder, reading = Path(folder), self._reading
        data: Items
        if is_semantic_kitti(folder):
            seen, unseen = split_sequences(folder, train_sequences, val_sequences)
            chosen = {"train": seen, "val": unseen, "all": None, None: unseen or None}[split]
            data = [] if chosen is not None and not chosen else self._scans(folder, chosen, columns)
            if split == "train":
                count = len(self._scans(folder, unseen, columns)) if unseen else 0
                say(
                    f"Training on {len(data)} scans of sequences {' '.join(seen)}; "
                    f"holding out {count} of {' '.join(unseen) or 'none'}"
                )
        elif train_sequences or val_sequences:
            raise ValueError(f"{folder} has no sequences to choose from")
        else:
            options = {
                own: reading.options(own, columns, decimal)
                for own in (*POINT_SUFFIXES, folder.suffix.lower())
            }
            data = PointFiles(folder, split, self.label_field, self.classes, self.features, options)
            if split == "train":
                say(
                    f"Training on {len(data)} files"
                    + ", without a strip of each" * bool(data.region)
                )
        return spread(data, val_scans) if val_scans and split != "train" else data

    def collate(self, items: list[Any]) -> Batch:
        """A batch for `forward`, with the features scaled and only the finite points."""
        xyz, feats, labels = zip(*map(self._window, items))
        return Batch(torch.cat(xyz), torch.cat(feats), *joined(labels), len(items))

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Cross-entropy, and a soft IoU that gives rare classes as much say as common ones."""
        log_chances = self._class_scores(batch).log_softmax(1)
        classes = torch.arange(log_chances.shape[1], device=log_chances.device)
        truth = (batch.labels[:, None] == classes).float()  # all zero for an unlabelled point
        chances = log_chances.exp() * (batch.labels[:, None] >= 0)
        overlap, sizes = (chances * truth).sum(0), truth.sum(0)
        missed = (1 - overlap / (chances.sum(0) + sizes - overlap).clamp(min=1)) * (sizes > 0)
        weights = self._class_weights = self._class_weights.to(truth.device)
        return {
            "entropy": -(log_chances * (truth * weights)).sum()
            / (sizes * weights).sum().clamp(min=1),
            "iou": missed.sum() / (sizes > 0).sum().clamp(min=1),
        }

    def predict(
        self,
        cloud: CloudLike,
        *,
        sensor: Sequence[float] | None = None,
        amp: str | None = None,
        columns: ScanColumns = None,
        decimal: str | None = None,
    ) -> Tensor:
        """Labels one cloud, tile by tile if the segmenter has a `tile_size`.

        Args:
            cloud: a path, a `PointCloud`, or a tensor of x, y, z and the `features`.
            sensor: its (x, y, z) in the cloud, for a whole scan in a map's frame.
            columns, decimal: as for `read_points`.

        Returns:
            int64 `[P]`: indices into `class_names`, and -1 for a point that is not finite.
        """
        labels = self._labels(self._columns(cloud, sensor, columns, decimal), sensor, amp)
        return torch.from_numpy(labels).to(device_of(cloud), torch.int64)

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
        """Writes `predict`'s answer to `out/NAME-labels.npy`, and returns the files written.

        `out/NAME-labelled.*` is the file itself, with each class's first value in `label_field`.
        """
        path, out = Path(path), Path(out)
        cloud = self._columns(path, sensor, columns, decimal)
        labels = self._labels(cloud, sensor, amp)
        step = max(len(labels) // _DRAWN_POINTS, 1)
        shown = cloud.xyz[::step] - np.array(sensor if sensor and not self.tile_size else 0)
        del cloud  # its memory is needed for writing
        out.mkdir(parents=True, exist_ok=True)
        np.save(indices := out / f"{path.stem}-labels.npy", labels.astype(np.int64))
        values = [own[0] for own in self.classes.values()]
        options = self._reading.options_for(path, columns, decimal, self.label_field)
        written = [indices, write_labelled(path, out, self.label_field, values, labels, options)]
        if picture:
            written.append(indices.with_suffix(".png"))
            self._draw(shown, written[-1], prediction=labels[::step])
        return written

    def draw(self, data: Items, path: PathLike) -> None:
        """Draws the first item's predicted and true labels."""
        cloud, truth = self._labelled(data[0])
        prediction = self._labels(cloud, None, None, truth)
        rows = np.flatnonzero(truth != LEFT_OUT)
        rows = rows[:: max(len(rows) // _DRAWN_POINTS, 1)]
        self._draw(cloud.xyz[rows], path, prediction=prediction[rows], truth=truth[rows])

    def _scans(self, folder: Path, sequences: Names, columns: ScanColumns) -> SemanticKitti:
        if self.class_names == SimulatedStreets.label_names:
            raise ValueError("the simulated streets' classes are not those of SemanticKITTI")
        usual = self.classes in (classes_of(RAW_IDS), classes_of(tuple(RAW_IDS)))
        label_map: Any = None if usual else self.classes
        columns = self._reading.options(".bin", columns, None)["columns"]
        return SemanticKitti(folder, sequences, columns=columns, label_map=label_map)

    def _labelled(self, item: object) -> tuple[Columns, np.ndarray]:
        points, labels = parts_of(item, "points", "labels")
        name = getattr(item, "name", "an item")
        cloud, labels = self._features.columns(points, name), torch.as_tensor(labels).cpu()
        check_tensor("labels", labels, (len(cloud.xyz),), INTEGERS)
        if len(labels) and not LEFT_OUT <= labels.min() <= labels.max() < len(self.class_names):
            last, found = len(self.class_names) - 1, f"{labels.min()} to {labels.max()}"
            raise ValueError(f"labels must be from -1 to {last}, got {found}")
        return cloud, labels.numpy()

    def _window(self, item: object) -> Window:
        """All of an item at once."""
        if isinstance(item, Window):
            return item
        cloud, labels = self._labelled(item)
        rows = np.isfinite(cloud.xyz).all(1) & (labels != LEFT_OUT)
        corner = cloud.xyz[rows].min(0, initial=np.inf).tolist() if self.tile_size else None
        points = self._features.scan(cloud, corner)
        return self._prepared(points[rows], torch.from_numpy(labels[rows]).long())

    def _prepared(self, points: Tensor, labels: Tensor) -> Window:
        if self.tile_size:
            return Window(
                points[:, :3], with_geometry(points[:, :3], points[:, 3:], self.voxel_size), labels
            )
        return Window(
            points[:, :3], torch.cat([points[:, :2] / _XY_SCALE, points[:, 2:]], 1), labels
        )

    def _class_scores(self, batch: Batch) -> Tensor:
        xyz, feats, _, sample, size = batch
        if isinstance(self.network, SPVCNN):
            return self.network(xyz, feats, sample, size).float()
        x, rows = F.voxelize(xyz, feats, self.voxel_size, batch=sample, batch_size=size)
        voxels, rows = self.network(x).float(), rows.clamp(min=0)
        if self.point_head is None:
            return voxels.index_select(0, rows)
        parts = zip(rows.split(_POINTS_AT_ONCE), feats.split(_POINTS_AT_ONCE))
        inputs = (torch.cat([voxels.index_select(0, own), more], 1) for own, more in parts)
        return torch.cat(list(map(self.point_head, inputs))).float()

    def _columns(
        self,
        cloud: CloudLike,
        sensor: Sequence[float] | None,
        columns: ScanColumns,
        decimal: str | None,
    ) -> Columns:
        name, is_file = "the cloud", isinstance(cloud, str | os.PathLike)
        if isinstance(cloud, str | os.PathLike):
            options = self._reading.options_for(Path(cloud), columns, decimal, self.label_field)
            name, cloud = str(cloud), read_cloud(Path(cloud), self.features, options)
        own = self._features.columns(cloud, name, strict=bool(self.tile_size))
        if is_file:
            check_has_points(own.xyz, name)
        if not self.tile_size:
            check_near_sensor(own, sensor, FARTHEST_MEDIAN)
        return self._features.for_prediction(own)

    def _labels(
        self,
        cloud: Columns,
        sensor: Sequence[float] | None,
        amp: str | None,
        truth: np.ndarray | None = None,  # to leave out the points of another split
    ) -> np.ndarray:
        labels = np.full(len(cloud.xyz), -1, np.int16)
        windows: Any
        if self.tile_size:
            tiles = Tiles(cloud, self._features, self.voxel_size, self.tile_size, truth)
            windows = progress_bar("tiles", tiles, leave=False) if len(tiles) > 1 else tiles
        else:
            points = self._features.scan(cloud, sensor)
            rows = points.isfinite().all(1).nonzero()[:, 0]
            windows = [(rows.numpy(), self._prepared(points[rows], rows))] * bool(len(rows))
        with self._predicting(amp):
            for rows, window in windows:
                scores = self._class_scores(to_device(self.collate([window]), self._device))
                labels[rows] = scores[: len(rows)].argmax(1).cpu().numpy()
        return labels

    def _draw(self, xyz: np.ndarray, path: PathLike, **labels: np.ndarray) -> None:
        panels = [pictures.Panel(xyz, labels=own, title=title) for title, own in labels.items()]
        crop = None if self.tile_size else (-35, -25, -5, 35, 25, 10)
        pictures.draw(panels, path, crop=crop, class_names=self.class_names, width=900)

    def _check(self, data: Items, split: str) -> None:
        for item in sampled(data, 0 if self.tile_size else 1):
            check_near_sensor(self._labelled(item)[0], None, FARTHEST_MEDIAN)
        if not (self.tile_size and split == "train"):  # cutting the crops reads all of those
            super()._check(data, split)
            has_labels = (
                self._labelled(item)[1].max(initial=-1) >= 0 for item in sampled(data, 100)
            )
            if len(data) and not any(has_labels):
                raise ValueError(f"no {split} point has one of the classes; {_found_in(data)}")

    @contextlib.contextmanager
    def samples(self, data: Items, augment: bool = True) -> Iterator[Items]:
        if not self.tile_size:
            yield Mapped(data, _turned) if augment and not isinstance(data, PointFiles) else data
            return
        with tempfile.TemporaryDirectory(prefix="torchsparse3d-") as folder:
            crops = Crops(Path(folder), self._features, self.voxel_size, self.tile_size, augment)
            counts = np.zeros(len(self.class_names))
            for index in progress_bar("reading", range(len(data)), leave=False, delay=1):
                cloud, labels = self._labelled(data[index])
                crops.add(cloud, labels)
                for own in (labels[rows] for rows in chunks(len(labels))):
                    counts += np.bincount(own[own >= 0], minlength=len(counts))
                del cloud, labels
            if not counts.any():
                raise ValueError(
                    f"no training point has one of the classes {', '.join(self.class_names)}"
                )
            for name in (name for name, count in zip(self.class_names, counts) if not count):
                warn(f"no training point has the class {name}")
            self._class_weights = (
                torch.from_numpy(counts.max() / counts.clip(1)).sqrt().clamp(max=20).float()
            )
            yield crops

    def _usual_steps(self, samples: Items, batch_size: int) -> int:
        epoch = (
            samples.area / (self.tile_size or 1) ** 2
            if isinstance(samples, Crops)
            else len(samples)
        )
        return max(int(_EPOCHS * epoch) // batch_size, _FEWEST_STEPS)

    def _scores(self, run: Run, data: Items, batch_size: int) -> Scores:
        names = self.class_names
        confusion = torch.zeros(len(names), len(names), dtype=torch.int64)
        own = range(run.rank, len(data), run.world_size)
        # Whole files are too large to wait in a loader's queue.
        items = ([data[i]] for i in own) if self.tile_size else batches(run, data, 1, list)
        for (item,) in items:
            cloud, truth = self._labelled(item)
            prediction = self._labels(cloud, None, run.amp, truth)
            for rows in chunks(len(truth)):
                counted = (prediction[rows] >= 0) & (truth[rows] >= 0)
                guess, true = (
                    torch.from_numpy(side[rows][counted]) for side in (prediction, truth)
                )
                confusion += confusion_matrix(guess, true, len(names))
        return _scores_of(torch.stack(run.gather(confusion)).sum(0), names)

    @property
    def _stored_module(self) -> nn.Module:
        return self

    @classmethod
    def _settings_of_format_1(cls, config: Settings) -> Settings:
        own = {name: config[name] for name in ("preset", "seed", "model", "width", "voxel_size")}
        classes = RAW_IDS if config["data"] else SimulatedStreets.label_names
        return own | {"classes": classes_of(classes), "rescale_above": 1}


def _point_transformer(in_channels: int, out_channels: int, width: float) -> PointTransformerV3:
    """At width 1 it has the paper's sizes. Narrower ones get shorter patches too."""
    width = as_real("width", width, 0)
    heads = [max(round(count * width), 1) for count in (2, 4, 8, 16, 32)]
    decoder_heads = [heads[1], *heads[1:4]]
    network = PointTransformerV3(
        in_channels,
        out_channels,
        order=ORDERS,
        enc_channels=[16 * count for count in heads],
        enc_num_head=heads,
        enc_patch_size=[max(round(1024 * min(width, 1) ** 2), 16)] * 5,
        dec_channels=[16 * count for count in decoder_heads],
        dec_num_head=decoder_heads,
        drop_path=0.1,
        shuffle_orders=False,  # or two predictions of one cloud would differ
    )
    for module in network.modules():
        if isinstance(module, BatchNorm):
            module.momentum = 0.1  # at 0.01 the statistics lag behind a short run
    return network


def _turned(item: object) -> tuple[Tensor, Tensor]:
    points, labels = parts_of(item, "points", "labels")
    return augment_scan(torch.as_tensor(points), rotation=math.pi).points, labels


def _found_in(data: Items) -> str:
    if not isinstance(data, SemanticKitti):
        return "every label is -1"
    scan = data.paths[0]
    ids = np.fromfile(scan.parent.parent / "labels" / f"{scan.stem}.label", "<u4") & 0xFFFF
    return f"the first scan's ids are {sorted(Counter(ids.tolist()))}, and --classes can name them"


def _scores_of(confusion: Tensor, names: Sequence[str]) -> Scores:
    present = segmentation_scores(confusion, absent="skip")
    scores = Scores(
        miou=present.miou, accuracy=present.accuracy, iou=dict(zip(names, present.iou.tolist()))
    )
    scores["miou_of_all"] = segmentation_scores(confusion).miou
    scores.text = f": accuracy {present.accuracy:.1%}, mIoU {scores['miou_of_all']:.1%}"
    if (count := int(confusion.any(1).sum())) < len(names):
        scores.text += f" ({present.miou:.1%} over the {count} of {len(names)} classes that occur)"
    for name, value in scores["iou"].items():
        scores.text += f"\n  {name:14}{'-' if math.isnan(value) else format(value, '.1%'):>6}"
    return scores
