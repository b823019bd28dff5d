"""A seeded sample of the documents of a source."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from lmprep.prep.corpus import Part, read_part

_READ_BYTES = 400 << 20  # of a larger source, only some parts are read


def sample_documents(
    folder: Path, parts: Sequence[Part], documents: int, text_bytes: int
) -> pa.RecordBatch:
    """At most `documents`, and about `text_bytes` at most, with the further column `split`."""
    chance = np.random.default_rng(0)
    order = chance.permutation(len(parts))
    enough = np.searchsorted(np.cumsum([parts[n].text_bytes for n in order]), _READ_BYTES) + 1
    parts = [parts[n] for n in np.sort(order[:enough])]
    total, size = sum(part.documents for part in parts), sum(part.text_bytes for part in parts)
    count = max(1, min(total, documents, text_bytes * total // size))
    chosen, start, found = np.sort(chance.choice(total, count, replace=False)), 0, []
    for part in parts:
        for batch in read_part(folder, part):
            low, high = np.searchsorted(chosen, [start, start + len(batch)])
            taken = batch.take(chosen[low:high] - start)
            found.append(taken.append_column("split", pa.repeat(part.split, len(taken))))
            start += len(batch)
    return pa.concat_batches(found)
