"""Open a shards folder. Opening reads only the manifest; no format needs torch."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from lmprep.errors import LmprepError, suggest
from lmprep.files import StrPath
from lmprep.shards.flat import FlatTokens, Piece, document_batches
from lmprep.shards.identity import block_lengths, extend_digest, format_digest, identity_of
from lmprep.shards.manifest import (
    SPLITS,
    TOKENIZER_FOLDER,
    Segment,
    ShardsManifest,
    SourceSplit,
    id_dtype,
)
from lmprep.shards.megatron import read_index
from lmprep.shards.origins import Origins
from lmprep.shards.token_files import TokenFileReader

if TYPE_CHECKING:
    from lmprep.tokenize.loading import Tokenizer


class TokenSequence(FlatTokens):
    """A source's split: its tokens and, unless an import lacks them, documents and origins."""

    def __init__(self, folder: Path, stored: SourceSplit, pieces: list[Piece], dtype: str) -> None:
        super().__init__(pieces, dtype)
        self.folder, self.source, self.split = folder, stored.source, stored.split
        self.segments = stored.segments
        self.documents = stored.documents
        self._stored = stored

    @cached_property
    def identity(self) -> str:
        """A hash of the ids and document lengths, whatever files hold them."""
        return identity_of(self._whole_segments)

    @property
    def has_origins(self) -> bool:
        return all(segment.origins for segment in self.segments)

    @cached_property
    def _whole_segments(self) -> list[Segment]:
        """The segments up to `self.tokens`; one that it cuts is hashed again from the files."""
        kept, start = [], 0
        for segment in self.segments:
            if start < self.tokens < start + segment.tokens:
                kept.append(self._cut(segment, start))
            elif start < self.tokens:
                kept.append(segment)
            start += segment.tokens
        return kept

    def _cut(self, segment: Segment, start: int) -> Segment:
        tokens = self.tokens - start
        if segment.index:
            bounds = self._bounds_in(segment)
            bounds = bounds[bounds <= tokens]
            if bounds[-1] != tokens:
                raise self._never_had(self.tokens)
        else:
            bounds = np.concatenate([[0], block_lengths(tokens).cumsum()])
        digest = 0
        for first, last in document_batches(bounds):
            ids = self.read(start + int(bounds[first]), start + int(bounds[last]))
            digest = extend_digest(digest, ids, np.diff(bounds[first : last + 1]))
        documents = len(bounds) - 1 if segment.index else None
        return Segment(tokens=tokens, digest=format_digest(digest), documents=documents)

    def prefix(self, tokens: int) -> "TokenSequence":
        """The sequence as it was when it had `tokens` tokens, before later appends."""
        if not 0 <= tokens <= self.tokens:
            raise self._never_had(tokens)
        pieces = list(self.locate(0, tokens))
        earlier = TokenSequence(self.folder, self._stored, pieces, self.dtype.name)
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
        parts, start = [np.zeros(1, np.int64)], 0
        for _, segment in self._numbered_segments():
            parts.append(self._bounds_in(segment)[1:] + start)
            start += segment.tokens
        return np.concatenate(parts)[: (self.documents or 0) + 1]

    def documents_in(self, starts: np.ndarray, stops: np.ndarray) -> list[range]:
        """The documents that each range of tokens touches. It reads only the indexes needed."""
        places = np.concatenate([starts, np.asarray(stops) - 1]).astype(np.int64)
        numbers, start = np.zeros(len(places), np.int64), 0
        for first, segment in self._numbered_segments():
            if (inside := (start <= places) & (places < start + segment.tokens)).any():
                found = self._bounds_in(segment).searchsorted(places[inside] - start, "right")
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
                stored = self._origins_in(segment)
                names = (stored.names[file] for file in stored.files[here - first].tolist())
                rows = stored.rows[here - first].tolist()
                found.update(zip(here.tolist(), zip(names, rows, strict=True), strict=True))
        return [found[number] for number in wanted.tolist()]

    def find_documents(self, file: str, row: int) -> list[int]:
        """The numbers of the documents that came from this row of this input file."""
        found = []
        for first, segment in self._numbered_segments():
            stored = self._origins_in(segment)
            if file in stored.names:
                matches = (stored.files == stored.names.index(file)) & (stored.rows == row)
                found += (first + np.flatnonzero(matches)).tolist()
        return [number for number in found if number < (self.documents or 0)]

    def _numbered_segments(self) -> Iterator[tuple[int, Segment]]:
        """Each segment, with the number of its first document."""
        if self.documents is None:
            raise LmprepError(
                f"source {self.source!r} in {self.folder} has no document index, as it was "
                "imported from a format without one; import it again with --find-documents"
            )
        first = 0
        for segment in self.segments:
            if first < self.documents:
                yield first, segment
            first += segment.documents or 0

    def _bounds_in(self, segment: Segment) -> np.ndarray:
        assert segment.index
        path = self.folder / segment.index.path
        bounds = read_index(path).document_bounds
        if (len(bounds) - 1, bounds[-1]) != (segment.documents, segment.tokens):
            raise LmprepError(f"{path} disagrees with its manifest; restore or remake it")
        return bounds

    def _origins_in(self, segment: Segment) -> Origins:
        if not segment.origins:
            raise LmprepError(
                f"source {self.source!r} in {self.folder} has no origins, as it was imported from "
                "a format without them; shards made by `lmprep shard` have origins"
            )
        return Origins.read(self.folder / segment.origins.path, segment.documents or 0)


class Shards:
    def __init__(self, folder: StrPath) -> None:
        self.folder = Path(folder).absolute()
        self.manifest = ShardsManifest.read(Path(folder))
        self.vocab_size = self.manifest.vocab_size
        self.tokenizer_info = self.manifest.tokenizer
        self.counts: dict[str, Any] = self.manifest.counts
        self._stored = {(part.source, part.split): part for part in self.manifest.sequences}
        self.sources = sorted({source for source, _ in self._stored})
        self._readers = {f.path: TokenFileReader(self.folder, f) for f in self.manifest.files}

    def tokenizer(self) -> "Tokenizer":
        from lmprep.tokenize.loading import open_saved

        if self.tokenizer_info is None:
            raise LmprepError(
                f"{self.folder} has no tokenizer, as it was imported without one; "
                "import it again with --tokenizer"
            )
        return open_saved(self.folder / TOKENIZER_FOLDER, self.tokenizer_info)

    def check_sizes(self) -> None:
        """Refuse a missing or cut file. `verify` also reads the contents."""
        for file in self.manifest.stored_files():
            if fault := file.fault(self.folder, contents=False):
                raise LmprepError(f"{fault}; restore it, or make the shards again")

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
        stored = self._stored.get((source, split)) or SourceSplit.model_validate(
            {"source": source, "split": split, "spans": [], "segments": []}
        )
        pieces = [Piece(self._readers[file], start, stop) for file, start, stop in stored.spans]
        whole = TokenSequence(self.folder, stored, pieces, id_dtype(self.vocab_size))
        return whole if tokens in (None, whole.tokens) else whole.prefix(tokens or 0)
