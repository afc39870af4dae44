"""Distances, losses and sampling on padded point clouds."""

__all__: list[str] = []
