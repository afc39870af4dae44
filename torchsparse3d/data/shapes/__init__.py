"""Shape data sets for completion."""

__all__: list[str] = []
