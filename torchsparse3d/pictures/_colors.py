"""Colours that mean the same in every panel of a picture."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ._panel import Scene

ClassNames = Sequence[str] | Mapping[int, str]
ClassColors = Sequence[Any] | Mapping[int, Any]

_GREY = (0.78, 0.78, 0.78)
# Quiet colours for the ground, so that the things on it stand out.
_STREET_COLORS = {
    "car": "#1565d8",
    "truck": "#4a2fb5",
    "other-vehicle": "#7fb2f0",
    "bicycle": "#00b8c4",
    "motorcycle": "#00707a",
    "person": "#e6261f",
    "pedestrian": "#e6261f",
    "cyclist": "#e01fc4",
    "bicyclist": "#e01fc4",
    "motorcyclist": "#8c1d5b",
    "road": "#8f98a3",
    "parking": "#c3b1e1",
    "sidewalk": "#dcc5a0",
    "other-ground": "#9c7c8c",
    "terrain": "#b5d67a",
    "vegetation": "#2e9440",
    "trunk": "#7a4a1e",
    "building": "#f0a030",
    "fence": "#b8603c",
    "pole": "#303030",
    "traffic-sign": "#e0d000",
}


class Palette:
    def __init__(
        self,
        scenes: Sequence[Scene],
        class_names: ClassNames | None,
        class_colors: ClassColors | None,
        up: int,
    ) -> None:
        from matplotlib import cm, colormaps, colors

        given = [x for s in scenes for x in (s.labels, s.box_labels) if x is not None]
        labels = np.unique(np.concatenate([np.zeros(0, np.int64), *given]))
        self._labels = labels[labels >= 0]
        self._names = _by_label(class_names)
        chosen = _street_colors(self._names) | _by_label(class_colors)
        self._chosen = {label: colors.to_rgb(color) for label, color in chosen.items()}
        self._up = up
        paired = colormaps["tab20"](np.arange(20))[:, :3]
        self._table = np.concatenate(
            [paired[0::2], paired[1::2], colormaps["tab20b"](np.arange(20) * 9 % 20)[:, :3]]
        )
        values = _span([s.values for s in scenes if s.values is not None], 0)
        heights = _span([s.xyz[:, up] for s in scenes], 1)
        self.value_scale = cm.ScalarMappable(colors.Normalize(*values), "viridis")
        self._height_scale = cm.ScalarMappable(colors.Normalize(*heights), "viridis")

    def of_labels(self, labels: np.ndarray) -> np.ndarray:
        # Small labels keep their colour from picture to picture; scattered ones are ranked.
        small = self._labels.max(initial=0) < len(self._table)
        slots = labels if small else np.searchsorted(self._labels, labels)
        rgb = np.where(labels[:, None] < 0, _GREY, self._table[slots % len(self._table)])
        for label, color in self._chosen.items():
            rgb[labels == label] = color
        return rgb

    def of_points(self, scene: Scene) -> np.ndarray:
        from matplotlib.colors import to_rgb

        if scene.labels is not None:
            return self.of_labels(scene.labels)
        if isinstance(scene.colors, str):
            return np.broadcast_to(to_rgb(scene.colors), scene.xyz.shape)
        if scene.colors is not None:
            return scene.colors
        if scene.values is not None:
            rgb = self.value_scale.to_rgba(scene.values)[:, :3]
            return np.where(np.isnan(scene.values)[:, None], _GREY, rgb)
        rgb = self._height_scale.to_rgba(scene.xyz[:, self._up])[:, :3]
        if len(scene.boxes) or len(scene.true_boxes):  # grey leaves the colours to the boxes
            return np.repeat(0.8 - 0.5 * rgb[:, 1:2], 3, 1)
        return rgb

    def legend(self) -> list[tuple[str, Any]]:
        """Names and colours; none for labels that outnumber the colours, such as instances."""
        if len(self._labels) > len(self._table):
            return []
        names = [str(self._names.get(label, label)) for label in self._labels.tolist()]
        return list(zip(names, self.of_labels(self._labels)))


def _by_label(values: ClassColors | None) -> dict[int, Any]:
    if isinstance(values, Mapping):
        return dict(values)
    return {} if values is None else dict(enumerate(values))


def _street_colors(names: dict[int, Any]) -> dict[int, Any]:
    """Empty unless all the classes have one, as they could be mistaken for the numbered colours."""
    colors = {label: _STREET_COLORS.get(str(name).lower()) for label, name in names.items()}
    return colors if all(colors.values()) else {}


def _span(parts: Sequence[np.ndarray], percent: float) -> tuple[float, float]:
    values = np.concatenate([np.zeros(0), *parts])
    values = values[np.isfinite(values)]
    low, high = np.percentile(values, [percent, 100 - percent]) if len(values) else (0, 1)
    return (low, high) if low < high else (low - 0.5, low + 0.5)
