"""Layers and losses on point clouds."""

__all__: list[str] = []
