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
from ..._warn import warn
from ..kitti_labels import KittiLabels, parse_number, split_fields, text_lines
from .augment import check_points

USUAL_IMAGE_SIZE = (1242, 375)
_LARGEST_TILT = math.radians(45)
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
        lidar_to_camera: `[3, 4]`, from the LiDAR frame to the rectified camera frame. The camera
            may face any way, and be tilted by up to 45 degrees.
        image_size: (width, height); by default KITTI's 1242 x 375.
    """

    def __init__(
        self, projection: Any, lidar_to_camera: Any, image_size: Sequence[int] | None = None
    ) -> None:
        self.projection = _matrix("projection", projection)
        self.lidar_to_camera = _matrix("lidar_to_camera", lidar_to_camera)
        rotation = self.lidar_to_camera[:, :3]
        if np.abs(rotation @ rotation.T - np.eye(3)).max() > 0.05:
            raise ValueError(f"lidar_to_camera must start with a rotation, got {rotation.tolist()}")
        if -rotation[1, 2] < math.cos(_LARGEST_TILT) or np.linalg.det(rotation) < 0:
            raise ValueError(
                "lidar_to_camera must have KITTI's axes: not mirrored, and with the camera's y "
                f"within 45 degrees of the LiDAR's -z; got {rotation.tolist()}"
            )
        if image_size is None:
            image_size = _assumed_size(self.projection)
        if len(image_size) != 2:
            raise ValueError(f"image_size must be (width, height), got {image_size!r}")
        self.image_size = tuple(as_int("image_size", size) for size in image_size)

    @staticmethod
    def read(
        path: str | os.PathLike[str], image_size: Sequence[int] | None = None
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
    """float32 `[N, 7]`, upright in the LiDAR frame."""
    rotation, shift = calibration.lidar_to_camera[:, :3], calibration.lidar_to_camera[:, 3]
    centres = np.linalg.solve(rotation, (labels.locations - shift).T).T
    centres[:, 2] += labels.sizes[:, 0] / 2
    height, width, length = labels.sizes.T
    forward = np.stack([np.cos(labels.rotation_y), -np.sin(labels.rotation_y)])
    x, y = np.linalg.solve(_ground_to_camera(calibration), forward)
    columns = [centres, length, width, height, wrapped(np.arctan2(y, x))]
    return torch.from_numpy(np.column_stack(columns)).float()


def camera_angles(calibration: KittiCalibration, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The rotation_y of each level direction (x, y) of the LiDAR frame."""
    right, forward = _ground_to_camera(calibration) @ np.stack([x, y])
    return wrapped(np.arctan2(-forward, right))


def _ground_to_camera(calibration: KittiCalibration) -> np.ndarray:
    """`[2, 2]`, from the LiDAR's x and y to the camera's x and z."""
    return calibration.lidar_to_camera[::2, :2]


def _assumed_size(projection: np.ndarray) -> tuple[int, int]:
    centre = projection[:2, 2]
    if (np.abs(centre / USUAL_IMAGE_SIZE - 0.5) > 0.05).any():
        warn(
            "the image is taken to be KITTI's 1242 x 375 pixels, but this camera's centre, "
            f"({centre[0]:.0f}, {centre[1]:.0f}), suggests another size: pass image_size="
        )
    return USUAL_IMAGE_SIZE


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
