"""Pictures of points, voxels and boxes."""

from ._draw import Picture, draw
from ._panel import Panel

__all__ = ["Panel", "Picture", "draw"]
