"""The data order, both ways: the tokens behind each row of a step, and the steps behind a token.

Needs no torch. To walk through a run:

    for steps in step_ranges(curriculum.plan, range(1, last + 1)):
        input_ids, target_ids = read_rows(curriculum, addresses(curriculum, steps)).ids()
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lmprep.curriculum.order.curriculum import Curriculum
from lmprep.curriculum.order.packings.base import RowSpans
from lmprep.curriculum.order.plan import Plan, PlanSegment
from lmprep.shards.stretches import Stretches

# The order has a fixed cost for each call, so it is computed for many steps at once.
_TOKENS_AT_ONCE = 1 << 21
_DRAWS_AT_ONCE = 1 << 16


class Addresses(NamedTuple):
    """Rows in the order of step and row. Each array is int64, with an entry for each."""

    step: np.ndarray
    row: np.ndarray  # within its step, over all ranks
    sample: np.ndarray  # rows before it in the run
    source: np.ndarray  # indexes `plan.sources`
    window: np.ndarray  # below the pin's `windows`
    spans: RowSpans  # their tokens, in `curriculum.sequence(source)`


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
    pieces = [np.zeros((5, 0), np.int64)]
    if steps:
        plan.check_step(steps[0])
        plan.check_step(steps[-1])
    pieces += [_windows(plan, p, rank, world_size) for p in step_ranges(plan, steps, world_size)]
    step, row, sample, source, window = np.concatenate(pieces, axis=1)
    spans = RowSpans.joined(
        (here, curriculum.packing.spans(plan.sources[number], window[here], sample[here]))
        for number, here in by_source(source)
    )
    return Addresses(step, row, sample, source, window, spans)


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


def by_source(sources: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each source number among these, with the places where it stands."""
    for number in np.bincount(sources).nonzero()[0].tolist():
        yield number, (sources == number).nonzero()[0]


def spans_that_drew(
    curriculum: Curriculum, source: str, wanted: Stretches, last_step: int
) -> Iterator[tuple[np.ndarray, RowSpans]]:
    """The spans up to `last_step` that hold any of these tokens, and the step of each.

    Inputs and targets both count. It inverts the order, so its cost follows the size of the
    answer, not the length of the run. Edge, cropped and held-out tokens are in no span.
    """
    plan = curriculum.plan
    number, length = plan.source_numbers[source], plan.run_length
    if not (drawn := plan.cursors_at(last_step)[source]):
        return
    windows = curriculum.packing.windows_over(source, wanted)
    epochs = -(-drawn // plan.units(source))
    for first in range(0, total := len(windows) * epochs, _DRAWS_AT_ONCE):
        epoch, which = np.divmod(np.arange(first, min(first + _DRAWS_AT_ONCE, total)), len(windows))
        draws = plan.shuffles.draws_of(number, windows[which] // length, epoch)
        for segment in plan.segments:
            numbers = draws - segment.cursors.get(source, 0)
            if not (here := (numbers >= 0) & (numbers < segment.quotas.get(source, 0))).any():
                continue
            places, own = plan.mixer(segment).positions(number, numbers[here]), windows[which[here]]
            # A crop follows from the sample number, which is the place where a draw is one row.
            spans = curriculum.packing.spans(source, own, segment.first_sample + places)
            steps = plan.steps_of_places(segment, places) + own % length
            steps = steps[spans.row]
            touched = wanted.count(spans.start, spans.start + spans.length) > 0
            kept = touched & (steps <= min(segment.last_step, last_step))
            yield steps[kept], spans.chosen(kept)


def steps_that_drew(
    curriculum: Curriculum, source: str, start: int, stop: int, last_step: int
) -> list[int]:
    """The steps up to `last_step` with a row that holds any of the tokens start..stop - 1."""
    found = spans_that_drew(curriculum, source, Stretches([start, stop]), last_step)
    return sorted({step for steps, _ in found for step in steps.tolist()})
