"""The loop over documents and chunks, and its Python face."""

import threading
from typing import Any

import numpy as np

from lmprep.progress import warn
from lmprep.tokenize.compiled.batch import BLOCK, Batch, make_batch
from lmprep.tokenize.compiled.bpe import merge_chunk
from lmprep.tokenize.compiled.cache import (
    MAX_CHUNK_BYTES,
    Cache,
    fetch,
    fetch_short,
    keep,
    make_cache,
)
from lmprep.tokenize.compiled.machine import compiled, entry, inlined, pointers
from lmprep.tokenize.compiled.tables import Tables, find_cuts, make_tables
from lmprep.tokenize.compiled.unigram import best_path, replay, rounding_class


@compiled
def _bpe_chunk(tables: Tables, cache: Cache, batch: Batch, start: int, size: int, at: int) -> int:
    """The number of ids written for a chunk that `fetch_short` did not find."""
    if size > MAX_CHUNK_BYTES:
        return merge_chunk(tables, batch, start, size, at) - at
    plain = np.int64(0)
    count, _ = fetch(cache, batch, start, size, plain, at)
    if count == 0:
        count = merge_chunk(tables, batch, start, size, at) - at
        keep(cache, batch, start, size, plain, at, count, plain)
    return count


@compiled
def _unigram_chunk(
    tables: Tables,
    cache: Cache,
    batch: Batch,
    start: int,
    size: int,
    at: int,
    score: np.float32,
    seen: bool,
) -> tuple[int, np.float32]:
    """Try the path from score 0, unless `fetch_short` has `seen` it; then this rounding class's."""
    variant = np.int64(0)
    if size <= MAX_CHUNK_BYTES:
        if not seen:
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


@inlined
def _encode_text(tables: Tables, cache: Cache, batch: Batch, size: int, at: int) -> int:
    batch.text[size] = 0  # no piece holds a NUL, so the last chunk ends here
    start, score = np.int64(0), np.float32(0)
    for block in range(1, size + 1, BLOCK):
        for cut in range(
            find_cuts(tables, batch.text, block, min(block + BLOCK, size + 1), batch.cuts)
        ):
            length = batch.cuts[cut] - start
            count, limit = fetch_short(cache, batch, start, length, at)
            if not tables.unigram:
                if count == 0:
                    count = _bpe_chunk(tables, cache, batch, start, length, at)
            elif count and abs(score) < limit:
                score = replay(tables, batch, at, at + count, score)
            else:
                count, score = _unigram_chunk(
                    tables, cache, batch, start, length, at, score, count > 0
                )
            start, at = start + length, at + count
    return at


@entry
def _encode_batch(arrays: Tables, own: Cache, buffers: Batch, bos_id: int, eod_id: int) -> int:
    """Fill the batch's `ids` and `lengths`; return the number of ids. `bos_id` -1 means none."""
    tables, cache, batch, at = pointers(arrays), pointers(own), pointers(buffers), np.int64(0)
    for document in range(len(buffers.lengths)):
        first, offset = at, batch.bounds[document]
        size = batch.bounds[document + 1] - offset
        batch.text[0], batch.ids[at] = 0x20, bos_id  # both are overwritten if not wanted
        at += bos_id >= 0
        for place in range(size):
            batch.text[tables.prefix + place] = batch.data[offset + place]
        if size:
            at = _encode_text(tables, cache, batch, tables.prefix + size, at)
        batch.ids[at] = eod_id
        at += 1
        batch.lengths[document] = at - first
    return at


class ChunkEncoder:
    """For a ModelProto that `why_not_compiled` accepts. Each thread has its own cache."""

    def __init__(self, model: Any, dtype: np.dtype) -> None:
        if _encode_batch.stats.cache_path is None and not _encode_batch.signatures:
            warn(
                "compiling the encoder takes some seconds in every process, for want of a folder "
                "to keep it in; set NUMBA_CACHE_DIR to a writable one"
            )
        self._tables = make_tables(model)
        self._dtype = dtype
        self._local = threading.local()

    def encode(
        self, data: np.ndarray, bounds: np.ndarray, bos_id: int | None, eod_id: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """`Tokenizer.encode_documents`, from the result of `text_buffers`."""
        if not hasattr(self._local, "cache"):
            self._local.cache = make_cache(self._dtype)
        batch = make_batch(data, bounds, self._dtype)
        bos_id = -1 if bos_id is None else bos_id
        count = _encode_batch(self._tables, self._local.cache, batch, bos_id, eod_id)
        return batch.ids[:count], batch.lengths
