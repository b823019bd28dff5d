"""From documents to ids, in four steps: prepare, lay out, cut, encode the chunks."""

import threading

import numpy as np
import pyarrow as pa

from lmprep.progress import warn
from lmprep.tokenize.compiled.batch import Text, check_utf8, copied, lay_out, make_work
from lmprep.tokenize.compiled.bpe import BpeTables, make_bpe_tables
from lmprep.tokenize.compiled.cache import (
    GROW_AFTER_BYTES,
    Cache,
    full_sized,
    make_block,
    make_cache,
)
from lmprep.tokenize.compiled.cutting.added import AddedTokenRule
from lmprep.tokenize.compiled.cutting.neighbours import NeighbourRule
from lmprep.tokenize.compiled.loop import encode_with_bpe, encode_with_unigram
from lmprep.tokenize.compiled.pieces import Bpe, Pieces
from lmprep.tokenize.compiled.unigram import UnigramTables, make_unigram_tables


class ChunkEncoder:
    """Safe from several threads: each has its own cache."""

    def __init__(self, pieces: Pieces, dtype: np.dtype) -> None:
        if encode_with_bpe.stats.cache_path is None:
            warn(
                "compiling the encoder takes some seconds in every process, as there is no "
                "folder to keep it in; set NUMBA_CACHE_DIR to a writable one"
            )
        model = pieces.model
        self._tables: BpeTables | UnigramTables
        if isinstance(model, Bpe):
            self._loop, self._tables = (
                encode_with_bpe,
                make_bpe_tables(pieces, model, dtype.itemsize),
            )
        else:
            self._loop = encode_with_unigram
            self._tables = make_unigram_tables(pieces, model, dtype.itemsize)
        self._added = [AddedTokenRule(tokens) for tokens in pieces.added if tokens]
        self._rules = list(pieces.rules)
        if not isinstance(model, Bpe) or model.characters is not None:
            self._rules.append(NeighbourRule(pieces.spellings))
        self._prepare = pieces.prepare
        self._dtype = dtype
        self._local = threading.local()

    def encode(
        self, texts: pa.Array, bos_id: int | None, eod_id: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """See `Tokenizer.encode_documents`. There is at least one text."""
        check_utf8(texts)
        text = lay_out(*self._prepare(texts))
        self._cut(text)
        cache, work = self._cache(len(text.data)), make_work(text, self._dtype.itemsize)
        bos_id, ends = -1 if bos_id is None else bos_id, np.empty(len(texts), np.int64)
        self._loop(self._tables, cache, text, work, make_block(), bos_id, eod_id, ends)
        lengths = np.diff(ends, prepend=0) // self._dtype.itemsize
        ids = work.ids[: ends[-1]]
        del text, work  # a huge chunk's room must go before its ids are copied
        return copied(ids).view(self._dtype), lengths

    def _cut(self, text: Text) -> None:
        covered = np.zeros_like(text.cuts)
        for tokens in self._added:
            tokens.cut(text, covered)
        allowed = text.cuts | ~covered  # nothing cuts an added token
        for rule in self._rules:
            rule.cut(text)
        text.cuts[:] &= allowed

    def _cache(self, coming_bytes: int) -> Cache:
        own = self._local
        if not hasattr(own, "cache"):
            own.cache, own.bytes = make_cache(), 0
        if own.bytes <= GROW_AFTER_BYTES < own.bytes + coming_bytes:
            own.cache = full_sized(own.cache)
        own.bytes += coming_bytes
        return own.cache
