"""Texts as sequences of words, each word one integer."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from lmprep.prep.compiling import inlined, unsigned, wide
from lmprep.prep.curation.signals.words.characters import (
    LETTER,
    LINE_BREAK,
    NOT_PUNCTUATION,
    REAL,
    SPACE,
    TERMINAL,
    character_kinds,
    kernel,
    read_character,
)
from lmprep.prep.curation.signals.words.cuts import CUT, cut_words
from lmprep.prep.curation.signals.words.irregular import WORD, hashed, irregular_table, word_ends
from lmprep.prep.texts import read_only_buffers

# From the top, a word has 32 bits of hash, 27 of length, STARTS_LINE, and its characters' kinds.
STARTS_LINE = 1 << 4
_INHERITED = LETTER | REAL | NOT_PUNCTUATION | TERMINAL
_LENGTH_SHIFT, _LONGEST = 5, (1 << 27) - 1


@dataclass(frozen=True)
class Words:
    """Text n has `words[starts[n] : starts[n + 1]]`."""

    words: np.ndarray
    starts: np.ndarray


def room_for(count: int, dtype: type) -> np.ndarray:
    """From Arrow's pool, which reuses its pages. NumPy would get new ones for each batch."""
    return np.frombuffer(pa.allocate_buffer(count * np.dtype(dtype).itemsize), dtype)


def split_words(texts: pa.Array, rows: np.ndarray) -> Words:
    """The words of these rows, which ascend. Other texts get none."""
    data, bounds = read_only_buffers(texts)
    sizes = np.diff(bounds)[rows]
    words = room_for(sizes.sum(), np.int64)  # one a byte; only what is used takes memory
    run = room_for(sizes.max(initial=0) + 1, np.int64)
    counts = np.zeros(len(bounds), np.int64)
    _split_texts(data, bounds, rows, character_kinds(), irregular_table(), run, words, counts[1:])
    return Words(words, counts.cumsum())


@inlined
def word_length(word: int) -> int:
    return word >> _LENGTH_SHIFT & _LONGEST


@inlined
def _word(value: int, length: int, kinds: int) -> int:
    return value & -(1 << 32) | min(length, _LONGEST) << _LENGTH_SHIFT | kinds & _INHERITED


@inlined
def _add_cut_words(run: np.ndarray, length: int, words: np.ndarray, count: int) -> int:
    value, kinds, start = wide(WORD), wide(0), wide(0)
    for at in range(length):
        value, kinds = hashed(value, run[unsigned(at)] >> 32), kinds | run[unsigned(at)]
        if run[unsigned(at + 1)] & CUT:
            words[unsigned(count)] = _word(value, at + 1 - start, kinds)
            value, kinds, start, count = WORD, 0, at + 1, count + 1
    return count


@kernel
def _split_texts(
    data: np.ndarray,
    bounds: np.ndarray,
    rows: np.ndarray,
    kinds: np.ndarray,
    table: np.ndarray,
    run: np.ndarray,
    words: np.ndarray,
    counts: np.ndarray,
) -> None:
    count = wide(0)
    for row in rows:
        at, stop, before, starts_line = bounds[row], bounds[row + 1], count, True
        while at < stop:
            value, length, shared, kind = wide(WORD), wide(0), wide(-1), wide(0)
            while at < stop:
                point, kind, at = read_character(data, at, kinds)
                if kind & SPACE:
                    break
                run[unsigned(length)] = point << 32 | kind
                value, length, shared = hashed(value, point), length + 1, shared & kind
            if length:
                first, ends = count, word_ends(table, value)
                if shared & LETTER and not ends:  # most runs are one plain word
                    words[unsigned(count)] = _word(value, length, shared)
                    count += 1
                else:
                    cut_words(run, length, ends, table)
                    count = _add_cut_words(run, length, words, count)
                words[unsigned(first)] |= STARTS_LINE * starts_line
                starts_line = False
            starts_line |= kind & LINE_BREAK != 0
        counts[row] = count - before
