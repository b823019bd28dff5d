"""Hashes of word n-grams, sets of them, and MinHash signatures.

A word is a run of letters and digits, in lower case. In scripts that are written without spaces,
each character is a word.
"""

import functools
import re
import unicodedata

import numpy as np
import pyarrow as pa
import xxhash

from lmprep.prep.compiling import compiled, unsigned
from lmprep.prep.texts import read_only_buffers

SIGNATURE_LENGTH = 120

_ALONE = 1 << 31  # set on a character that is a word by itself
_TABLE_SIZE = 0x20000  # beyond it lie only ideographs, tags and private use
_UNSPACED = re.compile(  # Thai, Lao, Tibetan, Burmese; Khmer; kana and ideographs
    "[\u0e00-\u109f\u1780-\u17ff\u2e80-\u9fff\uf900-\ufaff\uff66-\uff9f]"
)
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_SEEDS = np.array([xxhash.xxh32_intdigest(b"", n) for n in range(2 * SIGNATURE_LENGTH)], np.uint32)


@functools.cache
def _letters() -> np.ndarray:
    """By code point: its lower case if it can be part of a word, else 0."""
    table = np.zeros(_TABLE_SIZE, np.uint32)
    for code, character in enumerate(map(chr, range(_TABLE_SIZE))):
        if unicodedata.category(character)[0] in "LNM":
            table[code] = ord(character.lower()[0]) | (_ALONE if _UNSPACED.match(character) else 0)
    return table


@compiled
def _mix(value: np.uint64) -> np.uint64:
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))


@compiled
def _hash_words(text: np.ndarray, letters: np.ndarray, words: np.ndarray) -> int:
    """Fill `words` from valid UTF-8, and say how many there are. It needs one place to spare."""
    count, at, word = 0, 0, np.uint64(0)
    while at < len(text):
        code = np.int64(text[unsigned(at)])
        at += 1
        if code >= 0x80:
            more = 1 + (code >= 0xE0) + (code >= 0xF0)
            code &= 0x3F >> more
            for _ in range(more):
                code = code << 6 | np.int64(text[at]) & 0x3F
                at += 1
        letter = np.int64(letters[unsigned(code)]) if code < len(letters) else code | _ALONE
        # The CPU cannot guess where a word ends, so this stores every time and does not branch.
        joins = (letter > 0) & (letter < _ALONE)
        words[unsigned(count)] = word
        count += (word != 0) > joins
        word = (word + np.uint64(letter)) * (_GOLDEN * np.uint64(joins))
        if letter >= _ALONE:
            words[count] = letter
            count += 1
    words[count] = word
    count += word != 0
    for number in range(count):
        words[number] = _mix(words[number])
    return count


@compiled
def _hash_ngrams(
    data: np.ndarray, bounds: np.ndarray, letters: np.ndarray, n: int, short_too: bool
) -> tuple[np.ndarray, np.ndarray]:
    hashes = np.empty((bounds[-1] - bounds[0]) // 2 + len(bounds), np.uint64)  # a word, a gap
    starts = np.zeros(len(bounds), np.int64)
    for document in range(len(bounds) - 1):
        words = hashes[starts[document] :]  # each n-gram then takes the place of its first word
        count = _hash_words(data[bounds[document] : bounds[document + 1]], letters, words)
        if n == 0:
            starts[document + 1] = starts[document] + count
            continue
        length = min(n, count) if short_too and count else n
        for first in range(count - length + 1):
            total = np.uint64(0)
            for offset in range(length):
                total = total * _GOLDEN + words[unsigned(first + offset)]
            words[first] = _mix(total)
        starts[document + 1] = starts[document] + max(count - length + 1, 0)
    return hashes[: starts[-1]], starts


def ngram_hashes(texts: pa.Array, n: int, *, short_too: bool) -> tuple[np.ndarray, np.ndarray]:
    """All the texts' hashes, and where each text's start. `short_too` hashes a short text whole.

    With `n` = 0 they are the hashes of the words, of which those of n-grams are made.
    """
    data, bounds = read_only_buffers(texts)
    return _hash_ngrams(data, bounds, _letters(), n, short_too)


def word_places(text: bytes) -> tuple[np.ndarray, np.ndarray]:
    """The byte at which each word of a text starts, and the one after its end."""
    codes, table = np.frombuffer(text.decode().encode("utf-32-le"), np.uint32), _letters()
    letters = np.where(codes < len(table), table.take(codes, mode="clip"), _ALONE)
    joins = (letters > 0) & (letters < _ALONE)
    continues = np.r_[False, joins[:-1] & joins[1:], False]
    places = np.append(np.flatnonzero(np.frombuffer(text, np.uint8) & 0xC0 != 0x80), len(text))
    return places[:-1][(letters > 0) & ~continues[:-1]], places[1:][(letters > 0) & ~continues[1:]]


@compiled
def _quotes(
    words: np.ndarray,
    starts: np.ndarray,
    known: np.ndarray,
    maybe: np.ndarray,
    shortest: int,
    longest: int,
) -> np.ndarray:
    found = [(0, 0, 0, 0)]  # gives the list its type
    for document in range(len(starts) - 1):
        start, stop = starts[document], starts[document + 1]
        least = min(shortest, stop - start)
        for first in range(start, stop - least + 1):
            total = np.uint64(0)
            for at in range(first, min(first + longest, stop)):
                total = total * _GOLDEN + words[unsigned(at)]
                if at - first + 1 >= least:
                    value = _mix(total)
                    bit = value & np.uint64(8 * len(maybe) - 1)
                    if maybe[bit >> np.uint64(3)] >> (bit & np.uint64(7)) & np.uint64(1):
                        place = min(int(np.searchsorted(known, value)), len(known) - 1)
                        if known[place] == value:
                            found.append((document, first - start, at - start, place))
    return np.array(found)[1:]


class PhraseSet:
    """Sorted hashes from `ngram_hashes`, of phrases of any lengths."""

    def __init__(self, hashes: np.ndarray) -> None:
        self._known = hashes
        # A bit for each hash spares most phrases the binary search, and fits the CPU's cache.
        maybe = np.zeros(1 << min(len(hashes).bit_length() + 6, 27), bool)
        maybe[hashes & np.uint64(len(maybe) - 1)] = True
        self._maybe = np.packbits(maybe, bitorder="little")

    def quotes(self, texts: pa.Array, shortest: int, longest: int) -> np.ndarray:
        """Where texts hold a phrase of these many words. A shorter text must be one whole.

        Each row has the number of the text, of its first and its last word, and of the phrase.
        """
        words, starts = ngram_hashes(texts, 0, short_too=False)
        return _quotes(words, starts, self._known, self._maybe, shortest, longest)


@compiled
def _least(
    hashes: np.ndarray, starts: np.ndarray, factors: np.ndarray, masks: np.ndarray
) -> np.ndarray:
    least = np.full((len(starts) - 1, len(factors)), 0xFFFFFFFF, np.uint32)
    for document in range(len(starts) - 1):
        row = least[document]
        for at in range(starts[document], starts[document + 1]):
            value = np.uint32(hashes[at])
            for k in range(len(factors)):
                row[k] = min(row[k], np.uint32(np.uint32(value ^ masks[k]) * factors[k]))
    return least


def minhashes(hashes: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """[texts, SIGNATURE_LENGTH]. Two rows agree in a column as often as their n-grams overlap."""
    return _least(hashes, starts, _SEEDS[:SIGNATURE_LENGTH] | 1, _SEEDS[SIGNATURE_LENGTH:])
