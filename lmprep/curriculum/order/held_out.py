"""The fixed rows on which a source's held-out loss is measured."""

import numpy as np

from lmprep.curriculum.order.addresses import inputs_and_targets, read_windows
from lmprep.curriculum.order.curriculum import Curriculum
from lmprep.curriculum.order.packings.documents import Documents


def held_out_rows(curriculum: Curriculum, source: str, limit: int) -> tuple[np.ndarray, np.ndarray]:
    """Input and target ids of up to `limit` rows, int64 [rows, seq_len], padded as in training.

    They are spread evenly over the held-out tokens; for streams they are the first ones, in
    order. A long document keeps its start. Less than one window gives one padded row, and a
    source with nothing held out gives no rows.
    """
    plan, held_out = curriculum.plan, curriculum.validation(source)
    if plan.packing == "documents":
        bounds = held_out.sequence.document_bounds()
        documents = Documents(bounds[bounds >= held_out.start], plan.seq_len, plan.min_tokens)
        chosen = _spread(len(documents), limit)
        starts, lengths = documents.starts[chosen], documents.targets(chosen) + 1
    else:
        windows = max((held_out.tokens - 1) // plan.seq_len, 1) if held_out.tokens > 1 else 0
        chosen = _spread(min(windows, limit) if plan.packing == "streams" else windows, limit)
        starts = held_out.start + chosen * plan.seq_len
        lengths = np.full_like(starts, min(held_out.tokens, plan.seq_len + 1))
    if len(starts):
        tokens = read_windows(held_out.sequence, starts, plan.seq_len + 1, plan.vocab_size)
    else:
        tokens = np.zeros((0, plan.seq_len + 1), np.int64)
    input_ids, target_ids = inputs_and_targets(tokens, lengths)
    return input_ids, target_ids


def _spread(total: int, limit: int) -> np.ndarray:
    count = min(total, limit)
    return np.array([n * total // count for n in range(count)], np.int64)
