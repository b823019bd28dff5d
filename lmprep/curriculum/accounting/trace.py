"""From a step to the input rows in it, and from an input row to its steps."""

from itertools import islice
from typing import NotRequired, TypedDict

import numpy as np
from pydantic import NonNegativeInt

from lmprep.curriculum.accounting.record import open_accounted
from lmprep.curriculum.accounting.run_folder import ShardPaths
from lmprep.curriculum.order.addresses import addresses, by_source, steps_that_drew
from lmprep.curriculum.order.curriculum import Curriculum
from lmprep.errors import LmprepError, suggest
from lmprep.progress import note
from lmprep.shards.manifest import SPLITS
from lmprep.storage.files import StrPath


class TracedDocument(TypedDict):
    file: str
    row: int


class TracedRow(TypedDict):
    source: str
    documents: list[TracedDocument]


class StepTrace(TypedDict):
    rows: list[TracedRow]


class DocumentTrace(TypedDict):
    steps: list[int]
    skipped: NotRequired[list[int]]  # those of `steps` that a guard skipped, if there are any
    withheld: NotRequired[list[int]]  # likewise, the others in which it was withheld


def trace_step(run: StrPath, step: int, *, shards: ShardPaths = ()) -> StepTrace:
    """The documents that each row of a step holds tokens of, as input or as target."""
    stored = open_accounted(run, shards)
    curriculum = stored.curriculum
    rows = addresses(curriculum, range(step, step + 1))
    if step > stored.step:
        note(f"the run has reached step {stored.step:,}; this step is yet to come")
    names, spans = curriculum.plan.sources, rows.spans
    traced = [TracedRow(source=names[number], documents=[]) for number in rows.source]
    for number, here in by_source(rows.source[spans.row]):
        curriculum.check_origins(names[number])
        sequence = curriculum.sequence(names[number])
        touched = sequence.documents_in(spans.start[here], (spans.start + spans.length)[here])
        origins = iter(sequence.origins(document for found in touched for document in found))
        for place, found in zip(spans.row[here], touched, strict=True):
            for file, row in islice(origins, len(found)):
                traced[place]["documents"].append({"file": file, "row": row})
    return {"rows": traced}


def trace_document(
    run: StrPath, file: str, row: NonNegativeInt, *, shards: ShardPaths = ()
) -> DocumentTrace:
    """The steps so far that sampled any token of an input row. `file` is as `cat` prints it."""
    stored = open_accounted(run, shards)
    curriculum, is_found = stored.curriculum, False
    steps, withheld = set[int](), set[int]()
    for source in curriculum.homes:  # a bucket holds documents from another source's files
        if not any(segment.origins for segment in curriculum.sequence(source).segments):
            continue
        curriculum.check_origins(source)
        for _, _, start, stop in curriculum.sequence(source).documents_from({file: [row]}):
            drew = np.array(steps_that_drew(curriculum, source, start, stop, stored.step), int)
            is_found = True
            steps.update(drew.tolist())
            for ruled, stretches in curriculum.plan.withheld(source, drew):
                withheld.update(drew[ruled & stretches.hold(np.array(start))].tolist())
    if not is_found:
        note(f"row {row:,} of {file} {_why_absent(curriculum, file, row)}")
    trace = DocumentTrace(steps=sorted(steps))
    if skipped := set(filter(stored.progress.skips, steps)):
        trace["skipped"] = sorted(skipped)
    if withheld - skipped:
        trace["withheld"] = sorted(withheld - skipped)
    return trace


def _why_absent(curriculum: Curriculum, file: str, row: int) -> str:
    folders = dict.fromkeys(map(curriculum.shards_of, curriculum.homes))
    sequences = [s.sequence(name, split) for s in folders for name in s.sources for split in SPLITS]
    files: set[str] = set()
    for sequence in (s for s in sequences if any(segment.origins for segment in s.segments)):
        if not any(sequence.documents_from({file: [row]})):
            files.update(name for s in sequence.segments for name in sequence.origins_in(s).names)
        elif sequence.split == "val":
            return "is held out"
        elif sequence.source in curriculum.homes:
            return "was appended after this run pinned its source"
        else:
            return f"is in the source {sequence.source!r}, which this run does not have"
    sources = {*curriculum.homes, *(name for shards in folders for name in shards.counts)}
    if (source := file.partition("/")[0]) not in sources:
        raise LmprepError(
            f"--file is SOURCE/PATH, as `lmprep cat` prints it, and the run has no source "
            f"{source!r}; {suggest(source, sources)}"
        )
    if source in curriculum.homes:
        curriculum.shards_of(source).sequence(source).require_origins()
    if file not in files:
        shown = " or ".join(str(shards.folder) for shards in folders)
        raise LmprepError(f"{shown} has no document from {file!r}; {suggest(file, files)}")
    return (
        "is not in the shards: ingest dropped it, or curate did (`lmprep cat CORPUS --dropped` "
        "gives the reason), or the file has no such row"
    )
