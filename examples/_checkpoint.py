"""Checkpoint files: atomic, versioned, and made of plain values and tensors only."""

import contextlib
import fcntl
import itertools
import os
import pickle
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

FORMAT = 1


def save(path: Path, example: str, contents: dict[str, Any], keep_earlier: bool = False) -> None:
    """Whenever the process dies, `path` holds either the old checkpoint or the new one."""
    partial = path.with_name(f"{path.name}.{os.environ.get('RANK', 0)}.partial")
    try:
        with partial.open("wb") as file:
            torch.save({"format": FORMAT, "example": example, **contents}, file)
            file.flush()
            os.fsync(file.fileno())
        if keep_earlier and path.exists():
            names = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(1))
            kept = shutil.copy2(path, next(name for name in names if not name.exists()))
            tqdm.write(f"Kept the earlier checkpoint as {kept}")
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


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps other runs out of the folder. The lock ends with the process, however that ends."""
    path = folder / ".lock"
    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"another run is using {folder}: choose another --out") from None
        except OSError as error:  # some cluster file systems have no locks
            warnings.warn(f"{folder} cannot be locked against other runs: {error}", stacklevel=1)
        os.register_at_fork(after_in_child=file.close)  # loader processes outlive a killed run
        try:
            yield
        finally:
            path.unlink(missing_ok=True)
