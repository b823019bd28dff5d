"""From documents to ids, in three steps: lay out, cut, encode the chunks."""

import threading

import numpy as np
import pyarrow as pa

from lmprep.progress import warn
from lmprep.tokenize.compiled.batch import lay_out, make_work
from lmprep.tokenize.compiled.cache import (
    GROW_AFTER_BYTES,
    Cache,
    full_sized,
    make_block,
    make_cache,
)
from lmprep.tokenize.compiled.cutting.gpt2 import Gpt2Rule
from lmprep.tokenize.compiled.cutting.neighbours import NeighbourRule
from lmprep.tokenize.compiled.loop import encode_with_bpe, encode_with_unigram
from lmprep.tokenize.compiled.pieces import Pieces
from lmprep.tokenize.compiled.tables import make_tables


class ChunkEncoder:
    """Safe from several threads: each has its own cache."""

    def __init__(self, pieces: Pieces, dtype: np.dtype) -> None:
        self._loop = encode_with_unigram if pieces.unigram else encode_with_bpe
        if self._loop.stats.cache_path is None:
            warn(
                "compiling the encoder takes some seconds in every process, as there is no "
                "folder to keep it in; set NUMBA_CACHE_DIR to a writable one"
            )
        self._rule = Gpt2Rule(pieces.classify) if pieces.classify else NeighbourRule(pieces)
        self._tables = make_tables(pieces, dtype.itemsize)
        self._prefix = pieces.prefix
        self._dtype = dtype
        self._local = threading.local()

    def encode(
        self, texts: pa.Array, bos_id: int | None, eod_id: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """See `Tokenizer.encode_documents`. There is at least one text."""
        text = lay_out(texts, self._prefix)
        self._rule.cut(text)
        cache, work = self._cache(len(text.data)), make_work(text, self._dtype.itemsize)
        bos_id, ends = -1 if bos_id is None else bos_id, np.empty(len(texts), np.int64)
        self._loop(self._tables, cache, text, work, make_block(), bos_id, eod_id, ends)
        lengths = np.diff(ends, prepend=0) // self._dtype.itemsize
        return work.ids[: ends[-1]].view(self._dtype), lengths

    def _cache(self, coming_bytes: int) -> Cache:
        own = self._local
        if not hasattr(own, "cache"):
            own.cache, own.bytes = make_cache(), 0
        if own.bytes <= GROW_AFTER_BYTES < own.bytes + coming_bytes:
            own.cache = full_sized(own.cache)
        own.bytes += coming_bytes
        return own.cache
