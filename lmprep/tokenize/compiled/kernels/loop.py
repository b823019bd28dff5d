"""The loop over documents and chunks."""

import numpy as np

from lmprep.tokenize.compiled.batch import BLOCK, Batch
from lmprep.tokenize.compiled.cache import MAX_CHUNK_BYTES, Cache
from lmprep.tokenize.compiled.kernels.bpe import merge_chunk
from lmprep.tokenize.compiled.kernels.cuts import find_cuts
from lmprep.tokenize.compiled.kernels.documents import take_document
from lmprep.tokenize.compiled.kernels.lookup import fetch, fetch_short, keep, look_ahead
from lmprep.tokenize.compiled.kernels.machine import inlined, pasted, wide
from lmprep.tokenize.compiled.kernels.unigram import best_path, replay, rounding_class
from lmprep.tokenize.compiled.tables import Tables


@pasted
def _bpe_chunk(tables: Tables, cache: Cache, batch: Batch, start: int, size: int, at: int) -> int:
    """The number of ids written for a chunk that `fetch_short` did not find."""
    if size > MAX_CHUNK_BYTES:
        return merge_chunk(tables, batch, start, size, at) - at
    plain = wide(0)
    count, _ = fetch(cache, batch, start, size, plain, at)
    if count == 0:
        count = merge_chunk(tables, batch, start, size, at) - at
        keep(cache, batch, start, size, plain, at, count, plain)
    return count


@pasted
def _unigram_chunk(
    tables: Tables,
    cache: Cache,
    batch: Batch,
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
            count, limit = fetch(cache, batch, start, size, variant, at)
        if count == 0:
            stop, _, limit = best_path(tables, batch, start, size, at, np.float32(0))
            count = stop - at
            keep(cache, batch, start, size, variant, at, count, limit)
        if abs(score) < limit:
            return count, replay(tables, batch, at, at + count, score)
        variant = rounding_class(score) if score < 0 else variant
    if variant:
        count, limit = fetch(cache, batch, start, size, variant, at)
        if abs(score) < limit:
            return count, replay(tables, batch, at, at + count, score)
    stop, after, limit = best_path(tables, batch, start, size, at, score)
    if variant and abs(score) < limit:
        keep(cache, batch, start, size, variant, at, stop - at, limit)
    return stop - at, after


@pasted
def _bpe_block(tables: Tables, cache: Cache, batch: Batch, start: int, chunks: int, at: int) -> int:
    for chunk in range(chunks):
        count, _ = fetch_short(cache, batch, chunk, at)
        if count == 0:
            first = batch.cuts[chunk - 1] if chunk else start
            count = _bpe_chunk(tables, cache, batch, first, batch.cuts[chunk] - first, at)
        at += count
    return at


@pasted
def _unigram_block(
    tables: Tables, cache: Cache, batch: Batch, start: int, chunks: int, at: int, score: np.float32
) -> tuple[int, np.float32]:
    """Most chunks need only a bound on the score, so it is brought up to date only for the rest."""
    summed, bound = at, int(abs(score)) + 1
    for chunk in range(chunks):
        count, limit = fetch_short(cache, batch, chunk, at)
        if count and bound + (at - summed) * tables.worst < limit:
            at += count
            continue
        first = batch.cuts[chunk - 1] if chunk else start
        score = replay(tables, batch, summed, at, score)
        count, score = _unigram_chunk(
            tables, cache, batch, first, batch.cuts[chunk] - first, at, score, count, limit
        )
        at += count
        summed, bound = at, int(abs(score)) + 1
    return at, replay(tables, batch, summed, at, score)


@inlined
def encode_batch(
    tables: Tables,
    cache: Cache,
    batch: Batch,
    documents: int,
    bos_id: int,
    eod_id: int,
    unigram: bool | None,
) -> int:
    """Fill the batch's `ids` and `lengths`; return the number of ids. `bos_id` -1 means none.

    `unigram` is True or None, as numba compiles only the branch that a test for None takes.
    """
    at = wide(0)
    for document in range(documents):
        size = take_document(tables, batch, document)
        first, start, score = at, wide(0), np.float32(0)
        batch.ids[at] = bos_id
        at += bos_id >= 0
        for block in range(1, size + 1, BLOCK):
            chunks = find_cuts(tables, batch.text, block, min(block + BLOCK, size), batch.cuts)
            batch.cuts[chunks] = size
            chunks += block + BLOCK > size
            look_ahead(cache, batch, start, chunks)
            if unigram is None:
                at = _bpe_block(tables, cache, batch, start, chunks, at)
            else:
                at, score = _unigram_block(tables, cache, batch, start, chunks, at, score)
            start = batch.cuts[chunks - 1] if chunks else start
        batch.ids[at] = eod_id
        at += 1
        batch.lengths[document] = at - first
    return at
