"""A group's list of what was dropped: each record's origin and reason, and never its text."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from lmprep.storage.files import scratch
from lmprep.storage.manifests import FileRecord, name_by_contents

LISTS_FOLDER = "lists"
_SCHEMA = pa.schema(
    {"source": pa.string(), "file": pa.string(), "row": pa.int64(), "reason": pa.string()}
)
_ROW_GROUP_ROWS = 1 << 16


def drop_rows(
    source: str, batch: pa.RecordBatch, reasons: Sequence[str], codes: np.ndarray
) -> pa.RecordBatch:
    """`codes` has each row's place in `reasons`, or -1 if it stays."""
    places = np.flatnonzero(codes >= 0)
    columns = [batch["file"].take(places), batch["row"].take(places)]
    why = pa.array(reasons, pa.string()).take(codes[places])
    return pa.record_batch([pa.repeat(source, len(places)), *columns, why], schema=_SCHEMA)


def count_reasons(reasons: Sequence[str], codes: np.ndarray) -> dict[str, int]:
    return dict(zip(reasons, np.bincount(codes[codes >= 0]).tolist(), strict=False))


class ListWriter(ExitStack):
    """Writes a Parquet file that is named after its contents, which no batching changes."""

    def __init__(self, folder: Path, name: str = "dropped") -> None:
        super().__init__()
        self._folder, self._name = folder, name
        self._waiting: list[pa.RecordBatch] = []
        self._rows = 0
        self._writer: pq.ParquetWriter | None = None

    def add(self, batch: pa.RecordBatch) -> None:
        self._waiting.append(batch)
        self._rows += len(batch)
        while self._rows >= _ROW_GROUP_ROWS:
            self._write_row_group()

    def finish(self) -> FileRecord | None:
        """None if it has no rows."""
        if self._rows:
            self._write_row_group()
        if self._writer is None:
            return None
        self._writer.close()
        self._sink.close()
        stem = f"{LISTS_FOLDER}/{self._name}"
        return name_by_contents(self._aside, self._folder, stem, ".parquet")

    def _write_row_group(self) -> None:
        rows = pa.concat_batches(self._waiting)
        if self._writer is None:
            self._aside = self.enter_context(scratch(self._folder / LISTS_FOLDER / self._name))
            self._sink = self.enter_context(pa.OSFile(os.fsencode(self._aside), "w"))
            writer = pq.ParquetWriter(self._sink, rows.schema, compression="zstd")
            self._writer = self.enter_context(writer)
        self._writer.write_batch(rows.slice(0, _ROW_GROUP_ROWS))
        self._waiting = [rows.slice(min(_ROW_GROUP_ROWS, len(rows)))]
        self._rows = len(self._waiting[0])


def read_list(folder: Path, file: FileRecord | None) -> Iterator[pa.RecordBatch]:
    if file:
        file.check(folder, "run the command that made the corpus again")
        with pa.OSFile(os.fsencode(folder / file.path)) as opened:
            yield from pq.ParquetFile(opened).iter_batches(_ROW_GROUP_ROWS, use_threads=False)
