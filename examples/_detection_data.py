"""The frames that detect.py trains on and scores: KITTI's, or simulated ones in the same form."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import Dataset

import torchsparse3d as ts3
from torchsparse3d.models import BoxTargets

# KITTI's camera, placed at the sensor. It decides how hard a simulated object counts as.
SIMULATED_CAMERA = ts3.data.KittiCalibration(
    projection=[[721.5, 0, 621, 0], [0, 721.5, 173, 0], [0, 0, 1, 0]],
    lidar_to_camera=[[0, -1, 0, 0], [0, 0, -1, 0], [1, 0, 0, 0]],
)
# The visible shares below which an object has occlusion 1, 2 and 3.
OCCLUSION_STEPS = (0.8, 0.5, 0.25)


class Frame(NamedTuple):
    points: Tensor
    boxes: Tensor
    classes: Tensor
    frame_id: str
    calibration: ts3.data.KittiCalibration


class LabelledSimulation(Dataset):
    """Simulated scenes as KITTI frames. Reading one writes its label file, for `kitti_ap`."""

    def __init__(self, scenes: ts3.data.SimulatedStreets, label_dir: Path) -> None:
        self.scenes, self.label_dir = scenes, label_dir
        self.frame_ids = [f"{index:06}" for index in range(len(scenes))]

    def __len__(self) -> int:
        return len(self.scenes)

    def __getitem__(self, index: int) -> Frame:
        scene, name = self.scenes[index], self.frame_ids[index]
        ts3.data.write_kitti_labels(
            self.label_dir / f"{name}.txt",
            scene.boxes,
            scene.classes,
            SIMULATED_CAMERA,
            occlusion=(scene.visibility[:, None] < torch.tensor(OCCLUSION_STEPS)).sum(1),
        )
        return Frame(scene.points, scene.boxes, scene.classes, name, SIMULATED_CAMERA)


class Augmented(Dataset):
    """Pastes objects from `bank`, if there is one, then mirrors, turns and scales."""

    def __init__(self, frames: Any, bank: ts3.data.ObjectBank | None) -> None:
        self.frames, self.bank = frames, bank

    def __len__(self) -> int:
        return len(self.frames)

    def __getitem__(self, index: int) -> Any:
        frame = self.frames[index]
        if self.bank is not None:
            frame = self.bank.paste(frame.points, frame.boxes, frame.classes)
        points, boxes = ts3.data.augment_scan(frame.points, frame.boxes)
        return frame._replace(points=points, boxes=boxes)


class Batch(NamedTuple):
    points: Tensor  # [P, 4], the frames one after another
    frame: Tensor  # [P], the frame that each point is from
    size: int
    targets: BoxTargets


class NamedBatch(NamedTuple):
    points: Tensor
    frame: Tensor
    names: list[str]
    calibrations: list[ts3.data.KittiCalibration]


def collate(frames: list[Any]) -> Batch:
    targets = BoxTargets(_joined(frames, "boxes")[0], *_joined(frames, "classes"))
    return Batch(*_joined(frames, "points"), len(frames), targets)


def collate_named(frames: list[Any]) -> NamedBatch:
    names = [frame.frame_id for frame in frames]
    return NamedBatch(*_joined(frames, "points"), names, [frame.calibration for frame in frames])


def _joined(frames: list[Any], field: str) -> tuple[Tensor, Tensor]:
    parts = [getattr(frame, field) for frame in frames]
    return torch.cat(parts), torch.repeat_interleave(torch.tensor(list(map(len, parts))))
