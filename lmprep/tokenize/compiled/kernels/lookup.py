"""Finding and keeping chunks in a `Cache`, whose module describes the slots."""

from lmprep.tokenize.compiled.batch import Batch
from lmprep.tokenize.compiled.cache import Cache
from lmprep.tokenize.compiled.kernels.machine import (
    MIX,
    compiled,
    inlined,
    load,
    load_bytes,
    prefetch,
    store,
)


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


@inlined
def move_entries(cache: Cache, grown: Cache) -> int:
    """Into a larger, empty cache. Buckets only divide, so none overflows."""
    for slot in range(0, cache.slot_words, 4):
        if cache.slots[slot + 1]:
            place = _bucket(grown, cache.slots[slot], cache.slots[slot + 1]) + (slot & 4)
            for word in range(4):
                grown.slots[place + word] = cache.slots[slot + word]
    return 0
