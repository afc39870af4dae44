"""Checkpoint files: atomic, versioned, and made of plain values and tensors only."""

import itertools
import os
import pickle
from pathlib import Path
from typing import Any

import torch

FORMAT = 1


def save(path: Path, example: str, contents: dict[str, Any]) -> None:
    """Whenever the process dies, `path` holds either the old checkpoint or the new one."""
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as file:
            torch.save({"format": FORMAT, "example": example, **contents}, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def load(path: Path, example: str) -> dict[str, Any]:
    """The contents, on the CPU."""
    if not path.is_file():
        raise ValueError(f"there is no checkpoint at {path}")
    try:
        contents = torch.load(path, map_location="cpu", weights_only=True)
    except (RuntimeError, EOFError, OSError, LookupError, pickle.UnpicklingError) as error:
        raise ValueError(f"{path} is damaged or is not a checkpoint") from error
    if not isinstance(contents, dict) or not {"format", "example"} <= contents.keys():
        raise ValueError(f"{path} was not written by these examples")
    if contents["format"] > FORMAT:
        raise ValueError(
            f"{path} has format {contents['format']}, and this version reads up to {FORMAT}: "
            "upgrade torchsparse3d"
        )
    if contents["example"] != example:
        raise ValueError(f"{path} belongs to {contents['example']}.py, not to {example}.py")
    return contents


def set_aside(path: Path) -> Path:
    """Renames an earlier run's checkpoint to the first free numbered name."""
    names = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(1))
    return path.rename(next(name for name in names if not name.exists()))
