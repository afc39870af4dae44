"""Finds a data set's files, and matches them with the ids of a split list."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

import numpy as np

from .kitti_labels import text_lines

# Below this share of a scan's points, a data set says that it kept or labelled nearly none.
NEARLY_NONE = 0.05
_LARGEST_ROUNDING = 1e-5  # of a cloud's extent
POINT_SUFFIXES = (
    *(".las", ".laz", ".ply", ".pcd", ".bin", ".npy", ".npz"),
    *(".xyz", ".pts", ".csv", ".tsv", ".txt", ".asc", ".xyzn", ".xyzrgb"),
)


def survives_float32(points: np.ndarray) -> bool:
    """Whether finite `[P, 3]` points keep their shape, as survey coordinates do not."""
    rounding, extent = np.abs(points.astype(np.float32) - points).max(), np.ptp(points, 0).max()
    return bool(rounding <= _LARGEST_ROUNDING * (extent or 1))


def files_in(folder: Path, suffixes: Collection[str]) -> list[Path]:
    """In name order, without hidden files. A broken link counts, so that reading it fails."""
    return sorted(
        path
        for path in folder.glob("[!.]*")
        if path.suffix.lower() in suffixes and not path.is_dir()
    )


def files_below(folder: Path, suffixes: Collection[str]) -> list[Path]:
    """`files_in` the folder and all below it, through symbolic links too."""
    if not folder.is_dir():
        raise FileNotFoundError(f"{folder} is not a folder")
    return sorted(path for own in _folders(folder, ()) for path in files_in(own, suffixes))


def _folders(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    if (real := folder.resolve()) in above:  # a link that leads back up
        return
    yield folder
    check_links(folder)
    for entry in list(os.scandir(folder)):
        if entry.is_dir():
            yield from _folders(Path(entry), (*above, real))


def check_links(folder: Path) -> None:
    """A link to a disk that is not mounted would only make the data set smaller."""
    for entry in list(os.scandir(folder)):
        if entry.is_symlink() and not entry.name.startswith(".") and not os.path.exists(entry):
            raise FileNotFoundError(f"{entry.path} links to {os.readlink(entry)}, which is missing")


def listing(names: Iterable[object]) -> str:
    """Such as "Bus (12), Tram (3)", the commonest first."""
    counts = Counter(names).most_common()
    shown = [f"{name} ({count:,})" for name, count in counts[:20]] + ["..."] * (len(counts) > 20)
    return ", ".join(shown) or "none"


class Names:
    """The names of a folder's frames or sequences. A number may be padded otherwise than there."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = set(names)
        self.have_digits = all(any(map(str.isdigit, name)) for name in self._names)
        self._padded: dict[int, list[str]] = {}
        for name in filter(str.isdecimal, sorted(self._names)):
            self._padded.setdefault(int(name), []).append(name)

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def spelled(self, name: str, digits: int = 6) -> str:
        """As the folder spells it; if it is not there, a number is padded to `digits`."""
        if name in self or not name.isdecimal():
            return name
        found = self._padded.get(int(name), [])
        if len(found) > 1 and name.zfill(digits) not in found:
            raise ValueError(f"{name} could be any of {', '.join(found)}")
        return found[0] if len(found) == 1 else name.zfill(digits)


def read_split(path: Path, frames: Names) -> list[str]:
    """One frame id or file name a line, below an optional title."""
    if not path.is_file():
        present = ", ".join(sorted(other.stem for other in path.parent.glob("*.txt"))) or "none"
        raise FileNotFoundError(f"there is no split {path}; that folder has: {present}")
    lines: dict[str, int] = {}
    for number, text in text_lines(path):
        word = text.strip(",;\"' \t")
        word = word if word in frames else re.sub(r"\.[A-Za-z]\w{1,3}$", "", word)
        name = frames.spelled(word)
        if name not in frames and not name.isdecimal():
            if not lines and frames.have_digits and not any(map(str.isdigit, text)):
                continue
            raise ValueError(
                f"{path}, line {number}: expected a frame id, which is a scan's name, got {text!r}"
            )
        if (first := lines.setdefault(name, number)) != number:
            raise ValueError(f"{path}, line {number}: frame {word} is on line {first} too")
    if not lines:
        raise ValueError(f"{path} lists no frames")
    return list(lines)
