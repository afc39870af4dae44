"""Calls that only tune torchsparse's speed."""

from typing import Any


def tune(*args: Any, **kwargs: Any) -> None:
    """Does nothing: the kernels need no tuning."""
