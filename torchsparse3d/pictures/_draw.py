"""Lays panels out and paints them, far to near, with matplotlib."""

import io
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .._checks import as_int, check_choice
from .._optional import require
from ._colors import ClassColors, ClassNames, Palette
from ._panel import Panel, Scene, scene_of
from ._projection import box_segments, camera, cube_faces

_DPI = 130
_BOX_COLOR, _TRUE_BOX_COLOR = "#e6261f", "black"
_MOST_CUBES = 60_000  # more would be a pixel or two each, and are drawn as dots


class Picture:
    """What `draw` returns. A notebook shows it.

    Args:
        figure: the matplotlib `Figure`, which is kept as `figure`.
    """

    def __init__(self, figure: Any) -> None:
        self.figure = figure

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the format that the suffix names (PNG, JPEG, SVG, PDF), making the folder."""
        path = Path(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        # Without a format, matplotlib would add a suffix and write another file than the one named.
        self.figure.savefig(path, dpi=_DPI, format=path.suffix[1:] or "png")

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.figure.savefig(buffer, format="png", dpi=_DPI)
        return buffer.getvalue()


def draw(
    points: Any = None,
    path: str | os.PathLike[str] | None = None,
    *,
    view: str = "top",
    azimuth: float = -130.0,
    elevation: float = 30.0,
    up: str = "z",
    crop: Sequence[float] | None = None,
    class_names: ClassNames | None = None,
    class_colors: ClassColors | None = None,
    columns: int | None = None,
    width: int = 700,
    point_size: float | None = None,
    **content: Any,
) -> Picture:
    """Draws points, voxels, labels and boxes.

    Args:
        points: what `Panel` takes first, with its other arguments (`labels=`, `boxes=`, ...) as
            keywords; or a list of `Panel`s, which share one camera, scale and set of colours.
        path: where to save the picture, if anywhere.
        view: `"top"`, or `"3d"` from the direction of `azimuth` and `elevation`, in degrees.
        up: the axis that points up.
        crop: (x0, y0, z0, x1, y1, z1): only points and boxes inside it are drawn.
        class_names: the legend's name for each label, as a list or a dict.
        class_colors: each label's matplotlib colour, likewise. The classes of street scenes, such
            as "road" and "car", have their own by name.
        columns: panels in a row; by default up to four.
        width: of one panel, in pixels.
        point_size: a dot's diameter in pixels; by default it follows the number of points.

    Returns:
        The picture, which a notebook shows.
    """
    check_choice("view", view, ("top", "3d"))
    check_choice("up", up, ("x", "y", "z"))
    width = as_int("width", width, 100, 8000)
    panels = _panels(points, content)
    columns = min(len(panels), 4 if columns is None else as_int("columns", columns))
    scenes = [_cropped(scene_of(panel), crop) for panel in panels]
    figures = require("matplotlib.figure", "drawing a picture")

    up_axis = "xyz".index(up)
    eye = camera(-90, 90, up_axis) if view == "top" else camera(azimuth, elevation, up_axis)
    palette = Palette(scenes, class_names, class_colors, up_axis)
    low, high = _limits(scenes, eye)
    rows = math.ceil(len(scenes) / columns)
    legend = _legend_handles(scenes, palette)
    legend_rows = math.ceil(len(legend) / max(1, columns * width // 140))
    height = rows * (width * (high - low)[1] / (high - low)[0] + 40)
    height += 24 * legend_rows
    figure = figures.Figure((columns * width / _DPI, height / _DPI), _DPI, layout="constrained")
    figure.get_layout_engine().set(h_pad=0.08)  # inches; the default lets titles touch the edge
    for position, scene in enumerate(scenes):
        axes = figure.add_subplot(rows, columns, position + 1)
        axes.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]), aspect="equal")
        axes.set_title(scene.title or "", fontsize=10)
        axes.tick_params(labelsize=7, length=2)
        axes.ticklabel_format(useOffset=False, style="plain")
        if view == "3d":
            axes.set_axis_off()
        dot = point_size or float(np.clip(0.4 * width / math.sqrt(len(scene.xyz) + 1), 1.3, 7))
        _paint_points(axes, scene, palette.of_points(scene), eye, up_axis, dot)
        _paint_boxes(axes, scene, palette, eye)
    if any(scene.values is not None for scene in scenes):
        bar = figure.colorbar(palette.value_scale, ax=figure.axes, shrink=0.7, fraction=0.03)
        bar.ax.tick_params(labelsize=7)
    if legend:
        figure.legend(
            handles=legend,
            loc="outside lower center",
            ncols=math.ceil(len(legend) / legend_rows),
            fontsize=8,
            frameon=False,
            columnspacing=1,
            handlelength=1.4,
        )
    picture = Picture(figure)
    if path is not None:
        picture.save(path)
    return picture


def _panels(points: Any, content: dict[str, Any]) -> Sequence[Panel]:
    panels = points if isinstance(points, list | tuple) else [points]
    if not any(isinstance(panel, Panel) for panel in panels):
        return [Panel(points, **content)]
    if not all(isinstance(panel, Panel) for panel in panels):
        raise TypeError("points must be one cloud or a list of Panels, got a mixture")
    if content:
        raise TypeError(f"with Panels, {', '.join(content)} must be given to each Panel")
    return panels


def _cropped(scene: Scene, crop: Sequence[float] | None) -> Scene:
    if crop is None:
        return scene
    if len(crop) != 6:
        raise ValueError(f"crop must be (x0, y0, z0, x1, y1, z1), got {crop!r}")
    low, high = np.array([float(bound) for bound in crop]).reshape(2, 3)
    for names in (
        ("xyz", "labels", "values", "colors"),
        ("boxes", "box_labels", "box_scores"),
        ("true_boxes",),
    ):
        centers = getattr(scene, names[0])[:, :3]
        inside = ((centers >= low) & (centers < high)).all(1)
        for name in names:
            if isinstance(getattr(scene, name), np.ndarray):
                setattr(scene, name, getattr(scene, name)[inside])
    return scene


def _limits(scenes: Sequence[Scene], eye: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The corners of a window on the page that holds everything, and is not a sliver."""
    parts = []
    for scene in scenes:
        reach = 0 if scene.cube is None else scene.cube @ np.abs(eye[:, :2]) / 2
        flat = scene.xyz @ eye[:, :2]
        outlines = box_segments(np.concatenate([scene.boxes, scene.true_boxes]))
        parts += [flat - reach, flat + reach, outlines.reshape(-1, 3) @ eye[:, :2]]
    flat = np.concatenate(parts)
    low, high = (flat.min(0), flat.max(0)) if len(flat) else (np.zeros(2), np.zeros(2))
    size = high - low if (high > low).any() else np.ones(2)
    size = 1.04 * np.maximum(size, size[::-1] * (0.75, 0.3))
    return (low + high - size) / 2, (low + high + size) / 2


