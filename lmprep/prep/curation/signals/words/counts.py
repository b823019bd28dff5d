"""Counts of kinds of words, of sentences and of characters."""

import functools

import numpy as np
import pyarrow as pa

from lmprep.prep.compiling import unsigned, wide
from lmprep.prep.curation.signals.words.characters import (
    LETTER,
    NOT_PUNCTUATION,
    NUMBER,
    REAL,
    TERMINAL,
    character_kinds,
    kernel,
    read_character,
)
from lmprep.prep.curation.signals.words.splitting import (
    STARTS_LINE,
    Words,
    split_words,
    word_length,
)
from lmprep.prep.texts import read_only_buffers

STOP_WORDS = "the be to of and that have with"


@functools.cache
def _stop_words() -> tuple[int, ...]:
    found = split_words(pa.array([STOP_WORDS]), np.arange(1))
    return tuple(int(word) | STARTS_LINE for word in found.words[: found.starts[1]])


def count_words(words: Words, rows: np.ndarray) -> dict[str, np.ndarray]:
    names = ("words", "real_words", "real_chars", "letter_words", "stop_words", "sentences")
    counts = np.zeros((len(names), len(rows)), np.int64)
    _count_words(words.words, words.starts, rows, _stop_words(), counts)
    return dict(zip(names, counts, strict=True))


@kernel
def _count_words(
    words: np.ndarray, starts: np.ndarray, rows: np.ndarray, stops: tuple, counts: np.ndarray
) -> None:
    for place, row in enumerate(rows):
        real = real_chars = with_letter = stops_seen = sentences = 0
        ended = False
        for at in range(starts[row], starts[row + 1]):
            word = words[unsigned(at)]
            real += word & REAL != 0
            real_chars += word_length(word) * (word & REAL != 0)
            with_letter += word & LETTER != 0
            for bit in range(len(stops)):
                stops_seen |= wide(word | STARTS_LINE == stops[bit]) << bit
            # After a terminal mark, the next word that is not punctuation begins a sentence.
            terminal = (word & TERMINAL != 0) & (word_length(word) == 1)
            begins = (word & STARTS_LINE != 0) | ended & (word & NOT_PUNCTUATION != 0)
            sentences += begins
            ended = terminal | ended & (not begins)
        counts[0, place], counts[1, place] = starts[row + 1] - starts[row], real
        counts[2, place], counts[3, place], counts[5, place] = real_chars, with_letter, sentences
        for bit in range(len(stops)):
            counts[4, place] += stops_seen >> bit & 1


def count_alphanumerics(texts: pa.Array, rows: np.ndarray) -> np.ndarray:
    counts = np.zeros(len(rows), np.int64)
    _count_alphanumerics(*read_only_buffers(texts), rows, character_kinds(), counts)
    return counts


@kernel
def _count_alphanumerics(
    data: np.ndarray, bounds: np.ndarray, rows: np.ndarray, kinds: np.ndarray, counts: np.ndarray
) -> None:
    for place, row in enumerate(rows):
        at, stop, count = bounds[row], bounds[row + 1], 0
        while at < stop:
            _, kind, at = read_character(data, at, kinds)
            count += kind & (LETTER | NUMBER) != 0
        counts[place] = count
