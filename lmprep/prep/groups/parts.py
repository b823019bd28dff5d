"""Writing parts: the held-out split, and Parquet files that are named after their contents."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from lmprep.prep.corpus import CorpusManifest, Part, Split
from lmprep.prep.drops import LISTS_FOLDER
from lmprep.prep.groups.keys import save_keys, text_keys
from lmprep.prep.texts import text_buffers, text_hashes, text_sizes
from lmprep.storage.files import STAGING_SUFFIX, flush, hash_file, scratch
from lmprep.storage.manifests import name_by_contents
from lmprep.storage.output_folder import OutputFolder

ROW_GROUP_BYTES = 4 << 20
PART_ROW_GROUPS = 24
_DOCUMENT_OVERHEAD = 256  # bytes added to each text, so that a part's documents are bounded too
_OWN_NAME = re.compile(r"(?:\d{5,}-\d{3,}|dropped|measures)-([0-9a-f]{16})\.parquet")


@dataclass(frozen=True)
class Destination:
    """Where the documents of one group go."""

    folder: Path
    source: str
    number: int  # of the group within its source
    val_fraction: float  # 1 for the files of --val
    pinned: int | None = None
    temporary: bool = False  # to be read once more, by dedup: keeps every column, and is quick

    def held_out(self, texts: pa.Array) -> np.ndarray:
        if self.val_fraction in (0, 1):
            return np.full(len(texts), self.val_fraction == 1)
        hashes = text_hashes(texts)
        chosen = hashes < np.uint64(int(self.val_fraction * 2**64))
        return chosen if self.pinned is None else chosen & (hashes != np.uint64(self.pinned))


class SplitWriter(ExitStack):
    """Cuts row groups and parts by size alone, so the bytes don't depend on the batching."""

    def __init__(self, destination: Destination, split: Split) -> None:
        super().__init__()
        self._destination, self._split = destination, split
        source = re.sub(r"[^\w-]", "_", destination.source)[:40].strip("_") or "source"
        self._folder = f"{split}/{source}"
        self._waiting: list[pa.RecordBatch] = []
        self._waiting_bytes = 0
        self._writer: pq.ParquetWriter | None = None
        self.parts: list[Part] = []

    def add(self, batch: pa.RecordBatch) -> None:
        while len(batch):
            size = len(text_buffers(batch["text"])[0]) + len(batch) * _DOCUMENT_OVERHEAD
            taken, room = len(batch), ROW_GROUP_BYTES - self._waiting_bytes
            if size > room:
                totals = np.cumsum(text_sizes(batch["text"]) + _DOCUMENT_OVERHEAD)
                taken = int(np.searchsorted(totals, room)) + 1
                size = int(totals[taken - 1])
            self._waiting.append(batch.slice(0, taken))
            self._waiting_bytes += size
            batch = batch.slice(taken)
            if size >= room:
                self._write_row_group()

    def finish(self) -> list[Part]:
        if self._waiting:
            self._write_row_group()
        if self._writer:
            self._close_part(self._writer)
        return self.parts

    def _open_part(self, schema: pa.Schema) -> pq.ParquetWriter:
        self._aside = self.enter_context(scratch(self._destination.folder / self._folder / "part"))
        self._documents = self._text_bytes = 0
        self._keys: list[np.ndarray] = []
        temporary = self._destination.temporary
        self._sink = self.enter_context(pa.OSFile(os.fsencode(self._aside), "w"))
        writer = pq.ParquetWriter(
            self._sink,
            schema,
            compression="snappy" if temporary else "zstd",
            compression_level=None if temporary else 1,
            use_dictionary=["file"],
            write_statistics=False,
            write_page_checksum=True,
        )
        return self.enter_context(writer)

    def _write_row_group(self) -> None:
        several = len(self._waiting) > 1
        batch = pa.concat_batches(self._waiting) if several else self._waiting[0]
        self._writer = self._writer or self._open_part(batch.schema)
        self._writer.write_batch(batch)
        if not self._destination.temporary:
            self._keys.append(text_keys(batch["text"]))
        self._documents += len(batch)
        self._text_bytes += self._waiting_bytes - len(batch) * _DOCUMENT_OVERHEAD
        self._waiting, self._waiting_bytes = [], 0
        size = self._text_bytes + self._documents * _DOCUMENT_OVERHEAD
        if size >= PART_ROW_GROUPS * ROW_GROUP_BYTES:
            self._close_part(self._writer)

    def _close_part(self, writer: pq.ParquetWriter) -> None:
        writer.close()
        self._writer = None
        self._sink.close()
        where = self._destination
        stem = f"{self._folder}/{where.number:05}-{len(self.parts):03}"
        file = name_by_contents(
            self._aside, where.folder, stem, ".parquet", temporary=where.temporary
        )
        self.close()
        self.parts.append(
            Part(
                source=where.source,
                split=self._split,
                file=file,
                documents=self._documents,
                text_bytes=self._text_bytes,
            )
        )
        if self._keys:
            save_keys(where.folder, self.parts[-1], self._keys)


def select_rows(batch: pa.RecordBatch, chosen: np.ndarray) -> list[pa.RecordBatch]:
    """The chosen rows: as slices, which copy nothing, unless there would be many.

    A few rows are copied: while they wait for a row group, slices would keep their whole batch.
    """
    runs = np.flatnonzero(np.diff(chosen, prepend=False, append=False)).reshape(-1, 2).tolist()
    if len(runs) > 32:
        return [batch.filter(chosen)]
    slices = [batch.slice(start, stop - start) for start, stop in runs]
    return [pa.concat_batches(slices)] if slices and chosen.mean() < 0.5 else slices


def write_parts(batches: Iterable[pa.RecordBatch], destination: Destination) -> list[Part]:
    with SplitWriter(destination, "train") as train, SplitWriter(destination, "val") as val:
        for batch in filter(len, batches):
            if "repaired" in batch.schema.names and not destination.temporary:
                batch = batch.drop_columns("repaired")
            held_out = destination.held_out(batch["text"])
            for writer, chosen in (train, ~held_out), (val, held_out):
                for run in select_rows(batch, chosen):
                    writer.add(run)
        return train.finish() + val.finish()


def finish_corpus(output: OutputFolder[CorpusManifest], manifest: CorpusManifest) -> None:
    """Names reach the disk here, before a manifest lists them, so that tasks need not each wait."""
    for holder in {(output.folder / file.path).parent for file in manifest.stored_files()}:
        flush(holder)
    output.finish(manifest, stray_files(output.folder, manifest))


def stray_files(folder: Path, manifest: CorpusManifest) -> Iterator[Path]:
    """What killed runs left. A file whose name holds the hash of its contents can only be ours."""
    wanted = {folder / file.path for file in manifest.stored_files()}
    for holder in "train/*", "val/*", LISTS_FOLDER:
        yield from sorted(folder.glob(f"{holder}/.*{STAGING_SUFFIX}"))  # from a worker that died
        for path in sorted(set(folder.glob(f"{holder}/*.parquet")) - wanted):
            if (named := _OWN_NAME.fullmatch(path.name)) and hash_file(path).startswith(named[1]):
                yield path
