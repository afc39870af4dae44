"""LiDAR data sets, augmentation and simulated scenes."""

__all__: list[str] = []
