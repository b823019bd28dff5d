"""One pass over a corpus or shards, in pieces that threads search."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby, repeat
from pathlib import Path
from typing import NamedTuple, NotRequired, TypedDict

import numpy as np
import pyarrow as pa

from lmprep.judge.exposure.decoding import TableDecoder
from lmprep.judge.exposure.queries import Hit, Query
from lmprep.prep.corpus import CorpusManifest, Part, read_part
from lmprep.progress import progress
from lmprep.shards.flat_tokens import document_batches
from lmprep.shards.formats.origins import Origins
from lmprep.shards.reader import TokenSequence
from lmprep.workers import task_runner

PIECE_TOKENS = 1 << 19  # so few that their text stays in the CPU's cache
_CONTEXT_BYTES = 40
_MOST_QUOTED_BYTES = 200


class Match(TypedDict):
    source: str
    split: str
    file: str | None  # None, with `row`, for imported tokens without origins
    row: int | None
    snippet: str
    example: NotRequired[int]  # its row in the task
    steps: NotRequired[list[int]]  # for a run


class Located(NamedTuple):
    match: Match
    tokens: np.ndarray | None = None  # [occurrences, 2] in its split, if they were asked for


# It gives its count of matches and, unless enough are listed already, the matches.
_Piece = Callable[[], tuple[int, list[Located]]]


@dataclass
class Scan:
    query: Query
    limit: int | None
    workers: int | None
    count: int = 0
    listed: list[Located] = field(default_factory=list)  # the first `limit`

    def corpus(self, folder: Path) -> None:
        parts = CorpusManifest.read(folder).parts
        pieces = ((part.file.size, partial(self._part, folder, part)) for part in parts)
        self._run(pieces, sum(part.file.size for part in parts), "bytes")

    def shards(self, sequences: list[tuple[TokenSequence, TableDecoder]], *, tokens: bool) -> None:
        def pieces() -> Iterator[tuple[int, _Piece]]:
            for sequence, decoder in sequences:
                for start, segment in sequence.placed_segments():
                    bounds = start + sequence.bounds_in(segment)
                    bounds = bounds[bounds <= sequence.tokens]  # a run ignores what was appended
                    origins = sequence.origins_in(segment) if segment.origins else None
                    for first, last in document_batches(bounds, PIECE_TOKENS):
                        own = bounds[first : last + 1], origins and origins[first:last]
                        search = partial(self._documents, sequence, decoder, *own, tokens)
                        yield int(bounds[last] - bounds[first]), search

        self._run(pieces(), sum(sequence.tokens for sequence, _ in sequences), "tokens")

    def _run(self, pieces: Iterator[tuple[int, _Piece]], total: int, unit: str) -> None:
        with (
            task_runner(self.workers, threads=True) as runner,
            progress("find", total, unit) as advance,
        ):
            for size, (count, found) in runner.map(lambda piece: (piece[0], piece[1]()), pieces):
                self.count += count
                self.listed += found[: self._room()]
                advance(size)

    def _room(self) -> int | None:
        return None if self.limit is None else self.limit - len(self.listed)

    def _part(self, folder: Path, part: Part) -> tuple[int, list[Located]]:
        count, found = 0, []
        for batch in read_part(folder, part, ["text", "file", "row"]):
            hits = self.query.hits(batch["text"])
            count += len(hits)
            for hit, text in _with_texts(hits[: self._room()], batch["text"]):
                origin = batch["file"][hit.document].as_py(), batch["row"][hit.document].as_py()
                found.append(Located(_match(part.source, part.split, origin, text, hit)))
        return count, found

    def _documents(
        self,
        sequence: TokenSequence,
        decoder: TableDecoder,
        bounds: np.ndarray,
        origins: Origins | None,
        with_tokens: bool,
    ) -> tuple[int, list[Located]]:
        start = int(bounds[0])
        ids, bounds = sequence.read(start, int(bounds[-1])), bounds - start
        texts = decoder.texts(ids, bounds)
        hits, found = self.query.hits(texts), []
        for hit, text in _with_texts(hits[: self._room()], texts):
            at, tokens = hit.document, None
            if with_tokens:
                own, places = ids[bounds[at] : bounds[at + 1]], np.array(list(hit.places(text)))
                tokens = start + bounds[at] + decoder.tokens_of(own, len(text), places)
            origin = (origins.names[origins.files[at]], int(origins.rows[at])) if origins else None
            match = _match(sequence.source, sequence.split, origin, text, hit)
            found.append(Located(match, tokens))
        return len(hits), found


def _with_texts(hits: list[Hit], texts: pa.Array) -> Iterator[tuple[Hit, bytes]]:
    for document, own in groupby(hits, lambda hit: hit.document):
        yield from zip(own, repeat(bytes(texts[document].as_buffer())))


def _match(source: str, split: str, origin: tuple[str, int] | None, text: bytes, hit: Hit) -> Match:
    start, stop = next(hit.places(text))
    stop = min(stop, start + _MOST_QUOTED_BYTES) + _CONTEXT_BYTES
    snippet = text[max(start - _CONTEXT_BYTES, 0) : stop].decode(errors="ignore")
    file, row = origin or (None, None)
    match = Match(source=source, split=split, file=file, row=row, snippet=snippet)
    if hit.example is not None:
        match["example"] = hit.example
    return match
