"""The earth mover's loss."""

__all__: list[str] = []
