"""From a step to the input rows in it, and from an input row to its steps."""

from itertools import islice
from typing import NotRequired, TypedDict

from pydantic import NonNegativeInt

from lmprep.curriculum.accounting.run_folder import ShardPaths, StoredRun
from lmprep.curriculum.order.addresses import addresses, by_source, steps_that_drew
from lmprep.errors import LmprepError, suggest
from lmprep.progress import note
from lmprep.shards.manifest import SPLITS
from lmprep.shards.reader import Shards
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


def trace_step(run: StrPath, step: int, *, shards: ShardPaths = ()) -> StepTrace:
    """The documents that each row of a step holds tokens of, as input or as target."""
    stored = StoredRun(run, shards)
    curriculum = stored.curriculum
    rows = addresses(curriculum, range(step, step + 1))
    if step > stored.step:
        note(f"the run's latest checkpoint is at step {stored.step:,}; this step is yet to come")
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
    stored = StoredRun(run, shards)
    curriculum, source = stored.curriculum, file.partition("/")[0]
    if source not in curriculum.homes:
        raise LmprepError(
            f"--file is SOURCE/PATH, as `lmprep cat` prints it, and the run has no source "
            f"{source!r}; {suggest(source, curriculum.homes)}"
        )
    curriculum.check_origins(source)
    sequence = curriculum.sequence(source)
    documents, steps = sequence.find_documents(file, row), set()
    if documents:
        bounds = sequence.document_bounds()
        for number in documents:
            start, stop = bounds[number : number + 2].tolist()
            steps.update(steps_that_drew(curriculum, source, start, stop, stored.step))
    else:
        note(f"row {row:,} of {file} {_why_absent(curriculum.shards_of(source), file, row)}")
    skipped = sorted(filter(stored.progress.skips, steps))
    return {"steps": sorted(steps), "skipped": skipped} if skipped else {"steps": sorted(steps)}


def _why_absent(shards: Shards, file: str, row: int) -> str:
    train, val = (shards.sequence(file.partition("/")[0], split) for split in SPLITS)
    if val.find_documents(file, row):
        return "is held out"
    if train.find_documents(file, row):
        return "was appended after this run pinned its source"
    files = {name for s in (train, val) for part in s.segments for name in s.origins_in(part).names}
    if file not in files:
        raise LmprepError(f"{shards.folder} has no document from {file!r}; {suggest(file, files)}")
    return "is not in the shards: ingest dropped it, or the file has no such row"
