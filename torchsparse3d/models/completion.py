"""A point-cloud completion network."""

__all__: list[str] = []
