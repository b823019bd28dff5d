"""A *record*: a run without checkpoints, which `open_stream(record=...)` keeps for any loop.

DIR/manifest.json          the resolved recipe and the plan
DIR/batches/R-of-N.bin     what rank R of N was given: a `LINE` for each step

Ranks need not wait for each other. Each writes only its own log, and a step counts once all have
logged it.
"""

import os
import re
from bisect import bisect_left
from collections.abc import Iterator
from fractions import Fraction
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from lmprep.curriculum.accounting.run_folder import Progress, ShardPaths, StoredRun, shard_folders
from lmprep.curriculum.order.curriculum import Curriculum
from lmprep.errors import LmprepError
from lmprep.storage.files import StrPath
from lmprep.storage.manifests import FileRecord, Manifest, folder_kind

BATCHES_NAME = "batches"
LINE = np.dtype([("step", "<i8"), ("tokens", "<i8"), ("digest", "<u8")])


class RecordManifest(Manifest):
    KIND: ClassVar[str] = "record"
    MADE_BY: ClassVar[str] = "lmprep.open_stream(record=...)"

    curriculum: dict[str, Any]

    def stored_files(self) -> list[FileRecord]:
        return []


class RankLog(NamedTuple):
    folder: Path
    rank: int
    world_size: int

    @property
    def path(self) -> Path:
        return self.folder / BATCHES_NAME / f"{self.rank}-of-{self.world_size}.bin"

    def lines(self) -> np.ndarray:
        """A killed writer can leave part of one at the end."""
        return np.fromfile(self.path, LINE) if self.path.exists() else np.zeros(0, LINE)

    def append(self, step: int, tokens: int, digest: int) -> None:
        """It waits for the disk, so that no checkpoint of the loop is ahead of the record."""
        with self.path.open("ab", buffering=0) as file:
            file.write(np.array((step, tokens, digest), LINE).tobytes())
            os.fsync(file.fileno())

    def count_to(self, step: int) -> int:
        """Every rank asks this of every log, so it reads only a few lines."""
        with self.path.open("rb") as file:

            def is_later(number: int) -> bool:
                line = os.pread(file.fileno(), LINE.itemsize, number * LINE.itemsize)
                is_cut = len(line) < LINE.itemsize  # just now, by its own rank
                return is_cut or bool(np.frombuffer(line, LINE)["step"][0] > step)

            return bisect_left(range(self.path.stat().st_size // LINE.itemsize), True, key=is_later)

    def cut_to(self, step: int) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("ab") as file:
            file.truncate(self.count_to(step) * LINE.itemsize)


def rank_logs(folder: Path) -> Iterator[RankLog]:
    for path in sorted((folder / BATCHES_NAME).glob("*.bin")):
        if found := re.fullmatch(r"(\d+)-of-([1-9]\d*)", path.stem):
            yield RankLog(folder, int(found[1]), int(found[2]))


def begin_record(own: RankLog, curriculum: Curriculum, step: int) -> None:
    """Pin the plan, and forget what came after `step`. Other ranks may be logging already."""
    folder, logs = own.folder, list(rank_logs(own.folder))
    if sum(Fraction(log.count_to(step), log.world_size) for log in logs) != step:
        done = StoredRecord(folder).step if folder_kind(folder) else 0
        raise LmprepError(
            f"start_step={step} would leave a gap in the record {folder}, which is whole up to "
            f"step {done:,}; go on from there or earlier"
        )
    for name in curriculum.drawn:
        curriculum.check_origins(name)
    curriculum.pin_origins()
    for log in [own, *(log for log in logs if log.world_size != own.world_size)]:
        log.cut_to(step)
    RecordManifest(curriculum=curriculum.to_stored(folder)).write(folder)  # the same on each rank


class StoredRecord:
    """A record, as far as every rank has logged it. It answers as a `StoredRun` does."""

    def __init__(self, path: StrPath, shards: ShardPaths = ()) -> None:
        self.path = self.folder = Path(path)
        self.skipped: list[tuple[int, int]] = []  # what the loop made of a batch is not known
        self.manifest = RecordManifest.read(self.folder)
        self.curriculum = Curriculum.from_stored(self.manifest.curriculum, self.folder)
        self.curriculum.find_sources_in(shard_folders(shards))

    @cached_property
    def _totals(self) -> np.ndarray:
        """A `LINE` for each step, summed over the ranks and the steps so far."""
        steps, logs = self.curriculum.plan.steps, list(rank_logs(self.folder))
        totals, shares = np.zeros(steps + 1, LINE), np.zeros(steps + 2)
        for log in logs:
            lines = log.lines()
            if (np.diff(lines["step"], prepend=0, append=steps + 1) <= 0).any():
                raise LmprepError(f"{log.path} is damaged: its steps are out of order; restore it")
            shares[lines["step"]] += 1 / log.world_size
            for key in ("tokens", "digest"):
                totals[key][lines["step"]] += lines[key]
        whole = np.abs(shares[1:] - 1) < 1e-9
        if whole[(done := int(whole.argmin())) :].any() or shares[done + 1] > 1:
            raise LmprepError(
                f"the logs in {self.folder / BATCHES_NAME} do not hold step {done + 1:,} exactly "
                "once for each rank; restore them from a copy"
            )
        totals = totals[: done + 1]
        totals["step"] = np.arange(done + 1)
        for key in ("tokens", "digest"):
            totals[key] = totals[key].cumsum()
        return totals

    def lines(self) -> list[dict[str, Any]]:
        """As in a run's `metrics.jsonl`."""
        return [_line(*line) for line in self._totals[1:].tolist()]

    @cached_property
    def progress(self) -> Progress:
        return Progress(**_line(*self._totals[-1].tolist()))

    @property
    def step(self) -> int:
        return self.progress.step

    def faults(self) -> list[str]:
        """Of its logs' steps. Only an audit can tell whether their digests are right."""
        try:
            self.lines()
        except LmprepError as error:
            return [str(error)]
        return []


def _line(step: int, tokens: int, digest: int) -> dict[str, Any]:
    return {"step": step, "tokens": tokens, "data_digest": f"{digest:016x}"}


Accounted = StoredRun | StoredRecord


def open_accounted(path: StrPath, shards: ShardPaths = ()) -> Accounted:
    """For the commands that need no weights: a run, one of its checkpoints, or a record."""
    is_record = folder_kind(Path(path)) == RecordManifest.KIND
    return (StoredRecord if is_record else StoredRun)(path, shards)