def _paint_points(
    axes: Any, scene: Scene, rgb: np.ndarray, eye: np.ndarray, up: int, dot: float
) -> None:
    from matplotlib.collections import PolyCollection

    seen = scene.xyz @ eye
    order = np.argsort(seen[:, 2], kind="stable")
    flat, rgb = seen[order, :2], rgb[order]
    if scene.cube is None or len(flat) > _MOST_CUBES:
        axes.scatter(*flat.T, c=rgb, s=(dot * 72 / _DPI) ** 2, linewidths=0, rasterized=True)
        return
    faces, brightness = cube_faces(scene.cube, eye, up)
    shades = (rgb[:, None] * brightness[:, None]).reshape(-1, 3)
    axes.add_collection(
        PolyCollection(
            (flat[:, None, None] + faces).reshape(-1, 4, 2),
            facecolors=shades,
            edgecolors=shades * 0.85,
            linewidths=0.2,
            rasterized=True,
        )
    )


def _paint_boxes(axes: Any, scene: Scene, palette: Palette, eye: np.ndarray) -> None:
    from matplotlib.collections import LineCollection
    from matplotlib.colors import to_rgb

    truth = box_segments(scene.true_boxes) @ eye[:, :2]
    axes.add_collection(
        LineCollection(list(truth.reshape(-1, 2, 2)), colors=_TRUE_BOX_COLOR, linewidths=0.7)
    )
    found = box_segments(scene.boxes) @ eye[:, :2]
    if scene.box_labels is None:
        rgb = np.tile(to_rgb(_BOX_COLOR), (len(found), 1))
    else:
        rgb = palette.of_labels(scene.box_labels)
    colors = rgb.repeat(found.shape[1], 0)
    axes.add_collection(
        LineCollection(list(found.reshape(-1, 2, 2)), colors=colors, linewidths=1.1)
    )
    if scene.box_scores is not None:
        for outline, score, color in zip(found, scene.box_scores, rgb):
            x, y = outline[..., 0].mean(), outline[..., 1].max()
            axes.text(
                x, y, f"{score:.2f}", color=color, size=6, ha="center", va="bottom", clip_on=True
            )


def _legend_handles(scenes: Sequence[Scene], palette: Palette) -> list[Any]:
    from matplotlib.lines import Line2D
    from matplotlib.patches import Patch

    handles: list[Any] = [Patch(color=color, label=name) for name, color in palette.legend()]
    if any(len(scene.true_boxes) for scene in scenes):
        handles.append(Line2D([], [], color=_TRUE_BOX_COLOR, label="true box"))
        if any(len(scene.boxes) and scene.box_labels is None for scene in scenes):
            handles.append(Line2D([], [], color=_BOX_COLOR, label="predicted box"))
    return handles
