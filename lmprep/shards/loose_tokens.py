"""Documents in memory that read like a split of some shards."""

from pathlib import Path
from typing import cast

import numpy as np

from lmprep.shards.flat_tokens import ReaderSpan
from lmprep.shards.formats.token_files import TokenFileReader
from lmprep.shards.manifest import SourceSplit
from lmprep.shards.masks import Masks
from lmprep.shards.reader import TokenSequence


class _ArrayReader:
    def __init__(self, ids: np.ndarray) -> None:
        self.ids = ids

    def read(self, start: int, stop: int) -> np.ndarray:
        return self.ids[start:stop]

    def gather(self, starts: np.ndarray, length: int) -> np.ndarray:
        return np.lib.stride_tricks.sliding_window_view(self.ids, length)[starts]


class LooseTokens(TokenSequence):
    def __init__(
        self, ids: np.ndarray, lengths: np.ndarray, vocab_size: int, masks: Masks | None = None
    ) -> None:
        """`lengths` are the documents'. With `masks`, only their tokens are targets."""
        spans = [ReaderSpan(cast(TokenFileReader, _ArrayReader(ids)), 0, len(ids))]
        super().__init__(Path(), SourceSplit.of("", "val", [], []), spans, vocab_size)
        self.documents, self._lengths = len(lengths), lengths
        self.masks = masks or Masks.joined([])

    def document_bounds(self) -> np.ndarray:
        return np.append(0, self._lengths.cumsum()).astype(np.int64)
