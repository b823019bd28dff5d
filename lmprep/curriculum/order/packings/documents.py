"""`documents` packing: which documents are rows, and which part of a long one is kept."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np

from lmprep.curriculum.order.packings.base import (
    HeldOutTokens,
    Packing,
    PackingLosses,
    RowSpans,
    SourceCut,
    before_tail,
    spread,
)
from lmprep.curriculum.order.permutation import Shuffles, keyed_hash, make_key
from lmprep.curriculum.order.plan import Pin
from lmprep.curriculum.recipe.settings import DataSettings, exact
from lmprep.shards.reader import TokenSequence

_BLOCK = 1 << 14  # draws between the running totals that `drawn_targets` keeps


class DocumentPacking(Packing):
    UNIT = "documents"
    PADS = True

    @classmethod
    def cut(cls, train: TokenSequence, val: TokenSequence, data: DataSettings) -> SourceCut:
        bounds = train.document_bounds()
        if data.val_tail and not (np.diff(val.document_bounds()) >= data.min_tokens).any():
            # The tail is whole documents, and never the first.
            ends = bounds.searchsorted(before_tail(train.tokens, data), "right")
            bounds = bounds[: max(int(ends), 2)]
        documents = _DocumentRows(bounds, data.seq_len, data.min_tokens)
        return SourceCut(
            tail_tokens=train.tokens - int(bounds[-1]),
            windows=len(documents),
            available_tokens=documents.available_tokens,
            edge_tokens=len(documents),  # the first token of a row is never a target
            short_tokens=documents.short_tokens,
            cropped_tokens=documents.cropped_tokens,
        )

    @classmethod
    def why_empty(cls, pin: Pin, data: DataSettings) -> str:
        return f"has no document of {data.min_tokens:,} tokens or more; lower data.min_tokens"

    def spans(self, source: str, windows: np.ndarray, samples: np.ndarray) -> RowSpans:
        plan, documents = self.plan, self._rows(source)
        lengths = documents.targets(windows) + 1
        spare = documents.lengths[windows] - lengths
        offsets = _crop_offsets(plan.seed, plan.crop_limits, samples, spare)
        return RowSpans.one_each(documents.starts[windows] + offsets, lengths)

    def windows_over(self, source: str, start: int, stop: int) -> np.ndarray:
        starts = self._rows(source).starts
        first = max(int(starts.searchsorted(start, "right")) - 1, 0)
        return np.arange(first, starts.searchsorted(stop))

    def targets(self, source: str, windows: int) -> int:
        """Whole epochs need no index."""
        plan, pin = self.plan, self.plan.pin(source)
        epochs, rest = divmod(windows, max(pin.windows, 1))
        if not rest:
            return epochs * pin.available_tokens
        return self._rows(source).drawn_targets(plan.shuffles, plan.source_numbers[source], windows)

    def held_out_spans(self, held_out: HeldOutTokens, limit: int) -> RowSpans:
        """A long document takes several rows. A sample has only first rows, if they are enough."""
        documents, seq_len = self._held_out_rows(held_out), self.plan.seq_len
        rows = -(-(documents.lengths - 1) // seq_len)
        first_rows = rows.cumsum() - rows
        if limit <= len(documents):
            chosen = first_rows[spread(len(documents), limit)]
        else:
            chosen = spread(int(rows.sum()), limit)
        numbers = first_rows.searchsorted(chosen, "right") - 1
        offsets = (chosen - first_rows[numbers]) * seq_len
        lengths = np.minimum(documents.lengths[numbers] - offsets, seq_len + 1)
        return RowSpans.one_each(documents.starts[numbers] + offsets, lengths)

    def held_out_targets(self, held_out: HeldOutTokens) -> int:
        return int((self._held_out_rows(held_out).lengths - 1).sum())

    def _held_out_rows(self, held_out: HeldOutTokens) -> "_DocumentRows":
        plan, bounds = self.plan, held_out.sequence.document_bounds()
        return _DocumentRows(bounds[bounds >= held_out.start], plan.seq_len, plan.min_tokens)

    def losses(self, pin: Pin, padding_tokens: int) -> PackingLosses:
        return {
            "short_tokens": pin.short_tokens,
            "cropped_tokens": pin.cropped_tokens,
            "padding_tokens": padding_tokens,
        }

    @cached_property
    def _opened(self) -> dict[str, "_DocumentRows"]:
        return {}

    def _rows(self, source: str) -> "_DocumentRows":
        if source not in self._opened:
            plan, pin = self.plan, self.plan.pin(source)
            bounds = self.sequence(source).document_bounds()
            trained = bounds[bounds <= pin.tokens - pin.tail_tokens]
            self._opened[source] = _DocumentRows(trained, plan.seq_len, plan.min_tokens)
        return self._opened[source]


class _DocumentRows:
    """The documents between `bounds` that are long enough to be rows."""

    def __init__(self, bounds: np.ndarray, seq_len: int, min_tokens: int) -> None:
        lengths = np.diff(bounds)
        kept = np.flatnonzero(lengths >= min_tokens)
        self.starts, self.lengths = bounds[kept], lengths[kept]
        self.short_tokens = int(lengths.sum() - self.lengths.sum())
        self._seq_len = seq_len
        self.available_tokens = int(self.targets(slice(None)).sum())
        self.cropped_tokens = int(self.lengths.sum()) - self.available_tokens - len(self)
        self._totals: dict[int, list[int]] = {}

    def __len__(self) -> int:
        return len(self.starts)

    def targets(self, rows: np.ndarray | slice) -> np.ndarray:
        return np.minimum(self.lengths[rows] - 1, self._seq_len)

    def drawn_targets(self, shuffles: Shuffles, source: int, draws: int) -> int:
        """The targets in a source's first `draws`.

        Part of an epoch has to be added up. Running totals are kept, so that a trainer that asks
        at every step goes through each epoch once.
        """
        epoch, rest = divmod(draws, len(self))

        def between(start: int, stop: int) -> int:
            rows = shuffles.drawn(source, epoch * len(self) + np.arange(start, stop))
            return int(self.targets(rows).sum())

        totals = self._totals.setdefault(epoch, [epoch * self.available_tokens])
        for block in range(len(totals) - 1, rest // _BLOCK):
            totals.append(totals[-1] + between(block * _BLOCK, (block + 1) * _BLOCK))
        return totals[rest // _BLOCK] + between(rest - rest % _BLOCK, rest)


def crop_limits(crop: str | Mapping) -> tuple[int, int]:
    """Cut the range of a 32-bit hash into start, end and random, by their weights."""
    weights = {crop: 1} if isinstance(crop, str) else crop
    start, end, random = (exact(weights.get(part, 0)) for part in ("start", "end", "random"))
    total = start + end + random
    return 2**32 * start // total, 2**32 * (start + end) // total


def _crop_offsets(
    seed: int, limits: tuple[int, int], samples: np.ndarray, spare: np.ndarray
) -> np.ndarray:
    """The tokens passed over in documents that are `spare` too long. Part of the stored order."""
    choice = keyed_hash(make_key(seed, "/crop"), samples) >> 32
    anywhere = keyed_hash(make_key(seed, "/offset"), samples) % (spare + 1).astype(np.uint64)
    later = np.where(choice < limits[1], spare, anywhere.astype(np.int64))
    return np.where(choice < limits[0], 0, later)
