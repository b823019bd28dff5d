"""Describe other tools' files in lmprep's terms: flat ones in place, lists as new shards."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from lmprep.progress import note, progress
from lmprep.shards.flat_tokens import FlatTokens, ReaderSpan, document_batches
from lmprep.shards.formats.megatron import index_blocks
from lmprep.shards.formats.origins import Origins
from lmprep.shards.formats.token_files import TokenFileReader
from lmprep.shards.identity import block_bounds, check_ids, digest_of
from lmprep.shards.interchange.converted_formats import Rows, count_rows
from lmprep.shards.interchange.finding import Found
from lmprep.shards.interchange.in_place_formats import InPlaceFile
from lmprep.shards.interchange.vocabulary import check_width
from lmprep.shards.manifest import (
    DEFAULT_SHARD_TOKENS,
    FileSpan,
    SourceSegment,
    SourceSplit,
    TokenFile,
    file_name,
)
from lmprep.shards.reader import TokenSequence
from lmprep.shards.write.bin_shards import (
    MAX_SHARD_DOCUMENTS,
    EncodedDocuments,
    write_shards,
)
from lmprep.storage.files import hash_file, hash_json
from lmprep.storage.manifests import write_blocks
from lmprep.tokenize.info import id_dtype
from lmprep.workers import Runner

InPlaceSpan = tuple[InPlaceFile, int, int]
RowReader = Callable[[Path], Iterator[Rows]]

_SEGMENT_TOKENS = 1 << 30


def stem_of(source: str, split: str) -> str:
    return f"{file_name(source)}/{split}"


def stored_path(path: Path, folder: Path) -> str:
    return os.path.relpath(path.parent.resolve() / path.name, folder)


@dataclass
class Adopter:
    """Gathers the `sequences`, `files` and row `counts` of one import.

    What it writes goes to `draft`, so that `folder` stays as it is until all has been checked.
    """

    folder: Path
    draft: Path
    vocab_size: int
    runner: Runner
    sequences: list[SourceSplit] = field(default_factory=list)
    files: dict[str, TokenFile] = field(default_factory=dict)
    counts: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    separated: set[str] = field(default_factory=set)  # the sources in which `eod_id` occurs

    def opened(self, stored: SourceSplit) -> TokenSequence:
        return TokenSequence(self.draft, stored, self._readable(stored.spans), self.vocab_size)

    def _readable(self, spans: list[FileSpan]) -> list[ReaderSpan]:
        files = (self.files[path] for path in {span.file for span in spans})
        readers = {
            file.path: TokenFileReader(self.folder if file.in_place else self.draft, file)
            for file in files
        }
        return [ReaderSpan(readers[path], start, stop) for path, start, stop in spans]

    def record_files(self, files: list[InPlaceFile]) -> None:
        records = self.runner.map_with_progress(
            self._record, files, "hash", lambda file: file.path.stat().st_size
        )
        self.files |= {record.path: record for record in records}

    def _record(self, file: InPlaceFile) -> TokenFile:
        return TokenFile(
            path=stored_path(file.path, self.folder),
            size=file.path.stat().st_size,
            hash=hash_file(file.path),
            dtype=file.dtype,
            tokens=file.tokens,
            offset=file.offset,
            stride=file.stride,
            in_place=True,
        )

    def use_in_place(
        self, source: str, split: str, ranges: list[InPlaceSpan], eod_id: int | None
    ) -> None:
        paths = {file.path: stored_path(file.path, self.folder) for file, _, _ in ranges}
        spans = [FileSpan(paths[file.path], start, stop) for file, start, stop in ranges]
        tokens = FlatTokens(self._readable(spans), id_dtype(self.vocab_size))

        indexed = True
        if all(file.bounds for file, _, _ in ranges):
            bounds = self._stated_bounds(source, ranges)
        elif eod_id is not None:
            bounds = self._found_bounds(source, tokens, eod_id)
        else:
            indexed, bounds = False, iter([block_bounds(tokens.tokens)])
        stem = stem_of(source, split) if indexed else None
        cuts = enumerate(  # the bounds of each segment; segments are checked in parallel
            stretch[first : last + 1]
            for stretch in bounds
            for first, last in document_batches(stretch, _SEGMENT_TOKENS, MAX_SHARD_DOCUMENTS)
        )
        segments = []
        with progress(f"check {source}", tokens.tokens, "tokens") as advance:
            for segment in self.runner.map(partial(self._segment, tokens, stem), cuts):
                segments.append(segment)
                advance(segment.tokens)
        self.sequences.append(SourceSplit.of(source, split, spans, segments))

    def _stated_bounds(self, source: str, ranges: list[InPlaceSpan]) -> Iterator[np.ndarray]:
        start = 0
        for file, _, _ in ranges:
            assert file.bounds
            bounds = file.bounds()
            lengths = np.diff(bounds)
            count_rows(self.counts[source], lengths)
            yield start + np.append(0, bounds[1:][lengths > 0])
            start += file.tokens

    def _found_bounds(self, source: str, tokens: FlatTokens, eod_id: int) -> Iterator[np.ndarray]:
        """A document ends after each `eod_id`, and at the end of all."""
        found, start = [np.zeros(1, np.int64)], 0
        with progress(f"find documents in {source}", tokens.tokens, "tokens") as advance:
            for ids in tokens.chunks():
                found.append(start + 1 + np.flatnonzero(ids == eod_id))
                start += len(ids)
                advance(len(ids))
        bounds = np.concatenate(found)
        if len(bounds) > 1:
            self.separated.add(source)
        bounds = np.append(bounds[bounds < start], start)
        count_rows(self.counts[source], np.diff(bounds))
        yield bounds

    def _segment(
        self, tokens: FlatTokens, stem: str | None, cut: tuple[int, np.ndarray]
    ) -> SourceSegment:
        number, bounds = cut
        count, digest = int(bounds[-1] - bounds[0]), digest_of(tokens, bounds, self.vocab_size)
        if stem is None:
            return SourceSegment(tokens=count, digest=digest)
        blocks = index_blocks(np.diff(bounds), tokens.dtype.name)
        index = write_blocks(self.draft, f"{stem}-{number:05}.idx", blocks)
        return SourceSegment(tokens=count, digest=digest, documents=len(bounds) - 1, index=index)

    def convert(self, source: str, split: str, files: list[Found], read: RowReader) -> None:
        documents = self._documents(source, files, read)
        stem, dtype = stem_of(source, split), id_dtype(self.vocab_size)
        inputs = hash_json(list(self.runner.map(hash_file, (file.path for file in files))))
        shards = write_shards(self.draft, stem, documents, dtype, DEFAULT_SHARD_TOKENS, inputs)
        self.files |= {shard.file.path: shard.file for shard in shards}
        spans = [FileSpan(shard.file.path, 0, shard.file.tokens) for shard in shards]
        if shards:
            self.sequences.append(SourceSplit.of(source, split, spans, [s.segment for s in shards]))

    def _documents(
        self, source: str, files: list[Found], read: RowReader
    ) -> Iterator[EncodedDocuments]:
        with progress(f"convert {source}", None, "tokens") as advance:
            for file in files:
                row = padding = 0
                for ids, lengths, nulls, left_out in read(file.path):
                    check_width(file.path, ids.dtype.name, self.vocab_size)
                    _check_rows(ids, lengths, self.vocab_size, file.path, row)
                    count_rows(self.counts[source], lengths, nulls)
                    kept = np.flatnonzero(lengths)
                    name = f"{source}/{file.name.removeprefix(f'{source}/')}"
                    origins = Origins([name], np.zeros(len(kept), "<u4"), row + kept)
                    yield EncodedDocuments(
                        ids.astype(id_dtype(self.vocab_size)), lengths[kept], origins
                    )
                    row, padding = row + len(lengths), padding + left_out
                    advance(len(ids))
                if padding:
                    note(f"Left out {padding:,} ids of {file.path} that it marks as padding")


def _check_rows(
    ids: np.ndarray, lengths: np.ndarray, vocab_size: int, path: Path, first_row: int
) -> None:
    if len(bad := np.flatnonzero((ids < 0) | (ids >= vocab_size))):
        row = int(lengths.cumsum().searchsorted(bad[0], "right"))
        check_ids(ids[lengths[:row].sum() :], vocab_size, f"row {first_row + row} of {path}")
