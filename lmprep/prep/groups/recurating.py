"""Bring a curated corpus up to date with its input: keep, curate, drop duplicates, part splits."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path

from lmprep.prep.corpus import CorpusManifest, CurateSettings, Curation, Group
from lmprep.prep.curation.curator import CurateJob
from lmprep.prep.curation.duplicates import find_duplicates
from lmprep.prep.groups.changes import WAYS_OUT, OverwriteError
from lmprep.prep.groups.curating import CurateTask, DropCopiesTask
from lmprep.prep.groups.held_out import REASONS, separate_splits
from lmprep.prep.groups.layout import Slot
from lmprep.prep.groups.tasks import is_intact
from lmprep.storage.files import hash_json
from lmprep.workers import Runner

_FLAGS = {
    "edits": "--edit",
    "scores": "--score",
    "rules": "--where, --filter or --rules",
    "buckets": "--bucket",
}

_Made = dict[str, list[Group]]  # by the key of their task


def curate_tasks(job: CurateJob, corpus: CorpusManifest, out: Path) -> Iterator[CurateTask]:
    numbers: Counter[str] = Counter()
    settings = hash_json(job.settings.plain())
    for stored in corpus.groups:
        group = stored if corpus.curation else stored.changed(dropped=None)
        key = hash_json([settings, group.plain()])
        yield CurateTask(job, out, group, numbers[group.source], key)
        numbers[group.source] += 1


def check_settings(folder: Path, old: CorpusManifest, settings: CurateSettings) -> None:
    if old.curation is None:
        raise OverwriteError(f"{folder} was made by `lmprep ingest`. {WAYS_OUT}")
    before, now = old.curation.settings.plain(), settings.plain()
    if flags := [_FLAGS.get(name, f"--{name}") for name in now if now[name] != before[name]]:
        raise OverwriteError(f"{folder} was made with another {' and '.join(flags)}. {WAYS_OUT}")


def absent_inputs(old: CorpusManifest, corpus: CorpusManifest) -> list[str]:
    """The files that `old` was made from, and that `corpus` no longer has."""
    present = {each.file for group in corpus.groups for each in group.inputs}
    return sorted({each.file for group in old.groups for each in group.inputs} - present)


def _reusable(tasks: list[CurateTask], old: list[Group]) -> _Made:
    """The stored groups that their tasks would only make again."""
    stored: _Made = defaultdict(list)
    for group in old:
        stored[group.key].append(group)
    some_went = bool(stored.keys() - {task.key for task in tasks})

    def stands(task: CurateTask) -> bool:
        groups = stored.get(task.key, [])
        # A document that gave way to its copy in the other split comes back if that has gone.
        gave_way = any(reason in g.counts.dropped for g in groups for reason in REASONS.values())
        return bool(groups) and not (some_went and gave_way)

    standing = [t for t in tasks if stands(t) and all(is_intact(g, t.out) for g in stored[t.key])]
    keys = {task.key for task in standing}
    if tasks[0].job.settings.dedup != "none":
        # Which copy is the first depends on the files of --val, and on every group before.
        held_out = {task.key for task in tasks if task.group.held_out}
        same = held_out == {group.key for group in old if group.held_out}
        pairs = zip((task.key for task in tasks), stored, strict=False)
        leading = takewhile(lambda pair: same and pair[0] == pair[1] and pair[0] in keys, pairs)
        keys &= held_out | {key for key, _ in leading}
    return {key: stored[key] for key in keys}


def _drop_duplicates(tasks: list[CurateTask], kept: _Made, new: _Made, runner: Runner) -> _Made:
    if not (waiting := [task for task in tasks if task.key in new and task.waits_for_dedup]):
        return {}
    made, near = kept | new, tasks[0].job.settings.dedup == "near"
    final = [task for task in tasks if task.key in kept or not task.waits_for_dedup]
    stored = [part for task in final for group in made[task.key] for part in group.parts]
    aside = [new[task.key][0] for task in waiting]
    key, drops = find_duplicates(tasks[0].out, stored, [g.parts for g in aside], runner, near=near)
    second = [DropCopiesTask(*each, key) for each in zip(waiting, aside, drops, strict=True)]
    groups = runner.map_with_progress(
        DropCopiesTask.run, second, "writing", lambda task: task.group.text_bytes
    )
    return {task.key: each for task, each in zip(waiting, groups, strict=True)}


def curated_groups(
    tasks: list[CurateTask], old: list[Group], runner: Runner, *, replace: bool
) -> list[Group]:
    kept = _reusable(tasks, old)
    # Large groups first, so that the cores finish together.
    due = sorted((task for task in tasks if task.key not in kept), key=lambda t: -t.text_bytes)
    groups = runner.map_with_progress(CurateTask.run, due, "curate", lambda t: t.text_bytes)
    new = {task.key: each for task, each in zip(due, groups, strict=True)}
    made = kept | new | _drop_duplicates(tasks, kept, new, runner)
    slots = [
        Slot(group.source, [], group.span, group, task.number, is_new=task.key in new)
        for task in tasks
        for group in made[task.key]
    ]
    separate_splits(tasks[0].out, slots, runner, replace=replace)  # an edit can make texts equal
    return [slot.made for slot in slots]


def curated_manifest(
    corpus: CorpusManifest, settings: CurateSettings, groups: list[Group]
) -> CorpusManifest:
    sources = {
        name: source.changed(unread=[], scores=[*source.scores, *settings.scores])
        for name, source in corpus.sources.items()
    }
    sources |= {group.source: sources[group.moved_from] for group in groups if group.moved_from}
    earlier = {name: dict(counts) for name, counts in corpus.counts().items()}
    return CorpusManifest(
        sources=dict(sorted(sources.items())),
        groups=groups,
        curation=Curation(settings=settings, earlier=earlier),
    )
