"""Reads the tokens of training rows and held-out rows, and lays them out as a model takes them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lmprep.curriculum.order.addresses import Addresses, by_source
from lmprep.curriculum.order.curriculum import Curriculum
from lmprep.curriculum.order.masking import masked_slots, withheld_slots
from lmprep.curriculum.order.packings.base import RowSpans
from lmprep.errors import LmprepError
from lmprep.shards.reader import TokenSequence
from lmprep.shards.stretches import ranges_joined
from lmprep.tokenize.info import id_dtype

PAD_INPUT = 0
PAD_TARGET = -100
_TILE_STEP = 16


class RowTokens(NamedTuple):
    """Rows in the shards' narrow type, so that many steps can be read ahead."""

    inputs: np.ndarray  # [rows, seq_len]
    targets: np.ndarray
    filled: np.ndarray | None  # each row's slots before its padding; None if all rows are full
    masked: np.ndarray | None = None  # bool like `targets`; None if no row is of a masked source
    positions: np.ndarray | None = None  # within each span, if the packing separates them
    withheld: np.ndarray | None = None  # bool like `targets`; None if the plan withholds nothing

    def ids(self, rows: slice = slice(None), out: np.ndarray | None = None) -> np.ndarray:
        """Inputs and targets, padded: int64 [2, rows, seq_len]."""
        inputs = self.inputs[rows]
        pair = np.empty((2, *inputs.shape), np.int64) if out is None else out
        pair[0], pair[1] = inputs, self.targets[rows]
        if self.filled is not None:
            filled = self.filled[rows]
            for row in np.flatnonzero(filled < inputs.shape[1]).tolist():
                pair[0, row, filled[row] :], pair[1, row, filled[row] :] = PAD_INPUT, PAD_TARGET
        for left_out in (self.masked, self.withheld):
            if left_out is not None:
                np.copyto(pair[1], PAD_TARGET, where=left_out[rows])
        return pair

    def left_out(self, rows: slice = slice(None)) -> "UntrainedTargets":
        none = np.zeros((len(self.inputs[rows]), 1), bool)
        masked, withheld = (none if it is None else it[rows] for it in (self.masked, self.withheld))
        kinds = withheld, masked & ~withheld, withheld & ~masked
        return UntrainedTargets(*(np.count_nonzero(slots, axis=1) for slots in kinds))

    def left_out_totals(self, rows: slice) -> list[int]:
        if self.masked is None and self.withheld is None:  # as most are, and a batch is quick
            return [0] * len(UntrainedTargets._fields)
        return [int(counts.sum()) for counts in self.left_out(rows)]


class UntrainedTargets(NamedTuple):
    """For each row, the sampled targets that are -100."""

    withheld: np.ndarray
    masked: np.ndarray  # and not withheld
    otherwise_trained: np.ndarray  # withheld and not masked


def read_rows(curriculum: Curriculum, rows: Addresses) -> RowTokens:
    """The tokens at these addresses."""
    several = curriculum.packing.SEPARATES or len(rows.spans.row) > len(rows.source)
    tokens = (_side_by_side if several else _one_span_each)(curriculum, rows)
    tokens = tokens._replace(masked=_masked(curriculum, rows))
    return _withholding(curriculum, rows, tokens) if curriculum.plan.withholdings else tokens


def _masked(curriculum: Curriculum, rows: Addresses) -> np.ndarray | None:
    plan, masked, sources = curriculum.plan, None, rows.source[rows.spans.row]
    for number, pin in enumerate(plan.pins):
        if pin.masks and len(here := np.flatnonzero(sources == number)):
            masked = np.zeros((len(rows.row), plan.seq_len), bool) if masked is None else masked
            masks = curriculum.sequence(pin.name).masks
            masked[masked_slots(masks, rows.spans.chosen(here))] = True
    return masked


