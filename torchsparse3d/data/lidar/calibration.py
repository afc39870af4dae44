"""The link between KITTI's LiDAR frame and its left colour camera."""

import math
import os
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._checks import as_int, check_tensor
from ..kitti_labels import KittiLabels, parse_number, split_fields, text_lines
from .augment import check_points

USUAL_IMAGE_SIZE = (1242, 375)
_LARGEST_TURN = math.radians(5)  # KITTI's own is under one degree
_SHAPES = {"P2": (3, 4), "R0_rect": (3, 3), "Tr_velo_to_cam": (3, 4)}
# The tracking benchmark has other names for the same matrices.
_KEYS = {key.lower(): key for key in _SHAPES} | {
    "r_rect": "R0_rect",
    "tr_velo_cam": "Tr_velo_to_cam",
}
_KEY_AND_VALUES = re.compile(r"""["']?(\w+)\s*[:=]?["']?[\s,;]*(.*)""")


class KittiCalibration:
    """One frame's camera. All of its arithmetic is float64, on the CPU.

    Args:
        projection: `[3, 4]`, from the rectified camera frame to pixels (P2).
        lidar_to_camera: `[3, 4]`, from the LiDAR frame to the rectified camera frame. Headings
            are converted by KITTI's rule, so the camera must look along the LiDAR's x axis.
        image_size: (width, height).
    """

    def __init__(
        self, projection: Any, lidar_to_camera: Any, image_size: Sequence[int] = USUAL_IMAGE_SIZE
    ) -> None:
        self.projection = _matrix("projection", projection)
        self.lidar_to_camera = _matrix("lidar_to_camera", lidar_to_camera)
        rotation = self.lidar_to_camera[:, :3]
        if np.abs(rotation @ rotation.T - np.eye(3)).max() > 0.05:
            raise ValueError(f"lidar_to_camera must start with a rotation, got {rotation.tolist()}")
        right, down, forward = -rotation[0, 1], -rotation[1, 2], rotation[2, 0]
        if min(right, down, forward) < math.cos(_LARGEST_TURN):
            raise ValueError(
                "lidar_to_camera must have KITTI's axes, with the camera's x, y and z near the "
                f"LiDAR's -y, -z and x, or headings would be wrong; got {rotation.tolist()}"
            )
        if len(image_size) != 2:
            raise ValueError(f"image_size must be (width, height), got {image_size!r}")
        self.image_size = tuple(as_int("image_size", size) for size in image_size)

    @staticmethod
    def read(
        path: str | os.PathLike[str], image_size: Sequence[int] = USUAL_IMAGE_SIZE
    ) -> "KittiCalibration":
        """From a file of `calib/`, by its keys P2, R0_rect and Tr_velo_to_cam."""
        found: dict[str, np.ndarray] = {}
        for number, text in text_lines(path):
            line = _KEY_AND_VALUES.match(text)
            if line is None or (key := _KEYS.get(line[1].lower())) is None:
                continue
            try:
                fields = split_fields(line[2])
                if len(fields) != math.prod(_SHAPES[key]):
                    raise ValueError(
                        f"expected {math.prod(_SHAPES[key])} numbers, got {len(fields)}"
                    )
                if key in found:
                    raise ValueError("it is given twice")
            except ValueError as error:
                raise ValueError(f"{path}, line {number}: {key}: {error}") from None
            found[key] = np.reshape([parse_number(f, path, number) for f in fields], _SHAPES[key])
        if missing := [key for key in _SHAPES if key not in found]:
            raise ValueError(f"{path} has no line that starts with {' or '.join(missing)}")
        try:
            return KittiCalibration(
                found["P2"], found["R0_rect"] @ found["Tr_velo_to_cam"], image_size
            )
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None

    def in_view(self, points: Tensor) -> Tensor:
        """bool `[P]`: the points `[P, 3 + C]` that lie before the camera and inside its image."""
        check_points(points)
        with np.errstate(invalid="ignore"):
            # Row by row: a matrix product would start BLAS threads in every loader process.
            x, y, z = np.ascontiguousarray(as_array(points[:, :3]).T)
            to_image = self.projection @ np.vstack([self.lidar_to_camera, [0, 0, 0, 1]])
            u, v, depth = (a * x + b * y + c * z + d for a, b, c, d in to_image)
            width, height = self.image_size
            seen = (depth > 0) & (u >= 0) & (u < width * depth) & (v >= 0) & (v < height * depth)
        return torch.from_numpy(seen).to(points.device)

    def __repr__(self) -> str:
        return (
            f"KittiCalibration({self.projection.tolist()}, {self.lidar_to_camera.tolist()}, "
            f"{self.image_size})"
        )


def lidar_boxes(labels: KittiLabels, calibration: KittiCalibration) -> Tensor:
    """float32 `[N, 7]`. By custom, the calibration's slight rotation leaves headings alone."""
    rotation, shift = calibration.lidar_to_camera[:, :3], calibration.lidar_to_camera[:, 3]
    centres = np.linalg.solve(rotation, (labels.locations - shift).T).T
    centres[:, 2] += labels.sizes[:, 0] / 2
    height, width, length = labels.sizes.T
    columns = [centres, length, width, height, wrapped(-labels.rotation_y - math.pi / 2)]
    return torch.from_numpy(np.column_stack(columns)).float()


def transformed(matrix: np.ndarray, xyz: np.ndarray) -> np.ndarray:
    return xyz @ matrix[:, :3].T + matrix[:, 3]


def wrapped(angles: np.ndarray) -> np.ndarray:
    return (angles + math.pi) % math.tau - math.pi


def as_array(values: Tensor) -> np.ndarray:
    return values.detach().cpu().double().numpy()


def _matrix(name: str, values: Any) -> np.ndarray:
    matrix = torch.as_tensor(values, dtype=torch.float64)
    check_tensor(name, matrix, (3, 4))
    if not matrix.isfinite().all():
        raise ValueError(f"{name} must be finite, got {matrix.tolist()}")
    return as_array(matrix).copy()
