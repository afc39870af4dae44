"""A text file's lines as spans of one buffer: a string for each costs as much as parsing it."""

import dataclasses
import itertools
import json
import re
from collections.abc import Iterator

import numpy as np

_BLANK = b' \t\f,;|"\x1a\xc2\xa0'
_BLOCK = 2**14  # lines at once, which stay in the cache


@dataclasses.dataclass
class Lines:
    """Indexing with a slice or a mask selects lines, and shares the buffer."""

    data: bytearray  # UTF-8, with a newline before and after each line
    starts: np.ndarray
    ends: np.ndarray
    numbers: np.ndarray  # in the file, for messages

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, rows: slice | np.ndarray) -> "Lines":
        return Lines(self.data, self.starts[rows], self.ends[rows], self.numbers[rows])

    def __iter__(self) -> Iterator[str]:
        return itertools.chain.from_iterable(b.text().split("\n")[1:-1] for b in self.blocks())

    def blocks(self) -> Iterator["Lines"]:
        return (self[start : start + _BLOCK] for start in range(0, len(self), _BLOCK))

    def text(self) -> str:
        """With a newline before and after each line."""
        gaps = self.starts[1:] != self.ends[:-1] + 1
        runs = zip(self.starts[np.r_[True, gaps]].tolist(), self.ends[np.r_[gaps, True]].tolist())
        return b"\n".join([b"", *(self.data[start:end] for start, end in runs), b""]).decode()

    def at(self, row: int) -> str:
        return self.data[self.starts[row] : self.ends[row]].decode()

    def with_text(self, text: str) -> "Lines":
        """The same lines after an edit of their `text()`."""
        return dataclasses.replace(_split(text), numbers=self.numbers)

    def shorten(self, row: int, text: str) -> None:
        start, end = self.starts[row], self.ends[row]
        self.data[start:end] = text.encode().ljust(end - start)

    def containing(self, pattern: str, at_most: int | None = None) -> np.ndarray:
        """A mask. A pattern may start with the newline before a line."""
        found = itertools.islice(re.finditer(pattern.encode(), self.data), at_most)
        places = np.fromiter(map(re.Match.start, found), int)
        rows, mask = np.searchsorted(self.ends, places, "right"), np.zeros(len(self) + 1, bool)
        mask[rows[np.r_[self.starts, 0][rows] <= places + 1]] = True
        return mask[:-1]

    def fault(self, row: int, problem: str) -> ValueError:
        return ValueError(f"line {self.numbers[row]} {problem}: {self.at(row)[:60]!r}")


def decoded(data: bytes) -> str:
    return data.decode(json.detect_encoding(data), errors="replace")


def lines_of(data: bytes, first: int = 1, without: tuple[str, ...] = ()) -> Lines:
    """Those that hold something, after the patterns `without` are taken out."""
    text = f"\n{decoded(data)}\n"
    text = text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text
    for pattern in without:
        text = re.sub(pattern, " ", text)
    lines = _split(text, first)
    letters = np.frombuffer(lines.data, np.uint8)
    if np.isin(letters[lines.starts], list(_BLANK)).any():
        return lines[np.diff(_newlines(lines.data.translate(None, _BLANK))) > 1]
    return lines[lines.ends > lines.starts]


def _split(text: str, first: int = 1) -> Lines:
    data = bytearray(text, "utf-8")
    breaks = _newlines(data)
    return Lines(data, breaks[:-1] + 1, breaks[1:], np.arange(first, first + len(breaks) - 1))


def _newlines(data: bytearray) -> np.ndarray:
    return np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n"))
