"""A bounded cache from a chunk's bytes to its ids. A hit always compares the bytes.

A slot is four words: two of key, then 12 bytes of ids, one of their count, and three of `limit`
(see `unigram`). A chunk of up to 15 bytes is its own key. Any other key is a hash; then, or if the
ids do not fit, the count is 0 and the third word points into `spill`, to count, bytes and ids.
"""

from typing import NamedTuple

import numpy as np

from lmprep.tokenize.compiled.batch import Batch
from lmprep.tokenize.compiled.machine import (
    MIX,
    compiled,
    inlined,
    load,
    load_bytes,
    prefetch,
    store,
)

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
    """The same entries in `SLOTS` slots. Buckets only divide, so none overflows."""
    grown = cache._replace(slots=_empty_slots(SLOTS), slot_words=4 * SLOTS)
    used = np.flatnonzero(cache.slots[1::4])
    entries = cache.slots.reshape(-1, 4)[used]
    buckets = _bucket.py_func(grown, entries[:, 0], entries[:, 1])
    grown.slots.reshape(-1, 4)[buckets // 4 + used % 2] = entries
    return grown


@inlined
def _short_key(cache: Cache, batch: Batch, start: int, size: int) -> tuple[int, int]:
    """For a size of 16, a key that no slot has."""
    high = load(batch.text, start + 8) & cache.masks[2 * size + 1] | size << 56
    return load(batch.text, start) & cache.masks[2 * size], high


@inlined
def _key(cache: Cache, batch: Batch, start: int, size: int, variant: int) -> tuple[int, int]:
    if size < 16 and not variant:
        return _short_key(cache, batch, start, size)
    low = 0
    for offset in range(0, size, 8):
        low = (low ^ low >> 29 ^ load_bytes(batch.text, start + offset, size - offset)) * MIX
    return low, variant << 16 | size


@inlined
def _bucket(cache: Cache, low: int, high: int) -> int:
    return (low * MIX ^ high) * MIX >> 32 & cache.slot_words - 8


@inlined
def _find(cache: Cache, bucket: int, low: int, high: int) -> tuple[int, bool]:
    """The bucket's first slot if it holds the key, else its second; and whether that one does."""
    slots = cache.slots
    slot = bucket + 4 * ((slots[bucket] ^ low) | (slots[bucket + 1] ^ high) != 0)
    return slot, (slots[slot] ^ low) | (slots[slot + 1] ^ high) == 0


@inlined
def look_ahead(cache: Cache, batch: Batch, start: int, chunks: int) -> None:
    """Work out the short keys of a block's chunks, and send for all their buckets at once."""
    for chunk in range(chunks):
        stop = batch.cuts[chunk]
        low, high = _short_key(cache, batch, start, min(stop - start, 16))
        bucket = _bucket(cache, low, high)
        prefetch(cache.slots, bucket)
        batch.keys[3 * chunk], batch.keys[3 * chunk + 1] = low, high
        batch.keys[3 * chunk + 2], start = bucket, stop


@inlined
def fetch_short(cache: Cache, batch: Batch, chunk: int, at: int) -> tuple[int, int]:
    """`fetch` for the commonest case, after `look_ahead`: key and ids are all in the slot."""
    keys = batch.keys
    slot, found = _find(cache, keys[3 * chunk + 2], keys[3 * chunk], keys[3 * chunk + 1])
    last = cache.slots[slot + 3] if found else 0
    store(batch.ids, at, cache.slots[slot + 2])
    store(batch.ids, at + cache.ids_per_word, last)
    return last >> 32 & 0xFF, last >> 40


@inlined
def fetch(
    cache: Cache, batch: Batch, start: int, size: int, variant: int, at: int
) -> tuple[int, int]:
    """Write a spilled chunk's ids from `at` on; return their count, or 0, and their limit."""
    low, high = _key(cache, batch, start, size, variant)
    slot, found = _find(cache, _bucket(cache, low, high), low, high)
    if not found:
        return 0, 0
    word = cache.slots[slot + 2]
    count = cache.spill[word]
    for offset in range(0, size, 8):
        word += 1
        if cache.spill[word] != load_bytes(batch.text, start + offset, size - offset):
            return 0, 0
    offset = 0
    while offset < count:
        word += 1
        store(batch.ids, at + offset, cache.spill[word])
        offset += cache.ids_per_word
    return count, cache.slots[slot + 3] >> 40


@compiled
def keep(
    cache: Cache, batch: Batch, start: int, size: int, variant: int, at: int, count: int, limit: int
) -> None:
    """Remember the `count` ids from `at` on as those of this chunk."""
    slots, spill = cache.slots, cache.spill
    if spill[0] + size + 2 > cache.spill_words:  # full: start again
        spill[0] = 1
        for index in range(cache.slot_words):
            slots[index] = 0
    low, high = _key(cache, batch, start, size, variant)
    slot, _ = _find(cache, _bucket(cache, low, high), low, high)
    if slots[(slot & ~4) + 1] == 0:  # the first slot keeps its early, so likely common, chunk
        slot &= ~4
    slots[slot], slots[slot + 1] = low, high
    if high >> 56 and 2 * count <= 3 * cache.ids_per_word:
        more = load(batch.ids, at + cache.ids_per_word) & 0xFFFFFFFF
        slots[slot + 2], slots[slot + 3] = load(batch.ids, at), more | count << 32 | limit << 40
        return
    word = spill[0]
    slots[slot + 2], slots[slot + 3], spill[word] = word, limit << 40, count
    for offset in range(0, size, 8):
        word += 1
        spill[word] = load_bytes(batch.text, start + offset, size - offset)
    offset = 0
    while offset < count:
        word += 1
        spill[word] = load(batch.ids, at + offset)
        offset += cache.ids_per_word
    spill[0] = word + 1
