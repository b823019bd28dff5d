"""The lines of texts that may be prose, by their last character and their words."""

from typing import Any

import numpy as np
import pyarrow as pa
from numba.cpython.unsafe import numbers

from lmprep.prep.compiling import inlined, unsigned, wide
from lmprep.prep.curation.signals.words.characters import (
    LINE_BREAK,
    SPACE,
    character_kinds,
    kernel,
    read_character,
)
from lmprep.prep.curation.signals.words.splitting import room_for
from lmprep.prep.texts import read_only_buffers

_EACH_BYTE, _HIGH_BITS = 0x0101010101010101, 0x8080808080808080
_trailing_zeros: Any = numbers.trailing_zeros


def prose_lines(
    texts: pa.Array, marks: str, fewest_words: int, longest_word: int
) -> tuple[pa.Array, np.ndarray]:
    """The stripped lines that end in one of the ASCII `marks`, and where each text's begin.

    Lines are those of `str.splitlines`, and words those of `str.split`.
    """
    data, bounds = read_only_buffers(texts)
    is_mark = np.isin(np.arange(256), list(marks.encode()))
    chars, ends = room_for(len(data), np.uint8), room_for(len(data) // fewest_words + 1, np.int64)
    counts, ends[0] = np.zeros(len(bounds), np.int64), 0
    limits = fewest_words, longest_word
    _copy_lines(data, bounds, character_kinds(), is_mark, *limits, chars, ends, counts[1:])
    lines = pa.LargeStringArray.from_buffers(counts.sum(), pa.py_buffer(ends), pa.py_buffer(chars))
    return lines, counts.cumsum()


@inlined
def _line_end(data: np.ndarray, at: int, stop: int, kinds: np.ndarray) -> tuple[int, int]:
    """Where the line ends, and where the next one starts."""
    while at < stop:
        while at + 8 <= stop:  # leap over printable ASCII, eight bytes at a time
            eight = unsigned(0)
            for offset in range(8):
                eight |= unsigned(data[unsigned(at + offset)]) << unsigned(8 * offset)
            others = (eight | eight - unsigned(0x20 * _EACH_BYTE)) & unsigned(_HIGH_BITS)
            if others:
                at += wide(_trailing_zeros(others)) >> 3
                break
            at += 8
        if at < stop:
            _, kind, after = read_character(data, at, kinds)
            if kind & LINE_BREAK:
                return at, after
            at = after
    return stop, stop


@inlined
def _stripped_end(data: np.ndarray, start: int, end: int, kinds: np.ndarray) -> int:
    while end > start:
        last = end - 1
        while data[unsigned(last)] & 0xC0 == 0x80:
            last -= 1
        if not read_character(data, last, kinds)[1] & SPACE:
            break
        end = last
    return end


@inlined
def _words(data: np.ndarray, at: int, end: int, kinds: np.ndarray, most: int) -> tuple[int, int]:
    """Where the first one starts, and their number; that is 0 if one has over `most` characters."""
    while read_character(data, at, kinds)[1] & SPACE:
        at = read_character(data, at, kinds)[2]
    start, words, length, longest = at, wide(0), wide(0), wide(0)
    while at < end:
        _, kind, at = read_character(data, at, kinds)
        length = (length + 1) * (kind & SPACE == 0)
        words, longest = words + (length == 1), max(longest, length)
    return start, words * (longest <= most)


@kernel
def _copy_lines(
    data: np.ndarray,
    bounds: np.ndarray,
    kinds: np.ndarray,
    is_mark: np.ndarray,
    fewest_words: int,
    longest_word: int,
    chars: np.ndarray,
    ends: np.ndarray,
    counts: np.ndarray,
) -> None:
    lines = size = wide(0)
    for row in range(len(counts)):
        following, stop = bounds[row], bounds[row + 1]
        while following < stop:
            start = following
            end, following = _line_end(data, start, stop, kinds)
            end = _stripped_end(data, start, end, kinds)
            if end > start and is_mark[data[unsigned(end - 1)]]:
                start, words = _words(data, start, end, kinds, longest_word)
                if words >= fewest_words:
                    for at in range(end - start):
                        chars[unsigned(size + at)] = data[unsigned(start + at)]
                    lines, size = lines + 1, size + end - start
                    ends[lines] = size
                    counts[row] += 1
