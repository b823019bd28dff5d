"""Open a shards folder. Opening reads only the manifest; no format needs torch."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from lmprep.errors import LmprepError, suggest
from lmprep.shards.flat_tokens import FlatTokens, ReaderSpan
from lmprep.shards.formats.megatron import read_index
from lmprep.shards.formats.origins import Origins
from lmprep.shards.formats.token_files import TokenFileReader
from lmprep.shards.identity import block_bounds, digest_of, identity_of
from lmprep.shards.manifest import (
    RESTORE_SHARDS,
    SPLITS,
    TOKENIZER_FOLDER,
    ShardsManifest,
    SourceSegment,
    SourceSplit,
    SplitName,
)
from lmprep.shards.masks import Masks
from lmprep.storage.files import StrPath
from lmprep.tokenize.info import id_dtype

if TYPE_CHECKING:
    from lmprep.tokenize.base import Tokenizer


class PlacedDocument(NamedTuple):
    """A document's origin, and its tokens in its split, separators included."""

    file: str
    row: int
    start: int
    stop: int


class TokenSequence(FlatTokens):
    """A source's split: its tokens and, unless an import lacks them, documents and origins."""

    def __init__(
        self, folder: Path, stored: SourceSplit, spans: list[ReaderSpan], vocab_size: int
    ) -> None:
        super().__init__(spans, id_dtype(vocab_size))
        self.vocab_size = vocab_size
        self.folder, self.source, self.split = folder, stored.source, stored.split
        self.segments = stored.segments
        self.documents = stored.documents
        self._stored = stored

    @cached_property
    def identity(self) -> str:
        """A hash of the ids and document lengths, whatever files hold them."""
        return identity_of(self._whole_segments)

    @cached_property
    def _whole_segments(self) -> list[SourceSegment]:
        """The segments up to `self.tokens`; one that it cuts is hashed again from the files."""
        return [
            segment if start + segment.tokens <= self.tokens else self._cut(segment, start)
            for start, segment in self.placed_segments()
        ]

    @cached_property
    def masks(self) -> Masks:
        """The tokens of the assistant's turns. A plain source has none."""
        parts = ((start, self.masks_in(segment)) for start, segment in self.placed_segments())
        return Masks.joined(parts).between(0, self.tokens)

    def placed_segments(self) -> Iterator[tuple[int, SourceSegment]]:
        """Each segment, with the place of its first token."""
        start = 0
        for segment in self.segments:
            if start < self.tokens:
                yield start, segment
            start += segment.tokens

    def _cut(self, segment: SourceSegment, start: int) -> SourceSegment:
        tokens = self.tokens - start
        bounds = self.bounds_in(segment) if segment.index else block_bounds(tokens)
        bounds = bounds[bounds <= tokens]
        if bounds[-1] != tokens:
            raise self._never_had(self.tokens)
        return SourceSegment(
            tokens=tokens,
            digest=digest_of(self, start + bounds, self.vocab_size),
            documents=len(bounds) - 1 if segment.index else None,
        )

    def prefix(self, tokens: int) -> "TokenSequence":
        """The sequence as it was when it had `tokens` tokens, before later appends."""
        if not 0 <= tokens <= self.tokens:
            raise self._never_had(tokens)
        spans = list(self.locate(0, tokens))
        earlier = TokenSequence(self.folder, self._stored, spans, self.vocab_size)
        segments = earlier._whole_segments
        if earlier.documents is not None:
            earlier.documents = sum(segment.documents or 0 for segment in segments)
        return earlier

    def _never_had(self, tokens: int) -> LmprepError:
        return LmprepError(
            f"source {self.source!r} in {self.folder} has changed: it had {tokens:,} {self.split} "
            f"tokens, and its {self._stored.tokens:,} tokens do not start with those. Restore "
            "the earlier shards, or give the new data another source name"
        )

    def document_bounds(self) -> np.ndarray:
        """Where each document starts, and then `self.tokens`."""
        documents = self.require_documents()
        ends = (start + self.bounds_in(segment)[1:] for start, segment in self.placed_segments())
        return np.concatenate([np.zeros(1, np.int64), *ends])[: documents + 1]

    def documents_in(self, starts: np.ndarray, stops: np.ndarray) -> list[range]:
        """The documents that each range of tokens touches. It reads only the indexes needed."""
        places = np.concatenate([starts, np.asarray(stops) - 1]).astype(np.int64)
        numbers, start = np.zeros(len(places), np.int64), 0
        for first, segment in self._numbered_segments():
            if (inside := (start <= places) & (places < start + segment.tokens)).any():
                found = self.bounds_in(segment).searchsorted(places[inside] - start, "right")
                numbers[inside] = first + found - 1
            start += segment.tokens
        return [range(first, last + 1) for first, last in numbers.reshape(2, -1).T.tolist()]

    def origins(self, doc_numbers: Iterable[int]) -> list[tuple[str, int]]:
        """The input file and row of each of these documents."""
        wanted = np.fromiter(doc_numbers, np.int64)
        found: dict[int, tuple[str, int]] = {}
        for first, segment in self._numbered_segments():
            here = wanted[(first <= wanted) & (wanted < first + (segment.documents or 0))]
            if len(here):
                stored = self.origins_in(segment)
                names = (stored.names[file] for file in stored.files[here - first].tolist())
                rows = stored.rows[here - first].tolist()
                found.update(zip(here.tolist(), zip(names, rows, strict=True), strict=True))
        return [found[number] for number in wanted.tolist()]

    def documents_from(self, rows: Mapping[str, Collection[int]]) -> Iterator[PlacedDocument]:
        """Those that came from these rows of these input files, in stored order."""
        self.require_documents()
        for start, segment in self.placed_segments():
            stored, found = self.origins_in(segment), np.zeros(segment.documents or 0, bool)
            for number, name in enumerate(stored.names):
                if name in rows:
                    found |= (stored.files == number) & np.isin(stored.rows, list(rows[name]))
            if not found.any():
                continue
            bounds = start + self.bounds_in(segment)
            for at in np.flatnonzero(found & (bounds[1:] <= self.tokens)).tolist():
                file, row = stored.names[stored.files[at]], int(stored.rows[at])
                yield PlacedDocument(file, row, *bounds[at : at + 2].tolist())

    def require_documents(self) -> int:
        if self.documents is None:
            raise LmprepError(
                f"source {self.source!r} in {self.folder} has no document index, as it was "
                "imported from a format without one; import it again with --eod-id"
            )
        return self.documents

    def require_origins(self) -> None:
        self.require_documents()
        for segment in self.segments:
            if not segment.origins:
                self.origins_in(segment)  # raises the reason

    def _numbered_segments(self) -> Iterator[tuple[int, SourceSegment]]:
        """Each segment, with the number of its first document."""
        first, documents = 0, self.require_documents()
        for segment in self.segments:
            if first < documents:
                yield first, segment
            first += segment.documents or 0

    def bounds_in(self, segment: SourceSegment) -> np.ndarray:
        """The bounds of a segment's documents, or of its blocks if it has no index."""
        if not segment.index:
            return block_bounds(segment.tokens)
        segment.index.check(self.folder, RESTORE_SHARDS)
        path = self.folder / segment.index.path
        bounds = read_index(path).document_bounds
        if (len(bounds) - 1, bounds[-1]) != (segment.documents, segment.tokens):
            raise LmprepError(f"{path} disagrees with its manifest; restore or remake it")
        return bounds

    def masks_in(self, segment: SourceSegment) -> Masks:
        if not segment.masks:
            return Masks.joined([])
        segment.masks.check(self.folder, RESTORE_SHARDS)
        return Masks.read(self.folder / segment.masks.path, segment.tokens)

    def origins_in(self, segment: SourceSegment) -> Origins:
        if not segment.origins:
            raise LmprepError(
                f"source {self.source!r} in {self.folder} has no origins, as it was imported from "
                "a format without them; shards made by `lmprep shard` have origins"
            )
        segment.origins.check(self.folder, RESTORE_SHARDS)
        return Origins.read(self.folder / segment.origins.path, segment.documents or 0)


