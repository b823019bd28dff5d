"""Reads the tokens of training rows and held-out rows, and lays them out as a model takes them."""

from typing import NamedTuple

import numpy as np

from lmprep.curriculum.order.addresses import Addresses, by_source
from lmprep.curriculum.order.curriculum import Curriculum
from lmprep.curriculum.order.masking import masked_slots
from lmprep.curriculum.order.packings.base import RowSpans
from lmprep.errors import LmprepError
from lmprep.shards.manifest import id_dtype
from lmprep.shards.reader import TokenSequence

PAD_INPUT = 0
PAD_TARGET = -100


class RowTokens(NamedTuple):
    """Rows in the shards' narrow type, so that many steps can be read ahead."""

    inputs: np.ndarray  # [rows, seq_len]
    targets: np.ndarray
    filled: np.ndarray | None  # each row's slots before its padding; None if all rows are full
    masked: np.ndarray | None = None  # bool like `targets`; None if no row is of a masked source

    def ids(self, rows: slice = slice(None), out: np.ndarray | None = None) -> np.ndarray:
        """Inputs and targets, padded: int64 [2, rows, seq_len]."""
        inputs = self.inputs[rows]
        pair = np.empty((2, *inputs.shape), np.int64) if out is None else out
        pair[0], pair[1] = inputs, self.targets[rows]
        if self.filled is not None:
            padding = np.arange(inputs.shape[1]) >= self.filled[rows, None]
            np.copyto(pair[0], PAD_INPUT, where=padding)
            np.copyto(pair[1], PAD_TARGET, where=padding)
        if self.masked is not None:
            np.copyto(pair[1], PAD_TARGET, where=self.masked[rows])
        return pair

    def masked_tokens(self, rows: slice) -> int:
        return 0 if self.masked is None else int(np.count_nonzero(self.masked[rows]))


def read_rows(curriculum: Curriculum, rows: Addresses) -> RowTokens:
    """The tokens at these addresses."""
    plan, spans = curriculum.plan, rows.spans
    tokens = np.empty((len(spans.row), plan.seq_len + 1), id_dtype(plan.vocab_size))
    masked = None
    for number, here in by_source(rows.source[spans.row]):
        sequence = curriculum.sequence(plan.sources[number])
        tokens[here] = _read_windows(sequence, spans.start[here], plan.seq_len + 1)
        if plan.pins[number].masks:
            masked = np.zeros((len(rows.row), plan.seq_len), bool) if masked is None else masked
            own = RowSpans(*(field[here] for field in spans))
            masked[masked_slots(sequence.masks, own)] = True
    return _laid_out(spans, tokens)._replace(masked=masked)


def held_out_rows(curriculum: Curriculum, source: str, limit: int) -> tuple[np.ndarray, np.ndarray]:
    """Input and target ids of up to `limit` rows, int64 [rows, seq_len], masked as in training."""
    held_out = curriculum.held_out(source)
    spans = curriculum.packing.held_out_spans(held_out, limit)
    tokens = _read_windows(held_out.sequence, spans.start, curriculum.plan.seq_len + 1)
    input_ids, target_ids = _laid_out(spans, tokens).ids()
    if curriculum.plan.pin(source).masks:
        target_ids[masked_slots(held_out.sequence.masks, spans)] = PAD_TARGET
    return input_ids, target_ids


def _laid_out(spans: RowSpans, tokens: np.ndarray) -> RowTokens:
    """`tokens` has a full window from the start of each span."""
    filled, seq_len = spans.targets(), tokens.shape[1] - 1
    inputs, targets = tokens[:, :-1], tokens[:, 1:]
    if len(filled) < len(tokens):  # some row has several spans
        inside = np.arange(seq_len) < spans.length[:, None] - 1
        slots = np.arange(seq_len) < filled[:, None]
        packed = np.zeros((2, len(filled), seq_len), tokens.dtype)
        packed[0][slots], packed[1][slots] = inputs[inside], targets[inside]
        inputs, targets = packed
    return RowTokens(inputs, targets, filled if (filled < seq_len).any() else None)


def _read_windows(sequence: TokenSequence, starts: np.ndarray, length: int) -> np.ndarray:
    """`length` tokens from each start, with zeros past the end. Ids out of range are refused."""
    whole = starts + length <= sequence.tokens
    if whole.all():
        tokens = sequence.gather(starts, length)
    else:
        tokens = np.zeros((len(starts), length), sequence.dtype)
        tokens[whole] = sequence.gather(starts[whole], length)
        for row in np.flatnonzero(~whole):
            rest = sequence.read(int(starts[row]), sequence.tokens)
            tokens[row, : len(rest)] = rest
    unsigned = tokens.view(f"u{tokens.itemsize}")  # so that one pass finds negative ids too
    if unsigned.max(initial=0) >= sequence.vocab_size:
        row, column = np.argwhere(unsigned >= sequence.vocab_size)[0]
        place = int(starts[row] + column)
        piece = next(iter(sequence.locate(place, place + 1)))
        raise LmprepError(
            f"{piece.reader.path} holds the id {tokens[row, column]} at token {piece.start:,}, "
            f"outside the vocabulary of {sequence.vocab_size:,}; it is damaged or was made with "
            f"another tokenizer. Check it with `lmprep verify {sequence.folder}`"
        )
    return tokens
