"""Box geometry and RoI pooling."""

__all__: list[str] = []
