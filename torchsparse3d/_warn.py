"""Warnings from deep in the package, where no fixed `stacklevel` reaches the caller."""

import inspect
import warnings

_LIBRARIES = ("torchsparse3d", "torch")


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Names the nearest line outside this package and torch."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").split(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
