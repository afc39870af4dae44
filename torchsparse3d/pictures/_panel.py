"""What one panel shows, as the user gives it and as checked arrays."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from .._checks import Length3, as_lengths
from ..tensor import SparseTensor


@dataclasses.dataclass(eq=False)
class Panel:
    """One view of a picture. Arrays are tensors on any device, NumPy arrays or lists.

    Args:
        points: `[P, 3]` (further columns are ignored), a record from `read_points`, or a
            `SparseTensor` of one sample, which is drawn as cubes.
        labels: `[P]` integers, one colour for each. Negative ones are grey.
        values: `[P]` numbers, shown on a colour scale.
        colors: `[P, 3]` RGB (floats in 0..1, or integers in 0..255), or one matplotlib colour.
            Without labels, values or colors, points are coloured by height.
        boxes: `[R, 7]` (x, y, z, dx, dy, dz, heading). A stroke marks the front.
        box_labels: `[R]` integers, which colour the boxes as `labels` colours points.
        box_scores: `[R]` numbers, written beside the boxes.
        true_boxes: `[T, 7]`, drawn in black, to compare `boxes` with.
        voxel_size, point_range: as given to `voxelize`; they place a `SparseTensor` in space.
        title: written above the panel.
    """

    points: Any = None
    _: dataclasses.KW_ONLY
    labels: Any = None
    values: Any = None
    colors: Any = None
    boxes: Any = None
    box_labels: Any = None
    box_scores: Any = None
    true_boxes: Any = None
    voxel_size: Length3 = 1.0
    point_range: Sequence[float] | None = None
    title: str | None = None


@dataclasses.dataclass
class Scene:
    """A panel's content as arrays on the host, without its non-finite points."""

    xyz: np.ndarray
    cube: np.ndarray | None  # the sides of a voxel; None for points
    labels: np.ndarray | None
    values: np.ndarray | None
    colors: Any
    boxes: np.ndarray
    box_labels: np.ndarray | None
    box_scores: np.ndarray | None
    true_boxes: np.ndarray
    title: str | None


def scene_of(panel: Panel) -> Scene:
    xyz, cube = _positions(panel)
    given = [name for name in ("labels", "values", "colors") if getattr(panel, name) is not None]
    if len(given) > 1:
        raise ValueError(f"give one of labels, values and colors, got {' and '.join(given)}")
    keep = np.isfinite(xyz).all(1)
    labels = _column("labels", panel.labels, len(xyz), integers=True)
    values = _column("values", panel.values, len(xyz))
    colors = panel.colors
    if colors is not None and not isinstance(colors, str):
        colors = _rgb(colors, len(xyz))[keep]
    boxes = _boxes("boxes", panel.boxes)
    return Scene(
        xyz=xyz[keep],
        cube=cube,
        labels=None if labels is None else labels[keep],
        values=None if values is None else values[keep],
        colors=colors,
        boxes=boxes,
        box_labels=_column("box_labels", panel.box_labels, len(boxes), integers=True),
        box_scores=_column("box_scores", panel.box_scores, len(boxes)),
        true_boxes=_boxes("true_boxes", panel.true_boxes),
        title=panel.title,
    )


def _array(name: str, value: Any) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        return (value.double() if value.is_floating_point() else value).numpy()
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must be an array of numbers, got {type(value).__name__}")
    return array


def _positions(panel: Panel) -> tuple[np.ndarray, np.ndarray | None]:
    points = panel.points
    if points is None:
        return np.zeros((0, 3)), None
    if isinstance(points, SparseTensor):
        if points.batch_size > 1:
            raise ValueError(
                f"points must hold one sample, got {points.batch_size}: take one from unbind()"
            )
        stride = np.array([float(s) for s in points.stride])
        cube = np.array(as_lengths("voxel_size", panel.voxel_size)) * stride
        low = 0 if panel.point_range is None else _array("point_range", panel.point_range)[:3]
        return (_array("coords", points.coords)[:, 1:] + 0.5) * cube + low, cube
    xyz = _array("points", getattr(points, "xyz", points))
    if xyz.ndim != 2 or xyz.shape[1] < 3:
        raise ValueError(f"points must have shape [P, 3], got {list(xyz.shape)}")
    return xyz[:, :3].astype(np.float64), None


def _column(name: str, value: Any, rows: int, integers: bool = False) -> np.ndarray | None:
    if value is None:
        return None
    array = _array(name, value)
    if array.shape not in ((rows,), (rows, 1)):
        raise ValueError(f"{name} must have shape [{rows}], got {list(array.shape)}")
    if integers and array.dtype.kind == "f" and not (array == array.round()).all():
        raise TypeError(f"{name} must be integers, got fractions; real numbers go in values=")
    return array.reshape(rows).astype(np.int64 if integers else np.float64)


def _rgb(colors: Any, rows: int) -> np.ndarray:
    array = _array("colors", colors)
    if array.shape not in ((3,), (rows, 3)):
        raise ValueError(f"colors must have shape [{rows}, 3], got {list(array.shape)}")
    scaled = array if array.dtype.kind == "f" else array / 255
    if not ((scaled >= 0) & (scaled <= 1)).all():
        raise ValueError(
            "colors must be floats in 0..1 or integers in 0..255, "
            f"got {array.min()} to {array.max()}"
        )
    return np.broadcast_to(scaled, (rows, 3))


def _boxes(name: str, value: Any) -> np.ndarray:
    array = np.zeros((0, 7)) if value is None else _array(name, value)
    if array.size == 0:
        return np.zeros((0, 7))
    if array.ndim != 2 or array.shape[1] != 7:
        raise ValueError(f"{name} must have shape [R, 7], got {list(array.shape)}")
    if not np.isfinite(array).all():
        raise ValueError(f"{name} must be finite, got NaN or inf")
    return array.astype(np.float64)