def _withholding(curriculum: Curriculum, rows: Addresses, tokens: RowTokens) -> RowTokens:
    """A withheld document's inputs become separators, and its targets are marked."""
    plan, inputs = curriculum.plan, tokens.inputs.copy()  # they may share memory with the targets
    withheld = np.zeros(inputs.shape, bool)
    for number, here in by_source(rows.source[rows.spans.row]):
        spans = rows.spans.chosen(here)
        for ruled, stretches in plan.withheld(plan.sources[number], rows.step[spans.row]):
            input_slots, target_slots = withheld_slots(stretches, spans.chosen(ruled))
            inputs[input_slots], withheld[target_slots] = curriculum.eod_id, True
    return tokens._replace(inputs=inputs, withheld=withheld)


def _one_span_each(curriculum: Curriculum, rows: Addresses) -> RowTokens:
    plan = curriculum.plan
    tokens = np.empty((len(rows.row), plan.seq_len + 1), id_dtype(plan.vocab_size))
    for number, here in by_source(rows.source):
        sequence = curriculum.sequence(plan.sources[number])
        tokens[here] = _read_windows(sequence, rows.spans.start[here], plan.seq_len + 1)
    return _laid_out(rows.spans, tokens)


def held_out_rows(curriculum: Curriculum, source: str, limit: int) -> tuple[np.ndarray, np.ndarray]:
    """Input and target ids of up to `limit` rows, int64 [rows, seq_len], masked as in training."""
    held_out = curriculum.held_out(source)
    spans = curriculum.packing.held_out_spans(held_out, limit)
    masked = bool(curriculum.plan.pin(source).masks)
    return rows_at(held_out.sequence, spans, curriculum.plan.seq_len, masked=masked)


def rows_at(
    sequence: TokenSequence, spans: RowSpans, seq_len: int, *, masked: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Likewise, for rows of one span each from any tokens."""
    tokens = _read_windows(sequence, spans.start, seq_len + 1)
    input_ids, target_ids = _laid_out(spans, tokens).ids()
    if masked:
        target_ids[masked_slots(sequence.masks, spans)] = PAD_TARGET
    return input_ids, target_ids


def _laid_out(spans: RowSpans, tokens: np.ndarray) -> RowTokens:
    """For rows of one span each. `tokens` has a full window from the start of each."""
    filled, seq_len = spans.length - 1, tokens.shape[1] - 1
    return RowTokens(tokens[:, :-1], tokens[:, 1:], filled if (filled < seq_len).any() else None)


def _side_by_side(curriculum: Curriculum, rows: Addresses) -> RowTokens:
    """For rows of any number of spans. Padding has the position 0."""
    plan, spans, dtype = curriculum.plan, rows.spans, id_dtype(curriculum.vocab_size)
    shape = len(rows.source), plan.seq_len
    inputs, targets = np.empty((2, *shape), dtype)
    positions = np.zeros(shape, np.min_scalar_type(plan.seq_len))
    ramp = np.arange(plan.seq_len, dtype=positions.dtype)
    for width, span, offset in _tiles(spans.length - 1, plan.seq_len):
        starts, row = spans.start[span] + offset, spans.row[span]
        slots = row * plan.seq_len + spans.column[span] + offset
        _windows(positions, width)[slots] = _windows(ramp, width)[offset]
        for number, here in by_source(rows.source[row]):
            sequence = curriculum.sequence(plan.sources[number])
            tokens = _read_windows(sequence, starts[here], width + 1)
            _windows(inputs, width)[slots[here]] = tokens[:, :-1]
            _windows(targets, width)[slots[here]] = tokens[:, 1:]
    return RowTokens(inputs, targets, spans.targets(), positions=positions)


def _tiles(sizes: np.ndarray, width: int) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Cover spans with tiles of a few widths, since NumPy copies equal lengths at once.

    Gives each width, with the span and the offset of its tiles. A span's last two may overlap.
    """
    wider = width + 1
    while wider > 1:
        fitting = np.flatnonzero((width <= sizes) & (sizes < wider))
        which, numbers = ranges_joined(np.zeros_like(fitting), -(-sizes[fitting] // width))
        span = fitting[which]
        yield width, span, np.minimum(numbers * width, sizes[span] - width)
        wider, width = width, max(width // _TILE_STEP, 1)


def _windows(array: np.ndarray, width: int) -> np.ndarray:
    """A view of every `width` consecutive values."""
    return np.ndarray((array.size - width + 1, width), array.dtype, array, 0, [array.itemsize] * 2)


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
