"""The text that all runs are scored on: the first run's, less what any of them trained on."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from lmprep.curriculum.order.curriculum import Curriculum
from lmprep.curriculum.order.kept_tokens import Stretch
from lmprep.curriculum.order.permutation import scramble
from lmprep.curriculum.order.plan import Pin
from lmprep.curriculum.planning.overlap import trained_copies
from lmprep.errors import LmprepError
from lmprep.shards.loose_tokens import LooseTokens
from lmprep.shards.masks import Masks
from lmprep.shards.reader import TokenSequence
from lmprep.train.evaluation.texts import encoded

ENOUGH_DOCUMENTS = 30  # with fewer, an interval rests on passages of them
_PASSAGE_TOKENS = 512


def same_tokens(first: Curriculum, other: Curriculum) -> bool:
    def tokens(run: Curriculum) -> tuple[object, ...]:
        return run.plan.tokenizer_hash, run.vocab_size, run.begins_with_bos

    return tokens(first) == tokens(other)


@dataclass
class SharedText:
    """Some documents of `whole`, and in each the tokens from `firsts` up to `stops`."""

    owner: Curriculum  # whose tokens these are
    whole: TokenSequence
    pin: Pin | None  # None for an outside text
    starts: np.ndarray
    ends: np.ndarray
    firsts: np.ndarray
    stops: np.ndarray
    total_documents: int = 0
    scale: float = 1.0  # all the held-out tokens, over those of the sample

    @classmethod
    def held_out(cls, owner: Curriculum, source: str, most_tokens: int) -> "SharedText":
        pin, split = owner.plan.pin(source), owner.held_out(source).sequence.split
        text = cls._all_of(owner, owner.sequence(source, split), pin)
        text._leave_out(_seen_of(pin, split))
        return text._sample(most_tokens)

    @classmethod
    def outside(cls, owner: Curriculum, documents: pa.Array, most_tokens: int) -> "SharedText":
        return cls._all_of(owner, encoded(owner, documents), None)._sample(most_tokens)

    @classmethod
    def _all_of(cls, owner: Curriculum, whole: TokenSequence, pin: Pin | None) -> "SharedText":
        indexed = whole.documents is not None
        bounds = whole.document_bounds() if indexed else np.array([0, whole.tokens])
        starts, ends = bounds[:-1], bounds[1:]
        return cls(owner, whole, pin, starts, ends, starts.copy(), ends.copy())

    def _keep(self, chosen: np.ndarray) -> None:
        self.starts, self.ends = self.starts[chosen], self.ends[chosen]
        self.firsts, self.stops = self.firsts[chosen], self.stops[chosen]

    def _sample(self, most_tokens: int) -> "SharedText":
        """All of it if that is little enough; else the same documents each time, long ones cut."""
        self.drop_empty()
        total, self.total_documents = self.tokens, len(self.starts)
        if total > most_tokens:
            longest = max(most_tokens // min(self.total_documents, ENOUGH_DOCUMENTS), 2)
            self.stops = np.minimum(self.stops, self.firsts + longest)
            order = scramble(np.arange(1, self.total_documents + 1, dtype=np.uint64)).argsort()
            sums = (self.stops - self.firsts)[order].cumsum()
            self._keep(np.sort(order[: sums.searchsorted(most_tokens) + 1]))
            self.scale = total / self.tokens
        return self

    def drop_empty(self) -> None:
        self._keep(self.stops - self.firsts > 1)

    @property
    def tokens(self) -> int:
        return int((self.stops - self.firsts).sum())

    @property
    def is_masked(self) -> bool:
        return bool(self.pin and self.pin.masks)

    def passages(self) -> np.ndarray:
        """Into how many parts each document falls, for an interval."""
        lengths = self.stops - self.firsts
        if len(lengths) >= ENOUGH_DOCUMENTS:
            return np.ones_like(lengths)
        return -(-lengths // _PASSAGE_TOKENS)

    def read_by(self, run: Curriculum) -> LooseTokens:
        """The scored parts, in a run's tokens."""
        return self._in_tokens_of(run, self.firsts, self.stops)

    def _in_tokens_of(self, run: Curriculum, firsts: np.ndarray, stops: np.ndarray) -> LooseTokens:
        stretches = list(zip(firsts.tolist(), stops.tolist(), strict=True))
        parts = [self.whole.read(*stretch) for stretch in stretches]
        if not same_tokens(self.owner, run):
            if self.is_masked:
                raise LmprepError("it holds conversations, which need one tokenizer for all runs")
            texts = map(self.owner.tokenizer().decode, parts)
            return encoded(run, pa.array(texts, pa.large_string()))
        lengths = stops - firsts
        masks = (self.whole.masks.between(*stretch) for stretch in stretches)
        placed = zip((lengths.cumsum() - lengths).tolist(), masks, strict=True)
        joined = Masks.joined(placed) if self.is_masked else None
        return LooseTokens(np.concatenate(parts), lengths, run.vocab_size, joined)

    # ---- Leaving out what a run has seen

    def _leave_out(self, stretches: Iterable[Stretch]) -> None:
        """A document is scored only from the last of its tokens that lies in one of them."""
        for first, stop in stretches:
            touched = slice(self.ends.searchsorted(first, "right"), self.starts.searchsorted(stop))
            self.firsts[touched] = np.clip(stop, self.firsts[touched], self.stops[touched])

    def leave_out_seen(self, run: Curriculum, *, search: bool) -> int:
        """Returns how many documents that touched. `search` reads the run's shards for copies."""
        before = self.firsts.copy()
        for pin in run.plan.pins if self.pin else ():
            if self._is_split_of(pin) and (pin.name in run.drawn or self.whole.split == "val"):
                self._leave_out(_seen_of(pin, self.whole.split))
        if search and self.whole.documents and len(self.starts):
            self._leave_out(self._copies_in(run))
        return int((self.firsts > before).sum())

    def _is_split_of(self, pin: Pin) -> bool:
        key = "identity" if self.whole.split == "train" else "val_identity"
        return bool(getattr(pin, key) == getattr(self.pin, key))

    def _copies_in(self, run: Curriculum) -> Sequence[Stretch]:
        theirs = self._in_tokens_of(run, self.starts, self.ends)
        bounds, found = theirs.document_bounds(), []
        for first, stop in trained_copies(theirs, run):
            number = bounds.searchsorted(first)
            start, end = int(self.starts[number]), int(self.ends[number])
            if stop == bounds[number + 1]:
                found.append((start, end))
            elif same_tokens(self.owner, run):
                found.append((start, start + stop - first))
            else:  # `data.val_tail` has cut it
                size = len(run.tokenizer().decode(theirs.read(first, stop)).encode())
                sizes = self.owner.tokenizer().token_bytes()[self.whole.read(start, end)].cumsum()
                found.append((start, min(start + int(sizes.searchsorted(size + 1)) + 1, end)))
        return found


def _seen_of(pin: Pin, split: str) -> list[Stretch]:
    """What the run that has this pin knows not to be held out."""
    before_tail = [(0, pin.tail_start)] if split == "train" else []
    return [*before_tail, *pin.trained_on.get(split, ())]


def draws_no_more(run: Curriculum, first: Curriculum) -> bool:
    """Whether all that `run` draws on is in the first run's training data too."""
    reach = {first.plan.pin(name).identity: first.plan.pin(name).tail_start for name in first.drawn}
    pins = map(run.plan.pin, run.drawn)
    return all(pin.tail_start <= reach.get(pin.identity, -1) for pin in pins)
