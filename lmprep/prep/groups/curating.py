"""The tasks that curate one group. Each leaves a receipt, so a rerun after a kill skips it.

A group of the input gives a group of its own source, and one for each bucket that gets documents.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from lmprep.prep.corpus import SPLITS, WORK_FOLDER, Counts, Group, Part, add_counts, read_part
from lmprep.prep.curation.columns import Columns
from lmprep.prep.curation.curator import CurateJob, Curator
from lmprep.prep.curation.expressions import Expression
from lmprep.prep.documents import group_batches
from lmprep.prep.drops import ListWriter, count_reasons, drop_rows, read_list
from lmprep.prep.groups.parts import (
    ROW_GROUP_BYTES,
    Destination,
    SplitWriter,
    select_rows,
    write_parts,
)
from lmprep.prep.groups.tasks import is_intact, reason_codes, receipt_path
from lmprep.storage.files import write_receipt
from lmprep.storage.manifests import FileRecord
from lmprep.storage.records import Record

MEASURED_DOCUMENTS = 1000  # of a group, for the histograms of `report`

_Judged = Iterable[tuple[Columns, np.ndarray]]  # batches, each with the documents that stay


class _Receipt(Record):
    groups: list[Group]


def _once(receipt: Path, folder: Path, make: Callable[[], list[Group]]) -> list[Group]:
    with suppress(FileNotFoundError, ValueError):
        groups = _Receipt.from_json(receipt.read_bytes()).groups
        if all(is_intact(group, folder) for group in groups):
            return groups
    groups = make()
    write_receipt(receipt, _Receipt(groups=groups).to_json())
    return groups


def _refilled(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Joins those that an edit has shrunk, since each rule has a fixed cost for a batch."""
    waiting: list[pa.RecordBatch] = []
    for batch in batches:
        waiting.append(batch)
        enough = 2 * ROW_GROUP_BYTES if len(waiting) > 1 else ROW_GROUP_BYTES // 2
        if sum(each.nbytes for each in waiting) >= enough:
            yield pa.concat_batches(waiting) if len(waiting) > 1 else batch
            waiting = []
    if waiting:
        yield pa.concat_batches(waiting)


