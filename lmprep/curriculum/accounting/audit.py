"""Prove a ledger: read every batch again, and count by tally what the ledger has by formula."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from lmprep.curriculum.accounting.ledger import Ledger, ledger_at
from lmprep.curriculum.accounting.record import (
    BATCHES_NAME,
    Accounted,
    StoredRecord,
    open_accounted,
)
from lmprep.curriculum.accounting.run_folder import ShardPaths, StoredRun
from lmprep.curriculum.accounting.run_logs import METRICS_NAME, read_log
from lmprep.curriculum.order.addresses import Addresses, addresses, step_ranges
from lmprep.curriculum.order.digest import rows_digest
from lmprep.curriculum.order.rows import PAD_TARGET, UntrainedTargets, read_rows
from lmprep.errors import LmprepError, listed
from lmprep.progress import progress
from lmprep.shards.verify import file_faults
from lmprep.storage.files import StrPath

Line = dict[str, Any]  # of a log
Claim = tuple[Path, Line]  # a line with a digest, and where it stands


class _RowTally:
    """Counts rows as they come. It knows nothing of quotas, cursors or permutations."""

    def __init__(self, run: Accounted) -> None:
        self.plan, self.skipped = run.curriculum.plan, run.skipped
        self.times = [np.zeros(pin.windows, np.uint32) for pin in self.plan.pins]
        counters = np.zeros((5, len(self.times)), np.int64)
        self.sampled, self.unique, self.lost, self.withheld, self.masked = counters
        self.phase_windows: dict[int, np.ndarray] = {}  # by first step

    def add(self, rows: Addresses, targets: np.ndarray, left_out: UntrainedTargets) -> None:
        """`rows` lie in one phase. Each has so many `targets`, of which some are `left_out`."""
        np.add.at(self.sampled, rows.source, targets)
        skipped = np.zeros(len(targets), bool)
        for first, last in self.skipped:
            skipped |= (first <= rows.step) & (rows.step <= last)
        np.add.at(self.lost, rows.source[skipped], targets[skipped])
        np.add.at(self.withheld, rows.source[~skipped], left_out.withheld[~skipped])
        np.add.at(self.masked, rows.source[~skipped], left_out.masked[~skipped])
        phase = self.plan.segment_at(int(rows.step[0])).first_step
        counts = np.bincount(rows.source, minlength=len(self.times))
        self.phase_windows[phase] = self.phase_windows.get(phase, 0) + counts
        for source in np.flatnonzero(counts):
            here, times = rows.source == source, self.times[source]
            windows, firsts, repeats = np.unique(
                rows.window[here], return_index=True, return_counts=True
            )
            self.unique[source] += targets[here][firsts][times[windows] == 0].sum()
            times[windows] += repeats.astype(np.uint32)

    def faults(self, ledger: Ledger) -> Iterator[str]:
        for name, claimed in ledger["sources"].items():
            source = self.plan.source_numbers[name]
            times = self.times[source]
            counted = {
                "sampled_windows": times.sum(dtype=np.int64),
                "remaining_windows": len(times) - np.count_nonzero(times),
                "sampled_tokens": self.sampled[source],
                "unique_tokens": self.unique[source],
                "skipped_tokens": self.lost[source],
                "withheld_tokens": self.withheld[source],
                "masked_tokens": self.masked[source],
            }
            for key, claim in claimed.items():
                if (count := counted.get(key, claim)) != claim:
                    yield f"{name}: {key} is {claim:,} in the ledger, {count:,} by tally"
            begun = times[:: self.plan.run_length]  # a stream's later windows may be still to come
            if len(begun) and np.ptp(begun) > 1:
                yield f"{name}: a window was repeated before its epoch ended"
        for phase in ledger["phases"]:
            counts = self.phase_windows[phase["first_step"]].tolist()
            for name, count in zip(self.plan.sources, counts, strict=True):
                if (claim := phase["windows"].get(name, 0)) != count:
                    yield (
                        f"{name}: phase {phase['name']!r} has {claim:,} windows in the ledger, "
                        f"{count:,} by tally"
                    )


def _claims(run: Accounted) -> tuple[list[Claim], list[str]]:
    """Each digest that the loop wrote down, and the faults of its logs.

    Even a log that has changed is read, so that the audit can say what in it is wrong.
    """
    if isinstance(run, StoredRecord):
        return [(run.folder / BATCHES_NAME, line) for line in run.lines()], []
    checkpoint, log = run.require("all"), run.folder / METRICS_NAME
    lines = [line for line in read_log(log) if 0 <= line["step"] <= run.step]
    claims = [*((log, line) for line in lines), (checkpoint, vars(run.progress))]
    return claims, list(_log_faults(run, lines))


def _replay(run: Accounted, tally: _RowTally, recorded: set[int]) -> dict[int, tuple[str, int]]:
    """Fill the tally. Returns the running digest and tokens at each step that the run recorded."""
    curriculum = run.curriculum
    digest, tokens, totals = 0, 0, {0: ("0" * 16, 0)}
    with progress("audit", run.step, "steps") as advance:
        for steps in step_ranges(curriculum.plan, range(1, run.step + 1)):
            rows = addresses(curriculum, steps)
            found = read_rows(curriculum, rows)
            input_ids, target_ids = found.ids()
            trained = np.count_nonzero(target_ids != PAD_TARGET, axis=1)
            left_out = found.left_out()
            tally.add(rows, targets := trained + left_out.withheld + left_out.masked, left_out)
            start = 0
            for step, stop in zip(steps, rows.step.searchsorted(steps, "right"), strict=True):
                sample = int(rows.sample[start])
                digest += rows_digest(input_ids[start:stop], target_ids[start:stop], sample)
                tokens += int(targets[start:stop].sum())
                if step in recorded:
                    totals[step] = f"{digest % 2**64:016x}", tokens
                start = stop
            advance(len(steps))
    return totals


def _digest_faults(claims: list[Claim], totals: dict[int, tuple[str, int]]) -> Iterator[str]:
    """Compare with what the loop wrote down. A digest stays wrong, so only the first is named."""
    agreed = 0
    for path, record in claims:
        step = record["step"]
        digest, tokens = totals[step]
        if (record.get("data_digest"), record.get("tokens")) != (digest, tokens):
            yield (
                f"{path} has the digest {record.get('data_digest')} and {record.get('tokens')} "
                f"tokens at step {step:,}, but the shards give {digest} and {tokens}: a row was "
                f"lost, repeated, moved or altered after step {agreed:,}"
            )
            break
        agreed = step


def _log_faults(run: StoredRun, lines: list[Line]) -> Iterator[str]:
    yield from run.log_faults()
    if len({line["step"] for line in lines}) < len(lines):
        yield f"{run.folder / METRICS_NAME} holds a step twice"
    for line in lines:
        if ("skipped" in line) != run.progress.skips(line["step"]):
            yield f"the log and the ledger disagree on whether step {line['step']:,} was skipped"


def audit(run: StrPath, *, shards: ShardPaths = ()) -> Ledger:
    """Prove a run's ledger from its shards, and return it; raise `LmprepError` on any difference.

    It hashes the shards, reads every batch again, compares the data digest with the one that the
    training loop recorded, and counts the windows one by one. `run` may be one of its checkpoints,
    or a record that `open_stream` kept.
    """
    return audit_of(open_accounted(run, shards))


def audit_of(stored: Accounted) -> Ledger:
    claims, log_faults = _claims(stored)
    curriculum = stored.curriculum
    faults = [fault for s in curriculum.shards for fault in file_faults(s.folder, s.manifest)]
    if not faults:
        for name in curriculum.drawn:
            curriculum.check_origins(name)
        ledger, tally = ledger_at(curriculum, stored.step, stored.skipped), _RowTally(stored)
        totals = _replay(stored, tally, {line["step"] for _, line in claims})
        faults = [*log_faults, *_digest_faults(claims, totals), *tally.faults(ledger)]
    if faults:
        raise LmprepError(f"the audit of {stored.path} failed:{listed(faults)}")
    return ledger
