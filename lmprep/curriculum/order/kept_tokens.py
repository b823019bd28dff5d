"""Held-out tokens, less the stretches that the weights were trained on after all."""

from functools import cached_property

import numpy as np

from lmprep.shards.manifest import SourceSplit
from lmprep.shards.masks import Masks
from lmprep.shards.reader import TokenSequence

Stretch = tuple[int, int]  # a first token, and the one after the last


class KeptTokens(TokenSequence):
    """The tokens of `whole` from `start` on that lie in none of `left_out`, end to end."""

    def __init__(self, whole: TokenSequence, start: int, left_out: list[Stretch]) -> None:
        self._whole, self._kept = whole, []
        for first, stop in [*sorted(left_out), (whole.tokens, whole.tokens)]:
            if start < first:
                self._kept.append((start, first))
            start = max(start, stop)
        spans = [span for stretch in self._kept for span in whole.locate(*stretch)]
        stored = SourceSplit.of(whole.source, whole.split, [], whole.segments)
        super().__init__(whole.folder, stored, spans, whole.vocab_size)

    @cached_property
    def masks(self) -> Masks:
        starts = np.cumsum([0, *(stop - start for start, stop in self._kept)]).tolist()
        parts = [self._whole.masks.between(*stretch) for stretch in self._kept]
        return Masks.joined(zip(starts[:-1], parts, strict=True))

    def document_bounds(self) -> np.ndarray:
        bounds, lengths = self._whole.document_bounds(), []
        for start, stop in self._kept:
            inside = bounds[bounds.searchsorted(start, "right") : bounds.searchsorted(stop)]
            lengths.append(np.diff(inside, prepend=start, append=stop))
        return np.concatenate([np.zeros(1, np.int64), *lengths]).cumsum()
