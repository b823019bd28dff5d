"""Bring every group of a corpus up to date: read, drop duplicates, keep the splits apart."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from lmprep.errors import LmprepError
from lmprep.prep.cleaning import no_usable_record
from lmprep.prep.corpus import WORK_FOLDER, CorpusSource, Counts, Group, read_part
from lmprep.prep.groups.changes import OverwriteError
from lmprep.prep.groups.held_out import REASONS, separate_splits
from lmprep.prep.groups.layout import Slot
from lmprep.prep.groups.parts import Destination
from lmprep.prep.groups.survey import InputSurvey
from lmprep.prep.groups.tasks import DUPLICATES, ReadTask, RewriteTask, is_intact, rewrite
from lmprep.prep.texts import text_hashes
from lmprep.progress import progress


class _ReadRequest(NamedTuple):
    slot: Slot
    budget: int | None = None
    ahead: bool = False


def _next_wave(waiting: list[Slot], budget: int, text_per_byte: float) -> Iterator[_ReadRequest]:
    """The next slot, and those after it that should fit in the budget with room to spare."""
    expected = 0.0
    for number, slot in enumerate(waiting):
        expected += 1.5 * text_per_byte * (slot.input_bytes + 1)
        was_cut = slot.group is not None and slot.group.cut_at is not None
        if number and (expected > budget or was_cut or not slot.files):
            return
        yield _ReadRequest(slot, budget, ahead=number > 0)


def _waves(queue: list[Slot], budget: int) -> Iterator[list[_ReadRequest]]:
    """What to read together, wave by wave. The outcome is that of reading slots one by one."""
    done = text_bytes = input_bytes = 0
    while done < len(queue) and budget:
        if not queue[done].files:  # it stays as it was stored, and has had its share
            kept = queue[done].made
            budget = max(budget - kept.text_bytes, 0) if kept.cut_at is None else 0
            done += 1
            continue
        wave = list(
            _next_wave(queue[done:], budget, text_bytes / (input_bytes + 1) or float("inf"))
        )
        yield wave
        for slot, _, _ in wave:
            group = slot.group
            if group is None or not budget:
                break
            if group.text_bytes > budget or group.cut_at not in (None, budget):
                break  # it was allowed more than was left for it, so the next wave reads it again
            budget = budget - group.text_bytes if group.cut_at is None else 0
            done += 1
            text_bytes, input_bytes = text_bytes + group.text_bytes, input_bytes + slot.input_bytes
    for slot in queue[done:]:
        slot.group = slot.group if not slot.files else None


def _unread(queue: list[Slot]) -> list[str]:
    """The inputs that were not read to their end."""
    labels: list[str] = []
    for slot in queue:
        if slot.group is None:
            labels += [file.label for file in slot.files]
        elif slot.group.cut_at is not None:
            inputs = [each.file for each in slot.group.inputs]
            labels += inputs[inputs.index(slot.group.cut_in or inputs[0]) :]
    return list(dict.fromkeys(labels))


class CorpusBuilder:
    def __init__(
        self, out: Path, sources: dict[str, CorpusSource], slots: list[Slot], survey: InputSurvey
    ) -> None:
        self.sources = dict(sources)
        self._out, self._slots, self._survey, self._runner = out, slots, survey, survey.runner

    def build(self, stored: list[Group], *, replace: bool) -> list[Group]:
        """All the groups, given those that the corpus held before."""
        self._read(
            [_ReadRequest(slot) for slot in self._slots if slot.files and not self._limit(slot)]
        )
        self._read_within_budgets()
        if replace:
            self._reread_copies(stored)
        if any(source.settings.dedup != "none" for source in self.sources.values()):
            self._reread_after_change(stored)
            self._check_groups()
            self._drop_duplicates()
        else:
            self._check_groups()
        for name in self.sources:
            self._pin_first_document(name)
        separate_splits(self._out, self._slots, self._runner, replace=replace)
        return [slot.made for slot in self._slots]

    def _limit(self, slot: Slot) -> int | None:
        """--max-bytes, which does not apply to the files of --val."""
        held_out = slot.files[0].held_out if slot.files else slot.made.held_out
        return None if held_out else self.sources[slot.source].max_bytes

    def _destination(self, slot: Slot) -> Destination:
        source = self.sources[slot.source]
        fraction = 1 if slot.files[0].held_out else source.settings.val_fraction
        return Destination(self._out, slot.source, slot.number, fraction, source.pinned)

    def _read(self, requests: list[_ReadRequest], *, reuse: bool = True) -> None:
        if not requests:
            return
        # Large files first, so that the cores finish together. A file's ranges stay in order.
        requests = sorted(requests, key=lambda request: -request.slot.file_bytes)
        slots = [request.slot for request in requests]
        self._survey.cover(slots)
        readings = (
            ReadTask(
                self._destination(slot),
                self.sources[slot.source],
                self._survey.sections(slot),
                self._survey.inputs(slot),
                budget,
                slot.group if reuse and not slot.is_new else None,
                ahead,
            )
            for slot, budget, ahead in requests
        )
        with progress("ingest", sum(slot.input_bytes for slot in slots), "bytes") as advance:
            for slot, result in zip(slots, self._runner.map(ReadTask.run, readings), strict=True):
                if result != "unchanged":
                    slot.group, slot.is_new = result if isinstance(result, Group) else None, True
                advance(slot.input_bytes)

    def _read_within_budgets(self) -> None:
        """Read in waves until each source's budget is spent, and forget the slots beyond."""
        queues: dict[str, list[Slot]] = defaultdict(list)
        for slot in filter(self._limit, self._slots):
            queues[slot.source].append(slot)
        plans = [_waves(queue, self._limit(queue[0]) or 0) for queue in queues.values()]
        while requests := [request for plan in plans for request in next(plan, [])]:
            self._read(requests)
        self._slots = [slot for slot in self._slots if slot.group]
        for name, queue in queues.items():
            if any(slot.files for slot in queue):
                self.sources[name] = self.sources[name].changed(unread=_unread(queue))

    def _read_again(self, slots: list[Slot]) -> None:
        self._read([_ReadRequest(slot, slot.made.cut_at) for slot in slots], reuse=False)

    def _reread_copies(self, stored: list[Group]) -> None:
        """A document that gave way to its copy in the other split comes back if that has gone."""
        kept = {slot.made.key for slot in self._slots if not slot.is_new}
        if gone := [group for group in stored if group.key not in kept]:
            reasons = {*REASONS.values(), *(DUPLICATES if any(g.held_out for g in gone) else ())}
            slots = [slot for slot in self._slots if slot.files and not slot.is_new]
            self._read_again([slot for slot in slots if reasons & slot.made.counts.dropped.keys()])

    def _reread_after_change(self, stored: list[Group]) -> None:
        """Which copy of a document is the first depends on every group before it."""
        pairs = zip(self._slots, stored, strict=False)
        unchanged = len(list(takewhile(lambda pair: pair[0].group is pair[1], pairs)))
        stale = [slot for slot in self._slots[unchanged:] if not slot.is_new]
        if unnamed := sorted({slot.source for slot in stale if not slot.files}):
            raise OverwriteError(
                f"an earlier input of {self._out} has changed, so the duplicates in "
                f"{', '.join(unnamed)} must be found again; name those sources, with all their "
                "files, in this command too, or pass --prune to drop what is absent"
            )
        self._read_again(stale)

    def _check_groups(self) -> None:
        """What no single task can see."""
        ranges: dict[str, list[Slot]] = defaultdict(list)
        for slot in self._slots:
            if not slot.files and not is_intact(slot.made, self._out):
                raise LmprepError(
                    f"a part of the source {slot.source!r} in {self._out} is missing or damaged; "
                    "name that source, with all its files, so that it is made again"
                )
            if slot.files and slot.span:
                ranges[slot.files[0].location.shown].append(slot)
        for shown, slots in ranges.items():
            counts = Counts.total([slot.made for slot in slots])
            fieldless = counts.dropped.get("missing", 0) + counts.dropped.get("malformed", 0)
            if counts.read and counts.read == fieldless:
                raise no_usable_record(shown, next(n for s in slots for n in s.made.notes))

    def _drop_duplicates(self) -> None:
        """The files of --val come first with the stored groups, and lose nothing."""
        new = [slot for slot in self._slots if slot.is_new and not slot.made.held_out]
        if not new:
            return
        from lmprep.prep.curation.duplicates import find_duplicates  # loads polars

        work = self._out / WORK_FOLDER
        stored = [p for s in self._slots if s.made.held_out or not s.is_new for p in s.made.parts]
        near = self.sources[new[0].source].settings.dedup == "near"
        key, drops = find_duplicates(
            self._out, stored, [slot.made.parts for slot in new], self._runner, near=near
        )
        rewritings = [
            RewriteTask(self._destination(slot), slot.made, work, dropped, key)
            for slot, dropped in zip(new, drops, strict=True)
        ]
        rewrite(new, rewritings, self._runner)

    def _pin_first_document(self, name: str) -> None:
        """If the hash held out all of a source, keep its first new document for training."""
        own = [s for s in self._slots if s.source == name and s.made.parts and not s.made.held_out]
        slots = [slot for slot in own if slot.is_new]
        if not slots or any(part.split == "train" for slot in own for part in slot.made.parts):
            return
        first = next(read_part(self._out, slots[0].made.parts[0], ["text"]))["text"][:1]
        self.sources[name] = self.sources[name].changed(pinned=int(text_hashes(first)[0]))
        rewritings = [RewriteTask(self._destination(s), s.made, self._out) for s in slots]
        rewrite(slots, rewritings, self._runner)
