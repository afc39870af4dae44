"""Packages that only some features need."""

import importlib
from types import ModuleType


def require(module: str, purpose: str, package: str | None = None) -> ModuleType:
    """Imports `module`, or raises an ImportError with the command that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = package or module.partition(".")[0]
        raise ImportError(f"{purpose} needs {package}: pip install '{package}'") from error
