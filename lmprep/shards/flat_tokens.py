"""One source's split as a single flat sequence of tokens, over any number of files."""

import sys
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from lmprep.shards.formats.token_files import TokenFileReader

CHUNK_TOKENS = 1 << 22


class ReaderSpan(NamedTuple):
    """A `FileSpan` whose file is ready to read."""

    reader: TokenFileReader
    start: int
    stop: int


class FlatTokens:
    """Spans of token files laid end to end. Ids come back as `dtype`."""

    def __init__(self, spans: Sequence[ReaderSpan], dtype: str) -> None:
        self.dtype = np.dtype(dtype)
        self._spans = spans
        self._bounds = np.cumsum([0, *(stop - start for _, start, stop in spans)])
        self.tokens = int(self._bounds[-1])
        self._shifts = np.array([span.start for span in spans], np.int64) - self._bounds[:-1]
        numbers: dict[TokenFileReader, int] = {}
        self._files = np.array([numbers.setdefault(s.reader, len(numbers)) for s in spans])
        self._readers = list(numbers)

    def locate(self, start: int, stop: int) -> Iterator[ReaderSpan]:
        """The spans of files that hold tokens `start` up to `stop`."""
        self._check_range(start, stop)
        while start < stop:
            number = int(self._bounds.searchsorted(start, "right")) - 1
            end, shift = min(stop, int(self._bounds[number + 1])), int(self._shifts[number])
            yield ReaderSpan(self._spans[number].reader, start + shift, end + shift)
            start = end

    def read(self, start: int, stop: int) -> np.ndarray:
        parts = [reader.read(first, last) for reader, first, last in self.locate(start, stop)]
        if len(parts) == 1 and parts[0].flags.owndata:
            return parts[0].astype(self.dtype, copy=False)
        return np.concatenate(parts or [np.empty(0)], dtype=self.dtype, casting="unsafe")

    def chunks(self, start: int = 0, stop: int | None = None) -> Iterator[np.ndarray]:
        """A range of any length, a few MB at a time."""
        stop = self.tokens if stop is None else stop
        for first in range(start, stop, CHUNK_TOKENS):
            yield self.read(first, min(first + CHUNK_TOKENS, stop))

    def gather(self, starts: np.ndarray, length: int) -> np.ndarray:
        """The windows of `length` tokens at `starts`. Ask for many at once: calls have a cost."""
        starts = np.asarray(starts, np.int64)
        if not len(starts) or not length:
            return np.empty((len(starts), length), self.dtype)
        self._check_range(int(starts.min()), int(starts.max()) + length)
        if len(self._spans) == 1:
            found = self._readers[0].gather(starts + self._shifts[0], length)
            return found.astype(self.dtype, copy=False)

        windows = np.empty((len(starts), length), self.dtype)
        spans = self._bounds.searchsorted(starts, "right") - 1
        places = starts + self._shifts[spans]
        files = np.where(starts + length <= self._bounds[spans + 1], self._files[spans], -1)
        order = files.argsort()
        files = files[order]
        edges = (files[1:] != files[:-1]).nonzero()[0] + 1
        for first, last in pairwise([0, *edges.tolist(), len(order)]):
            rows = order[first:last]
            if files[first] >= 0:
                windows[rows] = self._readers[files[first]].gather(places[rows], length)
            else:  # the rare windows that cross from one span into the next
                windows[rows] = [self.read(at, at + length) for at in starts[rows].tolist()]
        return windows

    def _check_range(self, start: int, stop: int) -> None:
        if not 0 <= start <= stop <= self.tokens:
            raise IndexError(f"tokens {start} to {stop} are not within 0 to {self.tokens}")


def document_batches(
    bounds: np.ndarray, tokens: int | None = None, most_documents: int = sys.maxsize
) -> Iterator[tuple[int, int]]:
    """Cut documents into ranges (first, last + 1) of about so many tokens, or CHUNK_TOKENS."""
    first, tokens = 0, tokens or CHUNK_TOKENS
    while first < len(bounds) - 1:
        fitting = int(bounds.searchsorted(bounds[first] + tokens, "right")) - 1 - first
        last = first + min(max(fitting, 1), most_documents)
        yield first, last
        first = last
