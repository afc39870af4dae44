"""The interfaces of spconv and torchsparse."""

__all__: list[str] = []
