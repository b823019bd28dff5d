"""From a step to the input rows in it, and from an input row to its steps."""

from typing import Any

import numpy as np

from lmprep.curriculum.accounting.run_folder import StoredRun
from lmprep.curriculum.order.addresses import addresses, steps_that_drew
from lmprep.errors import LmprepError, suggest
from lmprep.progress import note
from lmprep.shards.manifest import SPLITS
from lmprep.shards.reader import Shards
from lmprep.storage.files import StrPath


def trace_step(run: StrPath, step: int) -> dict[str, Any]:
    """The documents that each row of a step holds tokens of, as input or as target.

    Returns `{"rows": [{"source", "documents": [{"file", "row"}]}]}`.
    """
    stored = StoredRun(run)
    curriculum = stored.curriculum
    rows = addresses(curriculum, range(step, step + 1))
    if step > stored.step:
        note(f"the run's latest checkpoint is at step {stored.step:,}; this step is yet to come")
    traced: dict[int, dict[str, Any]] = {}
    for number in np.unique(rows.source).tolist():
        source, here = curriculum.plan.sources[number], np.flatnonzero(rows.source == number)
        sequence = curriculum.sequence(source)
        touched = sequence.documents_in(rows.start[here], (rows.start + rows.length)[here])
        origins = iter(sequence.origins(document for found in touched for document in found))
        for row, found in zip(here.tolist(), touched, strict=True):
            documents = [dict(zip(("file", "row"), next(origins), strict=True)) for _ in found]
            traced[row] = {"source": source, "documents": documents}
    return {"rows": [traced[row] for row in sorted(traced)]}


def trace_document(run: StrPath, file: str, row: int) -> dict[str, Any]:
    """The steps so far that sampled any token of an input row. `file` is as `cat` prints it.

    Returns `{"steps": [...]}`, and under "skipped" those that a guard skipped, if there are any.
    """
    stored = StoredRun(run)
    curriculum, source = stored.curriculum, file.partition("/")[0]
    if source not in curriculum.homes:
        raise LmprepError(
            f"--file is SOURCE/PATH, as `lmprep cat` prints it, and the run has no source "
            f"{source!r}; {suggest(source, curriculum.homes)}"
        )
    sequence = curriculum.sequence(source)
    documents, steps = sequence.find_documents(file, row), set()
    if documents:
        bounds = sequence.document_bounds()
        for number in documents:
            start, stop = bounds[number : number + 2].tolist()
            steps.update(steps_that_drew(curriculum, source, start, stop, stored.step))
    else:
        note(f"row {row:,} of {file} {_why_absent(curriculum.shards_of(source), file, row)}")
    skipped = sorted(s for s in steps if any(first <= s <= last for first, last in stored.skipped))
    return {"steps": sorted(steps)} | ({"skipped": skipped} if skipped else {})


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