class Shards:
    def __init__(self, folder: StrPath) -> None:
        self.folder = Path(folder).absolute()
        self.manifest = ShardsManifest.read(Path(folder))
        self.vocab_size = self.manifest.vocab_size
        self.tokenizer_info = self.manifest.tokenizer
        self.counts: dict[str, Any] = self.manifest.counts
        self._stored: dict[SplitName, SourceSplit] = {
            (s.source, s.split): s for s in self.manifest.sequences
        }
        self.sources = sorted({source for source, _ in self._stored})
        self.chat_sources = self.manifest.chat_sources
        self._readers = {f.path: TokenFileReader(self.folder, f) for f in self.manifest.files}

    def tokenizer(self) -> "Tokenizer":
        from lmprep.tokenize.loading import open_saved  # it loads numba, which planning never needs

        if self.tokenizer_info is None:
            raise LmprepError(
                f"{self.folder} has no tokenizer, as it was imported without one; "
                "import it again with --tokenizer"
            )
        return open_saved(self.folder / TOKENIZER_FOLDER, self.tokenizer_info)

    def check_sizes(self) -> None:
        """Refuse a missing or cut file. `verify` also reads the contents."""
        for file in self.manifest.stored_files():
            file.check(self.folder, RESTORE_SHARDS, contents=False)

    def sequence(
        self, source: str, split: str = "train", *, tokens: int | None = None
    ) -> TokenSequence:
        """A split of a source, perhaps empty; with `tokens`, as it was at that length."""
        if source not in self.sources:
            raise LmprepError(
                f"{self.folder} has no source {source!r}; {suggest(source, self.sources)}"
            )
        if split not in SPLITS:
            raise LmprepError(f"unknown split {split!r}; {suggest(split, SPLITS)}")
        stored = self._stored.get((source, split)) or SourceSplit.of(source, split, [], [])
        spans = [ReaderSpan(self._readers[file], start, stop) for file, start, stop in stored.spans]
        whole = TokenSequence(self.folder, stored, spans, self.vocab_size)
        return whole if tokens in (None, whole.tokens) else whole.prefix(tokens or 0)
