"""`curate --dry-run`: what each rule does to a seeded sample."""

from collections import Counter
from typing import TypedDict, cast

import numpy as np

from lmprep.prep.corpus import CorpusManifest, Counts, SourceCounts
from lmprep.prep.curation.columns import Columns
from lmprep.prep.curation.curator import CurateJob, Curator
from lmprep.prep.sampling import sample_documents
from lmprep.progress import note, progress

SAMPLE_DOCUMENTS, SAMPLE_BYTES = 2000, 8 << 20  # of each source
EXAMPLES, EXAMPLE_CHARS = 3, 200


class DropExample(TypedDict):
    source: str
    file: str
    row: int
    text: str  # its start, after the edits


class RuleTrial(TypedDict):
    first: int  # documents whose reason it is
    alone: int  # that it would drop if it were the only rule
    examples: list[DropExample]


def try_on_sample(
    job: CurateJob, corpus: CorpusManifest
) -> tuple[dict[str, SourceCounts], dict[str, RuleTrial]]:
    """The sample's counts by source, and what each rule did."""
    if job.settings.dedup != "none":
        note("A sample cannot show duplicates, so --dedup is left out of this trial")
    names = [rule.name for rule in job.settings.rules]
    trials = {name: RuleTrial(first=0, alone=0, examples=[]) for name in names}
    sources = {}
    with progress("sampling", len(corpus.sources), "sources") as advance:
        for source in corpus.sources:
            groups = [g for g in corpus.groups if g.source == source and not g.held_out]
            if parts := [part for group in groups for part in group.parts]:
                batch = sample_documents(job.corpus, parts, SAMPLE_DOCUMENTS, SAMPLE_BYTES)
                curator = Curator(job, source, held_out=False)
                columns = curator.columns(curator.prepared(batch))
                sources[source] = _try(curator, columns, source, trials)
            advance(1)
    return sources, trials


def _try(
    curator: Curator, columns: Columns, source: str, trials: dict[str, RuleTrial]
) -> SourceCounts:
    codes, batch = curator.drop_codes(columns), columns.batch
    failing = {name: ~columns.test(rule).passed for name, rule in curator.rules.items()}
    failing["excluded"] = curator.quotes_excluded(batch)
    dropped: Counter[str] = Counter()
    for code, reason in enumerate(curator.reasons):
        first = codes == code
        if (alone := failing.get(reason, first)).any():
            trial = trials.setdefault(reason, RuleTrial(first=0, alone=0, examples=[]))
            dropped[reason] = int(first.sum())
            trial["first"] += dropped[reason]
            trial["alone"] += int(alone.sum())
            places = np.flatnonzero(first)[: EXAMPLES - len(trial["examples"])]
            for found in batch.select(["file", "row", "text"]).take(places).to_pylist():
                short = {"text": found["text"][:EXAMPLE_CHARS]}
                trial["examples"].append(cast(DropExample, {"source": source} | found | short))
    homes = curator.by_home(columns, codes < 0)
    moved = {home: int(some.sum()) for home, some in homes.items() if home != source and some.any()}
    counts = Counts(
        read=len(batch),
        kept=int((codes < 0).sum()),
        dropped=+dropped,
        nulls=curator.nulls,
        edited=curator.edited,
    )
    return cast(SourceCounts, counts.plain() | ({"moved": moved} if moved else {}))
