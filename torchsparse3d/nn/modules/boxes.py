"""Layers on boxes and RoIs."""

__all__: list[str] = []
