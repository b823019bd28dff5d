"""The documents of a shards folder, one by one, for `cat`."""

import heapq
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, pairwise
from typing import NotRequired, TypedDict

from lmprep.shards.flat_tokens import document_batches
from lmprep.shards.manifest import SPLITS, SourceSegment
from lmprep.shards.reader import Shards, TokenSequence
from lmprep.storage.files import StrPath
from lmprep.tokenize.base import Tokenizer


class Document(TypedDict):
    """A line of `cat`. What an import lacks (origins, a tokenizer) is None."""

    source: str
    split: str
    file: str | None
    row: int | None
    text: str | None
    ids: NotRequired[list[int]]  # only from shards


def iter_documents(
    folder: StrPath, source: str | None = None, split: str | None = None
) -> Iterator[Document]:
    """Documents in the corpus's order."""
    shards = Shards(folder)
    tokenizer = shards.tokenizer() if shards.tokenizer_info else None
    groups: dict[tuple[int | None, str], dict[str, list[Iterator[Document]]]] = defaultdict(dict)
    for name in shards.sources if source is None else [source]:
        for its_split in SPLITS if split is None else [split]:
            sequence = shards.sequence(name, its_split)
            sequence.require_documents()
            for start, segment in sequence.placed_segments():
                documents = _documents(sequence, start, segment, tokenizer)
                groups[segment.arrival, name].setdefault(its_split, []).append(documents)
    for arrival, name in sorted(groups, key=lambda group: (group[0] or 0, group[1])):
        splits = [chain(*segments) for segments in groups[arrival, name].values()]
        if arrival is None:
            yield from chain(*splits)
        else:
            yield from heapq.merge(*splits, key=lambda found: (found["file"], found["row"]))


def _documents(
    sequence: TokenSequence, start: int, segment: SourceSegment, tokenizer: Tokenizer | None
) -> Iterator[Document]:
    bounds = sequence.bounds_in(segment)
    origins = sequence.origins_in(segment) if segment.origins else None
    for first, last in document_batches(bounds):
        ids = sequence.read(start + int(bounds[first]), start + int(bounds[last]))
        ranges = pairwise((bounds[first : last + 1] - bounds[first]).tolist())
        for number, (low, high) in enumerate(ranges, start=first):
            yield {
                "source": sequence.source,
                "split": sequence.split,
                "file": origins.names[origins.files[number]] if origins else None,
                "row": int(origins.rows[number]) if origins else None,
                "text": tokenizer.decode(ids[low:high]) if tokenizer else None,
                "ids": ids[low:high].tolist(),
            }
