"""The rows of a source under `bestfit`: worked out once, and kept in the user's cache.

The table follows from the document lengths alone, so a lost or damaged one is made again.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import ClassVar

import numpy as np

from lmprep.curriculum.order.packings.base import RowSpans
from lmprep.errors import LmprepError
from lmprep.progress import progress
from lmprep.shards.checked_files import check_once
from lmprep.shards.reader import TokenSequence
from lmprep.shards.stretches import Stretches, ranges_joined
from lmprep.storage.cache import cache_folder
from lmprep.storage.files import hash_json, staged
from lmprep.storage.manifests import FileRecord, Manifest

BLOCK_DOCUMENTS = 1 << 14  # that can share rows. Part of the stored order

_TYPES = {
    "spans": np.dtype([("start", "<i8"), ("targets", "<i4")]),
    "rows": np.dtype([("first_span", "<i8"), ("spans", "<i4"), ("targets", "<i4")]),
}


class RowsManifest(Manifest):
    KIND: ClassVar[str] = "rows"
    MADE_BY: ClassVar[str] = "lmprep plan"

    block_tokens: list[int]  # where each block starts, and where the last one ends
    block_rows: list[int]  # likewise
    targets: int
    files: list[FileRecord]

    def stored_files(self) -> list[FileRecord]:
        return self.files


@dataclass(frozen=True, eq=False)
class RowTable:
    """Holds nothing open itself, so it can be pickled."""

    folder: Path
    manifest: RowsManifest

    def __len__(self) -> int:
        return self.manifest.block_rows[-1]

    @property
    def hash(self) -> str:
        return hash_json([file.hash for file in self.manifest.files])

    def targets(self, rows: np.ndarray) -> np.ndarray:
        return _mapped(self, "rows")["targets"][rows]

    def spans(self, rows: np.ndarray) -> RowSpans:
        found = _mapped(self, "rows").take(rows)
        row, numbers = ranges_joined(found["first_span"], found["first_span"] + found["spans"])
        firsts = (found["spans"].cumsum() - found["spans"])[row]  # among the spans asked for
        spans = _mapped(self, "spans").take(numbers)
        targets = spans["targets"].astype(np.int64)
        before = targets.cumsum() - targets
        return RowSpans(row, before - before[firsts], spans["start"], targets + 1)

    def rows_over(self, wanted: Stretches) -> np.ndarray:
        """The rows that hold any of these tokens."""
        tokens, firsts = np.array(self.manifest.block_tokens), self.manifest.block_rows
        found = [np.zeros(0, np.int64)]
        for block in np.flatnonzero(wanted.count(tokens[:-1], tokens[1:])).tolist():
            spans = self.spans(np.arange(firsts[block], firsts[block + 1]))
            touched = wanted.count(spans.start, spans.start + spans.length) > 0
            found.append(firsts[block] + np.unique(spans.row[touched]))
        return np.concatenate(found)


@lru_cache(maxsize=64)  # each map holds a descriptor
def _mapped(table: RowTable, name: str) -> np.ndarray:
    return np.asarray(np.memmap(table.folder / name, _TYPES[name], "r"))


def open_row_table(sequence: TokenSequence, tokens: int, seq_len: int) -> RowTable:
    """For the documents in the first `tokens` of `sequence`."""
    folder = cache_folder("rows") / hash_json([sequence.identity, tokens, seq_len, BLOCK_DOCUMENTS])
    with suppress(LmprepError):
        manifest = RowsManifest.read(folder)
        check_once(folder, manifest.files, "it will be made again")
        return RowTable(folder, manifest)
    return RowTable(folder, _write_table(folder, sequence, tokens, seq_len))


def _blocks(sequence: TokenSequence, tokens: int) -> Iterator[np.ndarray]:
    """The bounds of each block's documents, whatever shards they lie in."""
    waiting = np.zeros(1, np.int64)
    for start, segment in sequence.placed_segments():
        ends = start + sequence.bounds_in(segment)[1:]
        waiting = np.concatenate([waiting, ends[ends <= tokens]])
        while len(waiting) > BLOCK_DOCUMENTS:
            yield waiting[: BLOCK_DOCUMENTS + 1]
            waiting = waiting[BLOCK_DOCUMENTS:]
    if len(waiting) > 1:
        yield waiting


def _write_table(folder: Path, sequence: TokenSequence, tokens: int, seq_len: int) -> RowsManifest:
    """Several ranks may do this at once: they write the same bytes."""
    from lmprep.curriculum.order.packings.fitting import fit_documents  # loads numba

    block_tokens, block_rows, spans_done, targets = [0], [0], 0, 0
    with (
        staged(folder / "spans") as spans_path,
        staged(folder / "rows") as rows_path,
        spans_path.open("wb") as spans_file,
        rows_path.open("wb") as rows_file,
        progress(f"fit {sequence.source}", tokens, "tokens") as advance,
    ):
        for bounds in _blocks(sequence, tokens):
            rows, starts, sizes = fit_documents(bounds, seq_len)
            counts = np.bincount(rows)
            columns = spans_done + counts.cumsum() - counts, counts, np.bincount(rows, sizes)
            spans_file.write(np.rec.fromarrays((starts, sizes), _TYPES["spans"]).tobytes())
            rows_file.write(np.rec.fromarrays(columns, _TYPES["rows"]).tobytes())
            spans_done, targets = spans_done + len(sizes), targets + int(sizes.sum())
            block_tokens.append(int(bounds[-1]))
            block_rows.append(block_rows[-1] + len(counts))
            advance(int(bounds[-1] - bounds[0]))
    files = [FileRecord.of(folder, name) for name in _TYPES]
    manifest = RowsManifest(
        block_tokens=block_tokens, block_rows=block_rows, targets=targets, files=files
    )
    manifest.write(folder)
    return manifest
