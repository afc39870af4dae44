"""Pictures of points, voxels and boxes."""

__all__: list[str] = []
