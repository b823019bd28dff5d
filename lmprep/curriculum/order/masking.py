"""Which targets of some rows lie outside the assistant's turns. It serves every packing."""

import numpy as np

from lmprep.curriculum.order.packings.base import RowSpans
from lmprep.shards.masks import Masks


def masked_slots(masks: Masks, spans: RowSpans) -> tuple[np.ndarray, np.ndarray]:
    """The row and the column of each masked target."""
    counts = spans.length - 1
    span = np.repeat(np.arange(len(counts)), counts)
    offset = np.arange(len(span)) - (counts.cumsum() - counts)[span]
    masked = ~masks.is_trained(spans.start[span] + 1 + offset)
    span, offset = span[masked], offset[masked]
    return spans.row[span], spans.column[span] + offset


def masked_count(masks: Masks, spans: RowSpans) -> int:
    """Its cost follows the number of spans, not of tokens."""
    first, stop = spans.start + 1, spans.start + spans.length
    return int((stop - first - masks.trained_before(stop) + masks.trained_before(first)).sum())
