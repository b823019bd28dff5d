"""A bounded cache from a chunk's bytes to its ids. A hit always compares the bytes.

A slot is four words: two of key, then 12 bytes of ids, one of their count, and three of `limit`
(see `kernels.unigram`). A chunk of up to 15 bytes is its own key. Any other key is a hash; then,
or if the ids do not fit, the count is 0 and the third word points into `spill`, to count, bytes
and ids.
"""

from typing import NamedTuple

import numpy as np

from lmprep.tokenize.compiled.native import call

SLOTS = 1 << 20
SPILL_WORDS = 1 << 22
MAX_CHUNK_BYTES = 512
GROW_AFTER_BYTES = 9_000_000


class Cache(NamedTuple):
    slots: np.ndarray
    slot_words: int
    spill: np.ndarray  # its first word counts the words in use
    spill_words: int
    ids_per_word: int
    masks: np.ndarray  # for each size up to 16, two words that keep so many bytes


def _empty_slots(count: int) -> np.ndarray:
    zeros = np.zeros(4 * count + 8, np.int64)
    return zeros[-zeros.ctypes.data // 8 % 8 :][: 4 * count]  # a bucket of two is one cache line


def make_cache(dtype: np.dtype) -> Cache:
    """Small at first: clearing the whole table takes longer than encoding a few megabytes."""
    slots, spill = _empty_slots(SLOTS // 8), np.empty(SPILL_WORDS, np.int64)
    spill[0] = 1
    masks = (np.tri(17, 16, -1, np.uint8) * 0xFF).view(np.int64).ravel()
    masks[-2:] = 0
    return Cache(slots, len(slots), spill, len(spill), 8 // dtype.itemsize, masks)


def full_sized(cache: Cache) -> Cache:
    """The same entries in `SLOTS` slots."""
    grown = cache._replace(slots=_empty_slots(SLOTS), slot_words=4 * SLOTS)
    call("lookup.move_entries", cache, grown)
    return grown
