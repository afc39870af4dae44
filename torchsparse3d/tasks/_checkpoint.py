"""Checkpoint files: atomic, versioned, and made of plain values and tensors only."""

import contextlib
import fcntl
import itertools
import os
import pickle
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from .._warn import warn

FORMAT = 2  # 1 had no "task", and each example rebuilt its network from "config"
Checkpoint = dict[str, Any]


def write(path: Path, contents: Checkpoint, keep_earlier: bool = False) -> None:
    """Whenever the process dies, `path` holds either the old checkpoint or the new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{os.environ.get('RANK', 0)}.partial")
    try:
        with partial.open("wb") as file:
            torch.save({"format": FORMAT, **contents}, file)
            file.flush()
            os.fsync(file.fileno())
        if keep_earlier and path.exists():
            names = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(1))
            kept = shutil.copy2(path, next(name for name in names if not name.exists()))
            tqdm.write(f"Kept the earlier checkpoint as {kept}")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read(path: Path, example: str | None = None) -> Checkpoint:
    """The contents, on the CPU."""
    if not path.is_file():
        raise ValueError(f"there is no checkpoint at {path}")
    try:
        contents = torch.load(path, map_location="cpu", weights_only=True)
    except (RuntimeError, EOFError, OSError, LookupError, pickle.UnpicklingError) as error:
        raise ValueError(f"{path} is damaged or is not a checkpoint") from error
    if not isinstance(contents, dict) or not {"format", "example"} <= contents.keys():
        raise ValueError(f"{path} was not written by a task or an example")
    if contents["format"] > FORMAT:
        raise ValueError(
            f"{path} has format {contents['format']}, and this version reads up to {FORMAT}: "
            "upgrade torchsparse3d"
        )
    if example not in (None, contents["example"]):
        raise ValueError(f"{path} belongs to {contents['example']}, not to {example}")
    return contents


def plain(value: object) -> Any:
    """As a checkpoint holds it: lists for sequences, and absolute names for paths."""
    if isinstance(value, os.PathLike):
        return str(Path(value).resolve())
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return list(map(plain, value))
    if hasattr(value, "tolist"):
        return value.tolist()
    if not isinstance(value, str | int | float | None):
        raise TypeError(f"a checkpoint holds only plain values, got {value!r}")
    return value


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps other runs out of the folder. The lock ends with the process, however that ends."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / ".lock"
    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"another run is using {folder}: choose another folder") from None
        except OSError as error:  # some cluster file systems have no locks
            warn(f"{folder} cannot be locked against other runs: {error}")
        os.register_at_fork(after_in_child=file.close)  # loader processes outlive a killed run
        try:
            yield
        finally:
            path.unlink(missing_ok=True)
