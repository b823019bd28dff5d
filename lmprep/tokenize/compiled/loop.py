"""The loops over documents and chunks: one for BPE, and one for unigram.

Each writes the ids to `work.ids`, and to `ends` the byte at which each document's ids end.
A `bos_id` of -1 means none.
"""

import numpy as np

from lmprep.prep.compiling import inlined, pasted, wide
from lmprep.tokenize.compiled.batch import Text, Work, list_chunks
from lmprep.tokenize.compiled.bpe import BpeTables, merge_chunk
from lmprep.tokenize.compiled.cache import (
    MAX_CHUNK_BYTES,
    Block,
    Cache,
    fetch,
    fetch_short,
    keep,
    look_ahead,
)
from lmprep.tokenize.compiled.machine import kernel, store
from lmprep.tokenize.compiled.unigram import UnigramTables, best_path, replay, rounding_class


@kernel
def encode_with_bpe(
    tables: BpeTables,
    cache: Cache,
    text: Text,
    work: Work,
    block: Block,
    bos_id: int,
    eod_id: int,
    ends: np.ndarray,
) -> None:
    at = wide(0)
    for document in range(len(ends)):
        start, stop = text.starts[document], text.stops[document]
        store(work.ids, at, bos_id)
        at += tables.id_bytes * (bos_id >= 0)
        while start < stop:
            chunks = list_chunks(text.cuts, start, stop, block.edges)
            look_ahead(cache.slots, work.text, block, chunks)
            chunk = wide(0)
            while chunk < chunks:
                chunk, at = _cached_run(cache.slots, block.keys, chunk, chunks, work.ids, at)
                if chunk < chunks:
                    start, chunk = block.edges[chunk], chunk + 1
                    at += _bpe_chunk(tables, cache, work, start, block.edges[chunk] - start, at)
            start = block.edges[chunks]
        store(work.ids, at, eod_id)
        ends[document] = at = at + tables.id_bytes


@inlined
def _cached_run(
    slots: np.ndarray, keys: np.ndarray, first: int, chunks: int, ids: np.ndarray, at: int
) -> tuple[int, int]:
    """Write ids up to the first chunk that `fetch_short` misses; return that chunk, and `at`.

    As a loop of its own, with no call inside, it keeps its variables in registers.
    """
    for chunk in range(first, chunks):
        count, _ = fetch_short(slots, keys, chunk, ids, at)
        if count == 0:
            return chunk, at
        at += count
    return chunks, at


@pasted
def _bpe_chunk(tables: BpeTables, cache: Cache, work: Work, start: int, size: int, at: int) -> int:
    """The bytes of ids written for a chunk that `fetch_short` did not find."""
    plain, count = wide(0), 0
    if size <= MAX_CHUNK_BYTES:
        count, _ = fetch(cache, work, start, size, plain, at)
    if count == 0:
        count = merge_chunk(tables, work, start, size, at) - at
        if count and size <= MAX_CHUNK_BYTES:
            keep(cache, work, start, size, plain, at, count, plain)
    return count


@kernel
def encode_with_unigram(
    tables: UnigramTables,
    cache: Cache,
    text: Text,
    work: Work,
    block: Block,
    bos_id: int,
    eod_id: int,
    ends: np.ndarray,
) -> None:
    at = wide(0)
    for document in range(len(ends)):
        start, stop, score = text.starts[document], text.stops[document], np.float32(0)
        store(work.ids, at, bos_id)
        at += tables.id_bytes * (bos_id >= 0)
        while start < stop:
            chunks = list_chunks(text.cuts, start, stop, block.edges)
            look_ahead(cache.slots, work.text, block, chunks)
            at, score = _unigram_block(tables, cache, work, block, chunks, at, score)
            start = block.edges[chunks]
        store(work.ids, at, eod_id)
        ends[document] = at = at + tables.id_bytes


@pasted
def _unigram_block(
    tables: UnigramTables,
    cache: Cache,
    work: Work,
    block: Block,
    chunks: int,
    at: int,
    score: np.float32,
) -> tuple[int, np.float32]:
    """Most chunks need only a bound on the score, so it is brought up to date only for the rest."""
    summed, bound = at, int(abs(score)) + 1
    for chunk in range(chunks):
        count, limit = fetch_short(cache.slots, block.keys, chunk, work.ids, at)
        if count and bound + (at - summed) * tables.worst < limit:
            at += count
            continue
        start, stop = block.edges[chunk], block.edges[chunk + 1]
        score = replay(tables, work.ids, summed, at, score)
        count, score = _unigram_chunk(
            tables, cache, work, start, stop - start, at, score, count, limit
        )
        at += count
        summed, bound = at, int(abs(score)) + 1
    return at, replay(tables, work.ids, summed, at, score)


@pasted
def _unigram_chunk(
    tables: UnigramTables,
    cache: Cache,
    work: Work,
    start: int,
    size: int,
    at: int,
    score: np.float32,
    count: int,
    limit: int,
) -> tuple[int, np.float32]:
    """Try the path from score 0, which `fetch_short` may have found; then this rounding class's."""
    variant = wide(0)
    if size <= MAX_CHUNK_BYTES:
        if count == 0:
            count, limit = fetch(cache, work, start, size, variant, at)
        if count == 0:
            stop, _, limit = best_path(tables, work, start, size, at, np.float32(0))
            count = stop - at
            keep(cache, work, start, size, variant, at, count, limit)
        if abs(score) < limit:
            return count, replay(tables, work.ids, at, at + count, score)
        variant = rounding_class(score) if score < 0 else variant
    if variant:
        count, limit = fetch(cache, work, start, size, variant, at)
        if abs(score) < limit:
            return count, replay(tables, work.ids, at, at + count, score)
    stop, after, limit = best_path(tables, work, start, size, at, score)
    if variant and abs(score) < limit:
        keep(cache, work, start, size, variant, at, stop - at, limit)
    return stop - at, after
