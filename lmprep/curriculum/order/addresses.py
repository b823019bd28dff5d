"""The data order, both ways: the tokens behind each row of a step, and the steps behind a token.

Needs no torch. To walk through a run:

    for steps in step_ranges(curriculum.plan, range(1, last + 1)):
        rows = addresses(curriculum, steps)
        input_ids, target_ids = inputs_and_targets(read_rows(curriculum, rows), rows.length)
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lmprep.curriculum.order.curriculum import Curriculum
from lmprep.curriculum.order.packings.documents import crop_offsets
from lmprep.curriculum.order.plan import Plan, PlanSegment
from lmprep.errors import LmprepError
from lmprep.shards.manifest import id_dtype
from lmprep.shards.reader import TokenSequence

PAD_INPUT = 0
PAD_TARGET = -100

# The order has a fixed cost for each call, so it is computed for many steps at once.
_TOKENS_AT_ONCE = 1 << 20
_DRAWS_AT_ONCE = 1 << 16


class Addresses(NamedTuple):
    """Rows in the order of step and row. Each field is an int64 array with an entry for each."""

    step: np.ndarray
    row: np.ndarray  # within its step, over all ranks
    sample: np.ndarray  # rows before it in the run
    source: np.ndarray  # indexes `plan.sources`
    window: np.ndarray  # below the pin's `windows`; for documents see `Documents.numbers`
    start: np.ndarray  # its first token, in `curriculum.sequence(source)`
    length: np.ndarray  # its tokens, one more than its real targets


def step_ranges(plan: Plan, steps: range, world_size: int = 1) -> Iterator[range]:
    """Cut ascending `steps` into pieces that take little memory, each inside one segment."""
    while steps:
        segment = plan.segment_at(steps[0])
        by_tokens = _TOKENS_AT_ONCE * world_size // (segment.batch_size * plan.seq_len)
        by_draws = _DRAWS_AT_ONCE // (segment.batch_size * steps.step)
        left = (segment.last_step - steps[0]) // steps.step + 1
        count = max(min(by_tokens, by_draws, left), 1)
        yield steps[:count]
        steps = steps[count:]


def addresses(
    curriculum: Curriculum, steps: range, rank: int = 0, world_size: int = 1
) -> Addresses:
    """A rank's rows of some ascending steps; by default all rows. No token is read."""
    plan = curriculum.plan
    if not steps:
        return Addresses(*np.zeros((len(Addresses._fields), 0), np.int64))
    plan.check_step(steps[0])
    plan.check_step(steps[-1])
    pieces = [_windows(plan, p, rank, world_size) for p in step_ranges(plan, steps, world_size)]
    step, row, sample, source, window = np.concatenate(pieces, axis=1)
    start, length = window * plan.seq_len, np.full_like(window, plan.seq_len + 1)
    if plan.packing == "documents":
        for number, here in _by_source(source):
            start[here], length[here] = _crop(curriculum, number, window[here], sample[here])
    return Addresses(step, row, sample, source, window, start, length)


def step_rows(plan: Plan, steps: range) -> tuple[np.ndarray, np.ndarray]:
    """For steps of one segment: the rows of each, and the sample number of its row 0."""
    segment, length = plan.segment_at(steps[0]), plan.run_length
    block, offset = np.divmod(np.array(steps) - segment.first_step, length)
    rows = np.minimum(segment.batch_size, segment.draws - block * segment.batch_size)
    return rows, segment.first_sample + block * segment.batch_size * length + offset * rows


def _windows(plan: Plan, steps: range, rank: int, world_size: int) -> np.ndarray:
    segment = plan.segment_at(steps[0])
    rows, first_sample = step_rows(plan, steps)
    first_row = rank * rows // world_size
    counts = (rank + 1) * rows // world_size - first_row
    step = np.repeat(np.array(steps), counts)
    row = np.arange(len(step)) + np.repeat(first_row - (counts.cumsum() - counts), counts)
    block, offset = np.divmod(step - segment.first_step, plan.run_length)
    source, unit = _draw(plan, segment, block * segment.batch_size + row)
    sample = np.repeat(first_sample, counts) + row
    return np.stack([step, row, sample, source, unit * plan.run_length + offset])


