"""The masked targets that a run has sampled. No token is read, and no other source is visited."""

from collections.abc import Iterator

import numpy as np

from lmprep.curriculum.order.curriculum import Curriculum
from lmprep.curriculum.order.masking import masked_count
from lmprep.curriculum.order.plan import Plan
from lmprep.shards.stretches import Stretches

_ROWS_AT_ONCE = 1 << 18


def masked_tokens(curriculum: Curriculum, source: str, step: int, skipped: Stretches) -> int:
    """Up to `step`, and outside the `skipped` steps. Withheld ones are among them."""
    masks, total = curriculum.sequence(source).masks, 0
    for steps, windows, samples in _sampled_rows(curriculum.plan, source, step):
        if (taken := ~skipped.hold(steps)).any():
            spans = curriculum.packing.spans(source, windows[taken], samples[taken])
            total += masked_count(masks, spans)
    return total


def _sampled_rows(plan: Plan, source: str, step: int) -> Iterator[tuple[np.ndarray, ...]]:
    """The step, the window and its draw's sample number, for a source's rows up to `step`."""
    number, length = plan.source_numbers[source], plan.run_length
    at_once, offsets = max(_ROWS_AT_ONCE // length, 1), np.arange(length)
    for segment in plan.segments:
        draws = plan.segment_draws(segment, step).get(source, 0)
        for first in range(0, draws, at_once):
            numbers = np.arange(first, min(first + at_once, draws))
            places = plan.mixer(segment).positions(number, numbers)[:, None]
            units = plan.shuffles.drawn(number, segment.cursors[source] + numbers)[:, None]
            steps = plan.steps_of_places(segment, places) + offsets
            rows = np.broadcast_arrays(
                steps, units * length + offsets, segment.first_sample + places
            )
            yield tuple(field[steps <= min(step, segment.last_step)] for field in rows)
