"""Completion scores."""

__all__: list[str] = []