def _draw(plan: Plan, segment: PlanSegment, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The source and the unit of each of these draws of a segment."""
    if not len(places):
        return places, places
    lowest = int(places.min())
    sources, numbers = plan.mixer(segment).assign(lowest, int(places.max()) + 1)
    sources, numbers = sources[places - lowest], numbers[places - lowest]
    cursors = np.array([segment.cursors.get(name, 0) for name in plan.sources])
    return sources, plan.shuffles.drawn(sources, cursors[sources] + numbers)


def _by_source(sources: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    for number in np.flatnonzero(np.bincount(sources)).tolist():
        yield number, np.flatnonzero(sources == number)


def _crop(
    curriculum: Curriculum, source: int, windows: np.ndarray, samples: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The start and length of what these samples keep of their documents."""
    plan = curriculum.plan
    documents = curriculum.documents(plan.sources[source])
    length = documents.targets(windows) + 1
    offset = crop_offsets(plan.seed, plan.crop_limits, samples, documents.lengths[windows] - length)
    return documents.starts[windows] + offset, length


def read_rows(curriculum: Curriculum, rows: Addresses) -> np.ndarray:
    """The tokens at these addresses, [rows, seq_len + 1]. Those past a row's length are filler."""
    plan = curriculum.plan
    tokens = np.empty((len(rows.step), plan.seq_len + 1), id_dtype(plan.vocab_size))
    for number, here in _by_source(rows.source):
        sequence = curriculum.sequence(plan.sources[number])
        tokens[here] = read_windows(sequence, rows.start[here], plan.seq_len + 1, plan.vocab_size)
    return tokens


def read_windows(
    sequence: TokenSequence, starts: np.ndarray, length: int, vocab_size: int
) -> np.ndarray:
    """`length` tokens from each start, with zeros past the end. Ids out of range are refused."""
    whole = starts + length <= sequence.tokens
    if whole.all():
        tokens = sequence.gather(starts, length)
    else:
        tokens = np.zeros((len(starts), length), sequence.dtype)
        if whole.any():
            tokens[whole] = sequence.gather(starts[whole], length)
        for row in np.flatnonzero(~whole):
            rest = sequence.read(int(starts[row]), sequence.tokens)
            tokens[row, : len(rest)] = rest
    unsigned = tokens.view(f"u{tokens.itemsize}")  # so that one pass finds negative ids too
    if unsigned.max(initial=0) >= vocab_size:
        row, column = np.argwhere(unsigned >= vocab_size)[0]
        place = int(starts[row] + column)
        piece = next(iter(sequence.locate(place, place + 1)))
        raise LmprepError(
            f"{piece.reader.path} holds the id {tokens[row, column]} at token {piece.start:,}, "
            f"outside the vocabulary of {vocab_size:,}; it is damaged or was made with another "
            f"tokenizer. Check it with `lmprep verify {sequence.folder}`"
        )
    return tokens


def inputs_and_targets(
    tokens: np.ndarray, lengths: np.ndarray | None, out: np.ndarray | None = None
) -> np.ndarray:
    """Rows as a model takes them: int64 [2, rows, seq_len], padded where `lengths` fall short."""
    seq_len = tokens.shape[1] - 1
    pair = np.empty((2, len(tokens), seq_len), np.int64) if out is None else out
    pair[0], pair[1] = tokens[:, :-1], tokens[:, 1:]
    if lengths is not None:
        padding = np.arange(1, seq_len + 1) >= lengths[:, None]
        np.copyto(pair[0], PAD_INPUT, where=padding)
        np.copyto(pair[1], PAD_TARGET, where=padding)
    return pair


def steps_that_drew(
    curriculum: Curriculum, source: str, start: int, stop: int, last_step: int
) -> list[int]:
    """The steps up to `last_step` with a row that holds any of a source's tokens start..stop - 1.

    Inputs and targets both count. It inverts the order, so its cost follows the size of the
    answer, not the length of the run. Edge, cropped and held-out tokens give no step.
    """
    plan = curriculum.plan
    number, length, units = plan.source_numbers[source], plan.run_length, plan.units(source)
    windows = _windows_over(curriculum, source, start, stop)
    if not len(windows):
        return []
    epochs = np.arange(-(-plan.cursors_at(last_step)[source] // units))
    windows, epochs = np.tile(windows, len(epochs)), np.repeat(epochs, len(windows))
    draws = plan.shuffles.draws_of(number, windows // length, epochs)
    found: set[int] = set()
    for segment in plan.segments:
        numbers = draws - segment.cursors.get(source, 0)
        here = (numbers >= 0) & (numbers < segment.quotas.get(source, 0))
        if not here.any():
            continue
        places = plan.mixer(segment).positions(number, numbers[here])
        steps = segment.first_step + places // segment.batch_size * length + windows[here] % length
        seen = steps <= min(segment.last_step, last_step)
        if plan.packing == "documents":
            starts, lengths = _crop(
                curriculum, number, windows[here], segment.first_sample + places
            )
            seen &= (starts < stop) & (starts + lengths > start)
        found.update(steps[seen].tolist())
    return sorted(found)


def _windows_over(curriculum: Curriculum, source: str, start: int, stop: int) -> np.ndarray:
    plan = curriculum.plan
    if start >= stop:
        return np.arange(0)
    if plan.packing == "documents":
        documents = curriculum.documents(source)
        first = max(int(documents.starts.searchsorted(start, "right")) - 1, 0)
        return np.arange(first, documents.starts.searchsorted(stop))
    first, last = max(start - 1, 0) // plan.seq_len, (stop - 1) // plan.seq_len
    return np.arange(first, min(last + 1, plan.pin(source).windows))
