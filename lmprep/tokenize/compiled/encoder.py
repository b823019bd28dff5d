"""The compiled encoder's Python face."""

import threading

import numpy as np

from lmprep.tokenize.compiled.batch import make_batch
from lmprep.tokenize.compiled.cache import GROW_AFTER_BYTES, Cache, full_sized, make_cache
from lmprep.tokenize.compiled.native import call
from lmprep.tokenize.compiled.pieces import Pieces
from lmprep.tokenize.compiled.tables import make_tables


class ChunkEncoder:
    """Safe from several threads: each has its own cache."""

    def __init__(self, pieces: Pieces, dtype: np.dtype) -> None:
        self._tables = make_tables(pieces)
        self._unigram = pieces.unigram or None
        self._classify = pieces.classify
        self._dtype = dtype
        self._local = threading.local()

    def _cache(self, coming_bytes: int) -> Cache:
        own = self._local
        if not hasattr(own, "cache"):
            own.cache, own.bytes = make_cache(self._dtype), 0
        if own.bytes <= GROW_AFTER_BYTES < own.bytes + coming_bytes:
            own.cache = full_sized(own.cache)
        own.bytes += coming_bytes
        return own.cache

    def encode(
        self, data: np.ndarray, bounds: np.ndarray, bos_id: int | None, eod_id: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """`Tokenizer.encode_documents`, from the result of `text_buffers`."""
        cache, batch = self._cache(len(data)), make_batch(data, bounds, self._dtype)
        if self._classify:
            classes, found = self._tables.classes, np.empty(len(data) // 2 + 1, np.int32)
            count = call("cuts.unclassified", classes, data, len(data), found)
            points = np.unique(found[:count])
            classes[points] = self._classify(points)
        bos_id = -1 if bos_id is None else bos_id
        arguments = self._tables, cache, batch, len(batch.lengths), bos_id, eod_id, self._unigram
        count = call("loop.encode_batch", *arguments)
        return batch.ids[:count], batch.lengths
