"""A text file's lines as spans of one buffer: a string for each costs as much as parsing it."""

import dataclasses
import itertools
import json
import re
from collections.abc import Iterator

import numpy as np

_BLANK = b' \t\f,;|"\x1a\xc2\xa0\n'
_BLOCK = 2**14  # lines at once, which stay in the cache


@dataclasses.dataclass
class Lines:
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
        gaps = self.starts[1:] != self.ends[:-1] + 1
        runs = zip(self.starts[np.r_[True, gaps]].tolist(), self.ends[np.r_[gaps, True]].tolist())
        return b"\n".join([b"", *(self.data[start:end] for start, end in runs), b""]).decode()

    def at(self, row: int) -> str:
        return self.data[self.starts[row] : self.ends[row]].decode()

    def shorten(self, row: int, text: str) -> None:
        start, end = self.starts[row], self.ends[row]
        self.data[start:end] = text.encode().ljust(end - start)

    def containing(self, pattern: str, at_most: int | None = None) -> np.ndarray:
        """A mask. A pattern may start with the newline before a line."""
        found = itertools.islice(re.finditer(pattern.encode(), self.data), at_most)
        places = np.array([match.start() for match in found], int)
        rows, mask = np.searchsorted(self.ends, places, "right"), np.zeros(len(self) + 1, bool)
        mask[rows[np.r_[self.starts, 0][rows] <= places + 1]] = True
        return mask[:-1]

    def longer_than(self, width: int, delimiter: str) -> np.ndarray:
        """A mask of the lines that may hold more than separators after `width` cells."""
        letters = np.frombuffer(self.data, np.uint8)
        marks = np.flatnonzero(letters == ord(delimiter))
        if b'"' in self.data:
            is_quoted = np.logical_xor.accumulate(letters == ord('"'))
            marks = marks if is_quoted[self.ends].any() else marks[~is_quoted[marks]]
        first = np.searchsorted(marks, self.starts) + width - 1
        more = np.searchsorted(marks, self.ends) - first
        return (more > 0) & (self.ends - np.r_[marks, 0].take(first, mode="clip") > more)

    def fault(self, row: int, problem: str) -> ValueError:
        return ValueError(f"line {self.numbers[row]} {problem}: {self.at(row)[:60]!r}")


def lines_of(data: bytes, first: int = 1, without: tuple[str, ...] = ()) -> Lines:
    """Those that hold something, after the patterns `without` are taken out."""
    text = f"\n{data.decode(json.detect_encoding(data), errors='replace')}\n"
    text = text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text
    for pattern in without:
        text = re.sub(pattern, " ", text)
    buffer = bytearray(text, "utf-8")
    letters = np.frombuffer(buffer, np.uint8)
    breaks = np.flatnonzero(letters == ord("\n"))
    starts, ends = breaks[:-1] + 1, breaks[1:]
    blank = np.isin(letters[starts], list(_BLANK)) & np.isin(letters[ends - 1], list(_BLANK))
    spans = zip(starts[blank].tolist(), ends[blank].tolist())
    blank[blank] = [not buffer[start:end].strip(_BLANK) for start, end in spans]
    return Lines(buffer, starts, ends, np.arange(first, first + len(starts)))[~blank]
