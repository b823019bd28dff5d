"""The documents of a shards folder, one by one, for `cat`."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from lmprep.files import StrPath
from lmprep.shards.flat import document_batches
from lmprep.shards.manifest import SPLITS
from lmprep.shards.reader import Shards


def iter_documents(
    folder: StrPath, source: str | None = None, split: str | None = None
) -> Iterator[dict[str, Any]]:
    """Documents in stored order. What an import lacks (origins, a tokenizer) is None."""
    shards = Shards(folder)
    if source is not None or split is not None:
        shards.sequence(source or shards.sources[0], split or SPLITS[0])  # refuses unknown names
    tokenizer = shards.tokenizer() if shards.tokenizer_info else None
    for stored in shards.manifest.sequences:
        if source not in (None, stored.source) or split not in (None, stored.split):
            continue
        sequence = shards.sequence(stored.source, stored.split)
        for first, bounds in sequence.bounds_by_segment():
            for low, high in document_batches(bounds):
                ids = sequence.read(int(bounds[low]), int(bounds[high]))
                origins = (
                    sequence.origins(range(first + low, first + high))
                    if sequence.has_origins
                    else [(None, None)] * (high - low)
                )
                ranges = pairwise((bounds[low : high + 1] - bounds[low]).tolist())
                for (file, row), (start, stop) in zip(origins, ranges, strict=True):
                    yield {
                        "source": stored.source,
                        "split": stored.split,
                        "file": file,
                        "row": row,
                        "text": tokenizer.decode(ids[start:stop]) if tokenizer else None,
                        "ids": ids[start:stop].tolist(),
                    }
