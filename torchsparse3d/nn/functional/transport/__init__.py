"""The earth mover's distance."""

__all__: list[str] = []
