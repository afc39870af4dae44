"""A two-stage LiDAR detector and its parts."""

__all__: list[str] = []
