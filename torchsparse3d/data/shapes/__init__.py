"""Partial and complete point clouds of single objects."""

from ._datasets import MeshShapes, PairedShapes, ProceduralShapes, Shape
from ._surface import sample_mesh, scan_mesh

__all__ = ["MeshShapes", "PairedShapes", "ProceduralShapes", "Shape", "sample_mesh", "scan_mesh"]
