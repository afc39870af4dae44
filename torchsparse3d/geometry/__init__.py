"""Coordinate sets, the maps between them and their caches. No features; not a public interface."""

from .coordinate_set import CoordinateSet, Stride
from .kernel_map import KernelMap
from .sites import Sites
from .window import POINTWISE, Window

__all__ = ["POINTWISE", "CoordinateSet", "KernelMap", "Sites", "Stride", "Window"]
