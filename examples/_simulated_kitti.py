"""Simulated streets in the form of KITTI's frames, so that they are scored by its rules."""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.data import Dataset

import torchsparse3d as ts3

# KITTI's camera, placed at the sensor. It decides how hard a simulated object counts as.
CAMERA = ts3.data.KittiCalibration(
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


class SimulatedKitti(Dataset):
    """Reading a frame writes its label file, for `kitti_ap`."""

    def __init__(self, scenes: ts3.data.SimulatedStreets, label_dir: Path) -> None:
        self.scenes, self.label_dir = scenes, label_dir

    def __len__(self) -> int:
        return len(self.scenes)

    def __getitem__(self, index: int) -> Frame:
        scene, name = self.scenes[index], f"{index:06}"
        ts3.data.write_kitti_labels(
            self.label_dir / f"{name}.txt",
            scene.boxes,
            scene.classes,
            CAMERA,
            occlusion=(scene.visibility[:, None] < torch.tensor(OCCLUSION_STEPS)).sum(1),
        )
        return Frame(scene.points, scene.boxes, scene.classes, name, CAMERA)
