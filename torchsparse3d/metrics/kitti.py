"""KITTI average precision."""

__all__: list[str] = []
