"""`find`: the documents that hold a text and, for a run, the steps that trained on it."""

import json
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple, TypedDict

import numpy as np
from pydantic import NonNegativeInt, PositiveInt

from lmprep.curriculum.accounting.exposure import skipped_steps, trained_steps
from lmprep.curriculum.accounting.record import Accounted, open_accounted
from lmprep.curriculum.accounting.run_folder import ShardPaths
from lmprep.errors import LmprepError
from lmprep.judge.exposure.decoding import TableDecoder
from lmprep.judge.exposure.queries import Query, TaskQuery, TextQuery
from lmprep.judge.exposure.scanning import Located, Match, Scan
from lmprep.progress import note, warn
from lmprep.shards.checked_files import check_once
from lmprep.shards.manifest import RESTORE_SHARDS, SPLITS
from lmprep.shards.reader import Shards, TokenSequence
from lmprep.shards.stretches import Stretches, ranges_joined
from lmprep.storage.files import StrPath, write_atomic
from lmprep.storage.manifests import folder_kind, no_manifest


class Matches(TypedDict):
    count: int  # whatever the limit
    matches: list[Match]


def find(
    folder: StrPath,
    text: str | None = None,
    *,
    task: StrPath | None = None,
    ignore_case: bool = False,
    limit: NonNegativeInt | None = None,
    out: StrPath | None = None,
    shards: ShardPaths = (),
    workers: PositiveInt | None = None,
) -> Matches:
    """The documents of a corpus, shards or run that hold `text`, or quote an example of `task`.

    For a run, each match has the steps in which a token of an occurrence was a trained target.
    `out` gets a line for each match that is listed, which `data.withhold` accepts.
    """
    query: Query
    if text is not None and task is None:
        query = TextQuery(text, ignore_case=ignore_case)
    elif text is None and task is not None:
        query = TaskQuery(task)
        if short := len(query.examples - query.judged):
            warn(f"{short:,} of the {len(query.examples):,} examples are too short to be found")
    else:
        raise LmprepError("find needs either a text or --task FILE")
    if out is not None:
        _check_replaceable(Path(out))
    scan, kind = Scan(query, limit, workers), folder_kind(Path(folder))
    if kind in ("run", "checkpoint", "record"):
        run = open_accounted(folder, shards)
        _scan_run(scan, run, needs_origins=out is not None)
        _note_changed_text(run.curriculum.shards, text)
    elif kind is None:
        raise no_manifest(Path(folder))
    elif kind not in ("corpus", "shards") or shards:
        wanted = "a run, as --shards is given" if shards else "a corpus, shards or a run"
        raise LmprepError(f"{folder} is a {kind} folder; name {wanted}")
    elif kind == "corpus":
        scan.corpus(Path(folder))
    else:
        opened = Shards(folder)
        splits = [opened.sequence(name, split) for name in opened.sources for split in SPLITS]
        scan.shards(_readable({opened: splits}, needs_origins=out is not None), tokens=False)
        _note_changed_text([opened], text)
    matches = [found.match for found in scan.listed]
    if out is not None:
        write_atomic(Path(out), "".join(json.dumps(match) + "\n" for match in matches))
        if len(matches) < scan.count:
            warn(f"{out} has {len(matches):,} of the {scan.count:,} matches; leave out --limit")
    return {"count": scan.count, "matches": matches}


class Exposure(NamedTuple):
    """Rows of a task. One that is not `judged` is too short to be found."""

    judged: set[int]
    seen: set[int]


def task_exposure(run: Accounted, task: StrPath) -> Exposure:
    """An example was seen if a token of a quote of it was a trained target."""
    scan = Scan(query := TaskQuery(task), limit=None, workers=None)
    _scan_run(scan, run, needs_origins=False)
    seen = {found.match["example"] for found in scan.listed if found.match["steps"]}
    return Exposure(query.judged, seen & query.judged)


def _check_replaceable(out: Path) -> None:
    """Only what `find` wrote may be written over."""
    if out.is_dir() or (
        out.exists() and not all(b'"snippet": ' in line for line in out.read_bytes().splitlines())
    ):
        raise LmprepError(f"{out} exists and is no list of matches; name another file with -o")


def _readable(
    splits: dict[Shards, list[TokenSequence]], *, needs_origins: bool
) -> list[tuple[TokenSequence, TableDecoder]]:
    """Each split with its decoder, once it is sure that all can be searched."""
    found = []
    for shards, sequences in splits.items():
        decoder = TableDecoder(shards)
        for sequence in sequences:
            sequence.require_documents()
            if needs_origins:
                sequence.require_origins()
            found.append((sequence, decoder))
        check_once(shards.folder, shards.manifest.files, RESTORE_SHARDS)
    return found


def _note_changed_text(folders: list[Shards], text: str | None) -> None:
    if text is not None:
        tokenizer = folders[0].tokenizer()
        if (stored := tokenizer.decode(tokenizer.encode(text))).strip() != text.strip():
            warn(f"the tokenizer stores this text as {stored!r}; search for that too")


def _scan_run(scan: Scan, run: Accounted, *, needs_origins: bool) -> None:
    curriculum = run.curriculum
    splits: dict[Shards, list[TokenSequence]] = defaultdict(list)
    for name in curriculum.plan.sources:
        curriculum.check_origins(name)
        splits[curriculum.shards_of(name)] += [curriculum.sequence(name, s) for s in SPLITS]
    scan.shards(_readable(splits, needs_origins=needs_origins), tokens=True)
    by_source = defaultdict(list)
    for found in scan.listed:
        found.match["steps"] = []
        if found.match["split"] == "train":
            by_source[found.match["source"]].append(found)
    for source, own in by_source.items():
        _add_steps(run, source, own)
    if curriculum.began_trained:
        note("This run began from trained weights; what those had seen is not searched")


def _add_steps(run: Accounted, source: str, found: list[Located]) -> None:
    """Occurrences can overlap, so they are cut into passages that do not."""
    ranges = [each.tokens for each in found if each.tokens is not None]
    owners = np.arange(len(found)).repeat([len(each) for each in ranges])
    cuts, bounds = np.unique(np.concatenate(ranges), return_inverse=True)
    occurrence, piece = ranges_joined(*bounds.reshape(-1, 2).T)
    used, passage = np.unique(piece, return_inverse=True)
    passages = Stretches(np.c_[cuts[used], cuts[used + 1]])
    skipped = skipped_steps(run.skipped, run.step)
    steps = trained_steps(run.curriculum, source, passages, run.step, skipped)
    totals: list[set[int]] = [set() for _ in found]
    for owner, number in np.c_[owners[occurrence], passage].tolist():
        totals[owner] |= steps[number]
    for each, total in zip(found, totals, strict=True):
        each.match["steps"] = sorted(total)