class _Pass(ExitStack):
    """One pass over the documents of `start`, whose counts and lists it goes on from."""

    def __init__(self, task: "CurateTask", start: Group, start_folder: Path, out: Path) -> None:
        super().__init__()
        self._start, self._out, self._number = start, out, task.number
        self.curator = Curator(
            task.job, start.source, held_out=start.held_out, observe=self._measure
        )
        self._dropped = Counter(start.counts.dropped)
        self._drop_list = self.enter_context(ListWriter(out))
        self._measures = self.enter_context(ListWriter(out, "measures"))
        for writer, file in (self._drop_list, start.dropped), (self._measures, start.measures):
            for earlier in read_list(start_folder, file):
                writer.add(earlier)
        self._stride, self._seen = -(-start.counts.read // MEASURED_DOCUMENTS), 0
        self._measured: dict[tuple[str, str], list[np.ndarray]] = defaultdict(list)

    def drop(self, batch: pa.RecordBatch, reasons: list[str], codes: np.ndarray) -> np.ndarray:
        """Count and list the documents with a code. Returns which stay."""
        self._seen += len(batch)
        if counts := count_reasons(reasons, codes):
            self._dropped.update(counts)
            self._drop_list.add(drop_rows(self._start.source, batch, reasons, codes))
        return codes < 0

    def _measure(
        self, test: str, rule: Expression, read: dict[str, pl.Series], asked: np.ndarray
    ) -> None:
        """Every few documents' values, of the columns that the test has computed anyway."""
        chosen = (np.flatnonzero(asked) + self._seen) % self._stride == 0
        for name in dict(rule.thresholds) if chosen.any() else ():
            if read[name].dtype.is_numeric():
                self._measured[test, name].append(read[name].to_numpy()[chosen].astype(float))

    def _finish_measures(self) -> FileRecord | None:
        for (test, name), pieces in self._measured.items():
            values = np.concatenate(pieces)
            same = {"test": test, "column": name, "documents": self._stride}
            rows = {key: pa.repeat(value, len(values)) for key, value in same.items()}
            self._measures.add(pa.record_batch(rows | {"value": values}))
        return self._measures.finish()

    def set_aside(self, judged: _Judged) -> list[Group]:
        """As one group of temporary parts, in arrival order."""
        to = Destination(self._out, self._start.source, self._number, 0, temporary=True)
        parts = write_parts((columns.batch.filter(kept) for columns, kept in judged), to)
        return [self._own_group(parts, moved=0)]

    def store(self, judged: _Judged) -> list[Group]:
        """Each document goes to its source or bucket, and keeps its split."""
        source = self._start.source
        writers = {
            (home, split): self.enter_context(
                SplitWriter(Destination(self._out, home, self._number, 0), split)
            )
            for home in self.curator.homes
            for split in SPLITS
        }
        for columns, kept in judged:
            homes, batch = self.curator.by_home(columns, kept), columns.batch.drop_columns("split")
            is_val = pc.equal(columns.batch["split"], "val").to_numpy(zero_copy_only=False)
            for (home, split), writer in writers.items():
                for run in select_rows(batch, homes[home] & (is_val == (split == "val"))):
                    writer.add(run)
        parts = {h: [p for s in SPLITS for p in writers[h, s].finish()] for h in self.curator.homes}
        own = parts.pop(source)
        buckets = [self._bucket(home, made) for home, made in parts.items() if made]
        moved = sum(group.counts.kept for group in buckets)
        return [self._own_group(own, moved), *buckets]

    def _own_group(self, parts: list[Part], moved: int) -> Group:
        before = self._start.counts
        counts = Counts.of(parts, read=before.read - moved, repaired=0, dropped=self._dropped)
        return self._start.changed(
            counts=counts.changed(
                nulls=add_counts(before.nulls, dict(self.curator.nulls)),
                edited=add_counts(before.edited, self.curator.edited),
            ),
            text_bytes=sum(part.text_bytes for part in parts),
            parts=parts,
            dropped=self._drop_list.finish(),
            measures=self._finish_measures(),
        )

    def _bucket(self, home: str, parts: list[Part]) -> Group:
        documents = sum(part.documents for part in parts)
        return self._start.changed(
            source=home,
            moved_from=self._start.source,
            counts=Counts(read=documents, kept=documents),
            text_bytes=sum(part.text_bytes for part in parts),
            parts=parts,
            dropped=None,
            measures=None,
        )


@dataclass(frozen=True)
class CurateTask:
    """With dedup its parts are temporary, and a `DropCopiesTask` follows."""

    job: CurateJob
    out: Path
    group: Group  # of the input, with a list of drops only if an earlier `curate` made that
    number: int  # within its source
    key: str

    @property
    def text_bytes(self) -> int:
        return sum(part.text_bytes for part in self.group.parts)

    @property
    def waits_for_dedup(self) -> bool:
        return self.job.settings.dedup != "none" and not self.group.held_out

    def run(self) -> list[Group]:
        folder = self.out / WORK_FOLDER if self.waits_for_dedup else self.out
        receipt = receipt_path(self.out, self.key, self.number)
        return _once(receipt, folder, lambda: self._curate(folder))

    def _curate(self, folder: Path) -> list[Group]:
        start = self.group.changed(
            key=self.key,
            counts=Counts(read=self.group.counts.kept),
            notes=[],
            binaries=[],
            measures=None,
            moved_from=None,
        )
        with _Pass(self, start, self.job.corpus, folder) as work:
            return (work.set_aside if self.waits_for_dedup else work.store)(self._judged(work))

    def _judged(self, work: _Pass) -> Iterator[tuple[Columns, np.ndarray]]:
        curator = work.curator
        prepared = map(curator.prepared, group_batches(self.job.corpus, self.group))
        for columns in map(curator.columns, _refilled(prepared)):
            yield columns, work.drop(columns.batch, curator.reasons, curator.drop_codes(columns))


@dataclass(frozen=True)
class DropCopiesTask:
    """Store what a `CurateTask` set aside, less the duplicates."""

    first: CurateTask
    group: Group  # that it made
    drops: Callable[[], dict[str, np.ndarray]]  # sorted positions, by reason
    drops_key: str

    def run(self) -> list[Group]:
        out = self.first.out
        receipt = receipt_path(out, self.group.plain(), self.first.number, self.drops_key)
        return _once(receipt, out, self._store)

    def _store(self) -> list[Group]:
        with _Pass(self.first, self.group, self.first.out / WORK_FOLDER, self.first.out) as work:
            return work.store(self._judged(work))

    def _judged(self, work: _Pass) -> Iterator[tuple[Columns, np.ndarray]]:
        drops, start = self.drops(), 0
        for part in self.group.parts:
            for batch in read_part(self.first.out / WORK_FOLDER, part):
                codes = reason_codes(drops, start, len(batch))
                start += len(batch)
                yield work.curator.columns(batch), work.drop(batch, list(drops), codes)
