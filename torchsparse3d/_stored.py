"""Keeps the names of private modules out of users' pickles."""

from collections.abc import Callable
from typing import TypeVar

_Class = TypeVar("_Class", bound=type)
SOURCE_MODULES: dict[type, str] = {}


def stored_in(package: str) -> Callable[[_Class], _Class]:
    """Pickles name the class by the public `package` that exports it, so its file can move."""

    def rename(cls: _Class) -> _Class:
        SOURCE_MODULES[cls] = cls.__module__
        cls.__module__ = package
        return cls

    return rename
