"""A bounded cache from a chunk's bytes to the bytes of its ids. A hit always compares the bytes.

A slot is four words: two of key, then 12 bytes of ids, one of their count, and three of `limit`
(see `unigram`). A chunk of up to 15 bytes is its own key. Any other key is a hash; then, or if the
ids do not fit, the count is 0 and the third word points into `spill`, to count, bytes and ids.
"""

from typing import NamedTuple

import numpy as np

from lmprep.prep.compiling import called, inlined, unsigned
from lmprep.tokenize.compiled.batch import BLOCK, Work
from lmprep.tokenize.compiled.machine import (
    hash_bytes,
    kernel,
    load,
    load_bytes,
    mixed,
    prefetch,
    store,
)

SLOTS = 1 << 20
SPILL_WORDS = 1 << 22
MAX_CHUNK_BYTES = 512
GROW_AFTER_BYTES = 9_000_000

# For each size up to 15, two words that keep so many bytes; for 16, none.
_MASKS = (np.tri(17, 16, -1, np.uint8) * 0xFF).view(np.int64).ravel()
_MASKS[-2:] = 0


class Cache(NamedTuple):
    slots: np.ndarray
    spill: np.ndarray  # its first word counts the words in use


class Block(NamedTuple):
    """The chunks that are looked up together."""

    edges: np.ndarray  # int64: chunk n lies between edges n and n + 1
    keys: np.ndarray  # int64: for each chunk, two words of key and a bucket


def make_block() -> Block:
    return Block(np.empty(BLOCK + 64, np.int64), np.empty(3 * (BLOCK + 64), np.int64))


def _empty_slots(count: int) -> np.ndarray:
    zeros = np.zeros(4 * count + 8, np.int64)
    return zeros[-zeros.ctypes.data // 8 % 8 :][: 4 * count]  # a bucket of two is one cache line


def make_cache() -> Cache:
    """Small at first: clearing the whole table takes longer than encoding a few megabytes."""
    spill = np.empty(SPILL_WORDS, np.int64)
    spill[0] = 1
    return Cache(_empty_slots(SLOTS // 8), spill)


def full_sized(cache: Cache) -> Cache:
    """The same entries in `SLOTS` slots."""
    grown = _empty_slots(SLOTS)
    _move_entries(cache.slots, grown)
    return Cache(grown, cache.spill)


@kernel
def _move_entries(slots: np.ndarray, grown: np.ndarray) -> None:
    """Buckets only divide, so none overflows."""
    for slot in range(0, len(slots), 4):
        if slots[slot + 1]:
            place = _bucket(grown, slots[slot], slots[slot + 1]) + (slot & 4)
            for word in range(4):
                grown[place + word] = slots[slot + word]


@inlined
def _short_key(text: np.ndarray, start: int, size: int) -> tuple[int, int]:
    """For a size of 16, a key that no slot has."""
    high = load(text, start + 8) & _MASKS[unsigned(2 * size + 1)] | size << 56
    return load(text, start) & _MASKS[unsigned(2 * size)], high


@inlined
def _key(text: np.ndarray, start: int, size: int, variant: int) -> tuple[int, int]:
    if size < 16 and not variant:
        return _short_key(text, start, size)
    return hash_bytes(text, start, size), variant << 16 | size


@inlined
def _bucket(slots: np.ndarray, low: int, high: int) -> int:
    return mixed(mixed(low) ^ high) >> 32 & len(slots) - 8


@inlined
def _holds(slots: np.ndarray, slot: int, low: int, high: int) -> bool:
    return (slots[unsigned(slot)] ^ low) | (slots[unsigned(slot + 1)] ^ high) == 0


@inlined
def _find(slots: np.ndarray, bucket: int, low: int, high: int) -> tuple[int, bool]:
    """The bucket's first slot if it holds the key, else its second; and whether that one does."""
    slot = bucket + 4 * (not _holds(slots, bucket, low, high))
    return slot, _holds(slots, slot, low, high)


@inlined
def look_ahead(slots: np.ndarray, text: np.ndarray, block: Block, chunks: int) -> None:
    """Work out the short keys of a block's chunks, and prefetch all their buckets at once."""
    edges, keys = block
    for chunk in range(chunks):
        start = edges[chunk]
        low, high = _short_key(text, start, min(edges[unsigned(chunk + 1)] - start, 16))
        bucket, place = _bucket(slots, low, high), 3 * chunk
        prefetch(slots, bucket)
        keys[unsigned(place)], keys[unsigned(place + 1)] = low, high
        keys[unsigned(place + 2)] = bucket


@inlined
def fetch_short(
    slots: np.ndarray, keys: np.ndarray, chunk: int, ids: np.ndarray, at: int
) -> tuple[int, int]:
    """`fetch` for the commonest case, after `look_ahead`: key and ids are all in the slot."""
    low, high = keys[unsigned(3 * chunk)], keys[unsigned(3 * chunk + 1)]
    slot, found = _find(slots, keys[unsigned(3 * chunk + 2)], low, high)
    last = slots[unsigned(slot + 3)] if found else 0
    store(ids, at, slots[unsigned(slot + 2)])
    store(ids, at + 8, last)
    return last >> 32 & 0xFF, last >> 40


@inlined
def fetch(
    cache: Cache, work: Work, start: int, size: int, variant: int, at: int
) -> tuple[int, int]:
    """Write a spilled chunk's ids from `at` on; return their bytes, or 0, and their limit."""
    slots, spill = cache
    low, high = _key(work.text, start, size, variant)
    slot, found = _find(slots, _bucket(slots, low, high), low, high)
    if not found:
        return 0, 0
    word = slots[slot + 2]
    count = spill[word]
    for offset in range(0, size, 8):
        word += 1
        if spill[word] != load_bytes(work.text, start + offset, size - offset):
            return 0, 0
    for offset in range(0, count, 8):
        word += 1
        store(work.ids, at + offset, spill[word])
    return count, slots[slot + 3] >> 40


@called
def keep(
    cache: Cache, work: Work, start: int, size: int, variant: int, at: int, count: int, limit: int
) -> None:
    """Remember the `count` bytes of ids from `at` on as those of this chunk."""
    slots, spill = cache
    if spill[0] + size + 2 > len(spill):  # full: start again
        spill[0] = 1
        for index in range(len(slots)):
            slots[index] = 0
    low, high = _key(work.text, start, size, variant)
    slot, _ = _find(slots, _bucket(slots, low, high), low, high)
    if slots[(slot & ~4) + 1] == 0:  # the first slot keeps its early, so likely common, chunk
        slot &= ~4
    slots[slot], slots[slot + 1] = low, high
    if high >> 56 and count <= 12:
        more = load(work.ids, at + 8) & 0xFFFFFFFF
        slots[slot + 2], slots[slot + 3] = load(work.ids, at), more | count << 32 | limit << 40
        return
    word = spill[0]
    slots[slot + 2], slots[slot + 3], spill[word] = word, limit << 40, count
    for offset in range(0, size, 8):
        word += 1
        spill[word] = load_bytes(work.text, start + offset, size - offset)
    for offset in range(0, count, 8):
        word += 1
        spill[word] = load(work.ids, at + offset)
    spill[0] = word + 1
