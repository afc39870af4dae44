"""Segmentation scores."""

__all__: list[str] = []
