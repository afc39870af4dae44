"""Point-cloud and mesh files."""

from ._cloud import PointCloud
from ._mesh import Mesh, read_mesh
from ._points import read_points, write_points

__all__ = ["Mesh", "PointCloud", "read_mesh", "read_points", "write_points"]
