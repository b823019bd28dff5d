"""Which slots of some rows are masked or withheld. It serves every packing."""

import numpy as np

from lmprep.curriculum.order.packings.base import RowSpans
from lmprep.shards.masks import Masks
from lmprep.shards.stretches import Stretches, ranges_joined

Slots = tuple[np.ndarray, np.ndarray]  # rows and columns


def masked_slots(masks: Masks, spans: RowSpans) -> Slots:
    """The targets outside the assistant's turns."""
    span, places = ranges_joined(*spans.target_ranges())
    masked = ~masks.hold(places)
    span, places = span[masked], places[masked]
    return spans.row[span], spans.column[span] + places - spans.start[span] - 1


def masked_count(masks: Masks, spans: RowSpans) -> int:
    """Its cost follows the number of spans, not of tokens."""
    return int((spans.length - 1 - masks.count(*spans.target_ranges())).sum())


def withheld_slots(withheld: Stretches, spans: RowSpans) -> tuple[Slots, Slots]:
    """The inputs and the targets that lie in `withheld`."""

    def slots(firsts: np.ndarray, stops: np.ndarray) -> Slots:
        span, stretch = withheld.overlaps(firsts, stops)
        overlap, places = ranges_joined(
            np.maximum(firsts[span], withheld.starts[stretch]),
            np.minimum(stops[span], withheld.stops[stretch]),
        )
        span = span[overlap]
        return spans.row[span], spans.column[span] + places - firsts[span]

    firsts, stops = spans.target_ranges()
    return slots(firsts - 1, stops - 1), slots(firsts, stops)
