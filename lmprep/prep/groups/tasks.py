"""The tasks that make one group. Each leaves a receipt, so a rerun after a kill skips it."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lmprep.errors import LmprepError
from lmprep.prep.cleaning import Cleaner, Condition
from lmprep.prep.corpus import (
    FAULTS,
    WORK_FOLDER,
    CorpusSource,
    Counts,
    Group,
    Split,
    StoredInput,
    read_part,
)
from lmprep.prep.drops import ListWriter, drop_rows, read_list
from lmprep.prep.file_names import ARCHIVES
from lmprep.prep.groups.layout import Slot
from lmprep.prep.groups.parts import Destination, write_parts
from lmprep.prep.readers.base import FileSection
from lmprep.storage.files import hash_json, write_receipt
from lmprep.workers import Runner

DUPLICATES = ("duplicate", "near_duplicate")


def is_intact(group: Group, folder: Path) -> bool:
    return not any(file.fault(folder) for file in group.files)


def receipt_path(folder: Path, *key: object) -> Path:
    return folder / WORK_FOLDER / "receipts" / f"{hash_json(list(key))}.json"


def _read_receipt(path: Path, folder: Path) -> Group | None:
    try:
        group = Group.from_json(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    return group if is_intact(group, folder) else None


def _condition(where: str, source: str) -> Condition:
    from lmprep.prep.curation.columns import Columns  # loads polars
    from lmprep.prep.curation.expressions import Expression

    condition = Expression.parse(where, f"for the source {source!r}, --where")
    return lambda batch, asked: Columns(batch, {"source": source}).test(condition, asked)[:2]


def reason_codes(drops: dict[str, np.ndarray], start: int, rows: int) -> np.ndarray:
    """For the rows from `start` on: the place in `drops` of the reason to drop each, or -1."""
    codes = np.full(rows, -1)
    for code, positions in enumerate(drops.values()):
        low, high = np.searchsorted(positions, [start, start + rows])
        codes[positions[low:high] - start] = code
    return codes


@dataclass(frozen=True)
class ReadTask:
    """Read some inputs into parts. With dedup these are temporary, and a `RewriteTask` follows."""

    destination: Destination
    source: CorpusSource
    sections: list[FileSection]
    inputs: list[StoredInput]
    budget: int | None  # the most text that it may keep
    stored: Group | None  # what the corpus holds for these inputs
    ahead: bool = False  # of a budget that may run out first, so that a fault may never matter

    @property
    def key(self) -> str:
        first = self.sections[0]
        inputs = [(each.file, each.format, each.hash) for each in self.inputs]
        decisive: list[object] = [
            self.source.settings.plain(),
            inputs,
            first.span,
            first.file.held_out,
        ]
        if any(each.format in ARCHIVES for each in self.inputs):
            decisive += [first.file.asked.format, sorted(first.file.asked.ignore)]
            decisive += [section.file.location.inside for section in self.sections]
        return hash_json(decisive)

    def would_give(self, group: Group) -> bool:
        """Whether reading again would only make `group` again."""
        if self.source.on_error == "fail" and any(f in group.counts.dropped for f in FAULTS):
            return False
        if group.held_out and any(reason in group.counts.dropped for reason in DUPLICATES):
            return False  # an earlier release dropped them
        if group.cut_at is None:
            fits = self.budget is None or group.text_bytes <= self.budget
        else:
            fits = group.cut_at == self.budget
        return fits and group.key == self.key

    def run(self) -> Group | Literal["unchanged", "failed"]:
        try:
            return self._reuse_or_read() or "unchanged"
        except LmprepError:
            if self.ahead:
                return "failed"
            raise

    def _reuse_or_read(self) -> Group | None:
        to = self.destination
        if self.stored and self.would_give(self.stored) and is_intact(self.stored, to.folder):
            return None
        work = to.folder / WORK_FOLDER
        if self.source.settings.dedup != "none" and not self.sections[0].file.held_out:
            to = replace(to, folder=work, val_fraction=0, temporary=True)
        receipt = receipt_path(self.destination.folder, self.key, to.number, to.pinned)
        if (done := _read_receipt(receipt, to.folder)) and self.would_give(done):
            return done
        group = self._read(to, work)
        write_receipt(receipt, group.to_json())
        return group

    def _read(self, to: Destination, work: Path) -> Group:
        settings, first = self.source.settings, self.sections[0]
        rules = {}
        if settings.exclude and not first.file.held_out:
            from lmprep.prep.curation.exclusion import load_exclusions  # loads numba

            rules["excluded"] = load_exclusions(work, settings.exclude)
        where = None if first.file.held_out else settings.where
        with ListWriter(to.folder) as drop_list:
            cleaner = Cleaner(
                self.sections,
                settings,
                skip_faults=self.source.on_error == "skip",
                budget=self.budget,
                rules=rules,
                where=_condition(where, to.source) if where else None,
                on_drops=drop_list.add,
            )
            parts = write_parts(cleaner.batches(), to)
            dropped = drop_list.finish()
        return Group(
            source=to.source,
            held_out=first.file.held_out,
            inputs=self.inputs,
            span=first.span,
            key=self.key,
            cut_at=self.budget if cleaner.cut else None,
            cut_in=cleaner.cut_in,
            text_bytes=cleaner.text_bytes,
            counts=Counts.of(
                parts, read=cleaner.read, repaired=cleaner.repaired, dropped=cleaner.dropped
            ).changed(nulls={"where": cleaner.nulls} if cleaner.nulls else {}),
            notes=cleaner.notes,
            binaries=cleaner.binaries,
            parts=parts,
            dropped=dropped,
        )


@dataclass(frozen=True)
class RewriteTask:
    """Write a group's documents again: without some of them, or split another way."""

    destination: Destination
    group: Group
    folder: Path  # that holds its parts
    drops: Callable[[], dict[str, np.ndarray]] | None = None  # sorted positions, by reason
    drops_key: str = ""
    only: Split | None = None  # the other split stays as it is; needed if the group has both

    def run(self) -> Group:
        to = self.destination
        key = self.group.plain(), self.drops_key, self.only, to.number, to.pinned
        receipt = receipt_path(to.folder, *key)
        if done := _read_receipt(receipt, to.folder):
            return done
        with ListWriter(to.folder) as drop_list:
            for earlier in read_list(self.folder, self.group.dropped):
                drop_list.add(earlier)
            group = self._rewritten(drop_list).changed(dropped=drop_list.finish())
        write_receipt(receipt, group.to_json())
        return group

    def _rewritten(self, drop_list: ListWriter) -> Group:
        drops, before = self.drops() if self.drops else {}, self.group.counts
        repaired, source = before.repaired, self.group.moved_from or self.group.source
        dropped = Counter(before.dropped)
        dropped.update({reason: len(positions) for reason, positions in drops.items()})

        def kept(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            nonlocal repaired
            start = 0
            for batch in batches:
                codes = reason_codes(drops, start, len(batch))
                start += len(batch)
                if (codes >= 0).any():
                    drop_list.add(drop_rows(source, batch, list(drops), codes))
                    repaired = max(0, repaired - _repaired(batch.filter(codes >= 0)))
                    batch = batch.filter(codes < 0)
                yield batch

        staying = [part for part in self.group.parts if self.only not in (None, part.split)]
        batches = (
            b for p in self.group.parts if p not in staying for b in read_part(self.folder, p)
        )
        parts = write_parts(kept(batches), self.destination) + staying
        parts.sort(key=lambda part: part.split)
        counts = Counts.of(parts, read=before.read, repaired=repaired, dropped=dropped)
        counts = counts.changed(nulls=before.nulls, edited=before.edited)
        return self.group.changed(parts=parts, counts=counts)


def _repaired(batch: pa.RecordBatch) -> int:
    """Only temporary parts record it. In others, any U+FFFD is taken for a repair."""
    recorded = "repaired" in batch.schema.names
    marks = batch["repaired"] if recorded else pc.match_substring(batch["text"], "\ufffd")
    return int(marks.true_count)


def rewrite(slots: list[Slot], tasks: list[RewriteTask], runner: Runner) -> None:
    """Give each slot the group that its task writes."""
    if tasks:
        groups = runner.map_with_progress(
            RewriteTask.run, tasks, "writing", lambda t: t.group.text_bytes
        )
        for slot, group in zip(slots, groups, strict=True):
            slot.group = group
