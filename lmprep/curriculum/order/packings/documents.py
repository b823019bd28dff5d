"""Packings that follow the document index, and `documents`, which gives each one a row."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Generic, Protocol, TypeVar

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
from lmprep.curriculum.order.permutation import keyed_hash, make_key
from lmprep.curriculum.order.plan import Pin, Plan
from lmprep.curriculum.recipe.settings import DataSettings, exact
from lmprep.shards.reader import TokenSequence
from lmprep.shards.stretches import Stretches, ranges_joined

_BLOCK = 1 << 14  # draws between the running totals that `targets` keeps


class _Rows(Protocol):
    def targets(self, rows: np.ndarray) -> np.ndarray: ...


Rows = TypeVar("Rows", bound=_Rows)


class WholeDocumentPacking(Packing, Generic[Rows]):
    """Rows differ in their targets. Held-out documents are scored one to a row."""

    PADS = True

    def __init__(self, plan: Plan, sequence: Callable[[str], TokenSequence]) -> None:
        super().__init__(plan, sequence)
        self._opened: dict[str, Rows] = {}
        self._totals: dict[tuple[str, int], list[int]] = {}  # by source and epoch

    @abstractmethod
    def open_rows(self, pin: Pin) -> Rows: ...

    def rows(self, source: str) -> Rows:
        if source not in self._opened:
            self._opened[source] = self.open_rows(self.plan.pin(source))
        return self._opened[source]

    def targets(self, source: str, windows: int) -> int:
        """Whole epochs need no index, but part of one has to be added up.

        Running totals are kept, so a trainer that asks at every step goes through an epoch once.
        """
        plan, pin = self.plan, self.plan.pin(source)
        epoch, rest = divmod(windows, max(pin.windows, 1))

        def between(start: int, stop: int) -> int:
            draws = epoch * pin.windows + np.arange(start, stop)
            drawn = plan.shuffles.drawn(plan.source_numbers[source], draws)
            return int(self.rows(source).targets(drawn).sum())

        totals = self._totals.setdefault((source, epoch), [epoch * pin.available_tokens])
        for block in range(len(totals) - 1, rest // _BLOCK):
            totals.append(totals[-1] + between(block * _BLOCK, (block + 1) * _BLOCK))
        return totals[rest // _BLOCK] + (between(rest - rest % _BLOCK, rest) if rest else 0)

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


def before_tail_documents(train: TokenSequence, val: TokenSequence, data: DataSettings) -> int:
    """The tokens that `data.val_tail` leaves. The tail is whole documents, and never the first."""
    if not (train.require_documents() and data.val_tail):
        return train.tokens
    if (np.diff(val.document_bounds()) >= data.min_tokens).any():
        return train.tokens
    wanted = before_tail(train.tokens, data)
    *_, (start, segment) = (placed for placed in train.placed_segments() if placed[0] <= wanted)
    bounds = start + train.bounds_in(segment)
    return int(bounds[bounds.searchsorted(wanted, "right") - 1] or bounds[1])


class DocumentPacking(WholeDocumentPacking["_DocumentRows"]):
    UNIT = "documents"

    @classmethod
    def cut(cls, train: TokenSequence, val: TokenSequence, data: DataSettings) -> SourceCut:
        bounds, kept = train.document_bounds(), before_tail_documents(train, val, data)
        documents = _DocumentRows(bounds[bounds <= kept], data.seq_len, data.min_tokens)
        return SourceCut(
            tail_tokens=train.tokens - kept,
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
        plan, documents = self.plan, self.rows(source)
        lengths = documents.targets(windows) + 1
        spare = documents.lengths[windows] - lengths
        offsets = _crop_offsets(plan.seed, plan.crop_limits, samples, spare)
        return RowSpans.one_each(documents.starts[windows] + offsets, lengths)

    def windows_over(self, source: str, wanted: Stretches) -> np.ndarray:
        starts = self.rows(source).starts
        firsts = np.maximum(starts.searchsorted(wanted.starts, "right") - 1, 0)
        return np.unique(ranges_joined(firsts, starts.searchsorted(wanted.stops))[1])

    def open_rows(self, pin: Pin) -> "_DocumentRows":
        plan, bounds = self.plan, self.sequence(pin.name).document_bounds()
        return _DocumentRows(bounds[bounds <= pin.tail_start], plan.seq_len, plan.min_tokens)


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

    def __len__(self) -> int:
        return len(self.starts)

    def targets(self, rows: np.ndarray | slice) -> np.ndarray:
        return np.minimum(self.lengths[rows] - 1, self._seq_len)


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
