"""Point-cloud files."""

__all__: list[str] = []
