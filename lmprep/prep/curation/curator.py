"""What `curate` does to a batch of documents: edits, scores, rules, exclusion and buckets."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from lmprep.prep.conversations import TURNS_COLUMN, TURNS_TYPE, Message, joined, split_turns
from lmprep.prep.corpus import CurateSettings, add_counts
from lmprep.prep.curation.columns import Columns
from lmprep.prep.curation.edits import EDITS
from lmprep.prep.curation.expressions import Expression
from lmprep.prep.curation.rules import bucket_condition, bucket_source, rule_condition
from lmprep.prep.curation.scorers import Scorer
from lmprep.prep.texts import text_sizes

# Is told of each test: its name, its condition, what it read, and the documents that reached it.
Observer = Callable[[str, Expression, dict[str, pl.Series], np.ndarray], None]


@dataclass(frozen=True)
class CurateJob:
    """What all tasks of one command share."""

    corpus: Path
    settings: CurateSettings
    scorers: tuple[Scorer, ...]
    work: Path  # holds the excluded n-grams


def _with_column(batch: pa.RecordBatch, name: str, values: pa.Array) -> pa.RecordBatch:
    return batch.set_column(batch.schema.get_field_index(name), name, values)


def _edited(batch: pa.RecordBatch, edit: Callable[[pa.Array], pa.Array]) -> pa.RecordBatch:
    """A conversation is edited turn by turn, since it stores their lengths."""
    if TURNS_COLUMN not in batch.schema.names:
        return _with_column(batch, "text", edit(batch["text"]))
    chats = list(map(split_turns, batch["text"].to_pylist(), batch[TURNS_COLUMN].to_pylist()))
    before = pa.array([turn["content"] for chat in chats for turn in chat], pa.large_string())
    after = iter(edit(before).to_pylist())
    made = [joined([Message(role=t["role"], content=next(after)) for t in chat]) for chat in chats]
    batch = _with_column(batch, "text", pa.array([each.text for each in made], pa.large_string()))
    return _with_column(batch, TURNS_COLUMN, pa.array([each.turns for each in made], TURNS_TYPE))


class Curator:
    """For the documents of one source. Those of --val, `held_out`, are never edited or dropped."""

    def __init__(
        self, job: CurateJob, source: str, *, held_out: bool, observe: Observer | None = None
    ) -> None:
        def applies(sources: list[str] | None) -> bool:
            return not held_out and (sources is None or source in sources)

        settings = job.settings
        self._job, self._source, self._observe = job, source, observe
        self._edits = [name for name, sources in settings.edits.items() if applies(sources)]
        self._buckets = {name: bucket_condition(name, sql) for name, sql in settings.buckets}
        self._exclude = None if held_out else settings.exclude
        self.rules = {r.name: rule_condition(r) for r in settings.rules if applies(r.sources)}
        self.reasons = [*self.rules, "empty", "excluded"]
        self.homes = [*(bucket_source(source, name) for name in self._buckets), source]
        self.nulls: Counter[str] = Counter()
        self.edited: dict[str, dict[str, int]] = {}

    def columns(self, batch: pa.RecordBatch) -> Columns:
        return Columns(batch, {"source": self._source})

    def prepared(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """The batch once edited and scored."""
        for name in self._edits:
            before, batch = batch["text"], _edited(batch, EDITS[name])
            change = {
                "documents": pc.not_equal(before, batch["text"]).true_count,
                "bytes": int(np.abs(text_sizes(before) - text_sizes(batch["text"])).sum()),
            }
            self.edited = add_counts(self.edited, {name: change})
        for scorer in self._job.scorers:
            batch = batch.append_column(scorer.name, scorer.score(batch["text"]))
        return batch

    def drop_codes(self, columns: Columns) -> np.ndarray:
        """For each document, the place in `reasons` of the first that applies; or -1."""
        codes = np.full(len(columns.batch), -1)
        for code, (name, condition) in enumerate(self.rules.items()):
            staying = codes < 0
            codes[staying & ~self._test(name, condition, columns, staying)] = code
        codes[(codes < 0) & (text_sizes(columns.batch["text"]) == 0)] = len(self.rules)
        if self._exclude and (staying := codes < 0).any():
            quoting = self.quotes_excluded(columns.batch.select(["text"]).filter(staying))
            codes[np.flatnonzero(staying)[quoting]] = len(self.rules) + 1
        return codes

    def quotes_excluded(self, batch: pa.RecordBatch) -> np.ndarray:
        if not self._exclude:
            return np.zeros(len(batch), bool)
        from lmprep.prep.curation.exclusion import load_exclusions  # loads numba

        return load_exclusions(self._job.work, self._exclude)(batch)

    def by_home(self, columns: Columns, kept: np.ndarray) -> dict[str, np.ndarray]:
        """The kept documents that go to each of `homes`: the first bucket that matches, if any."""
        chosen = []
        for name, condition in self._buckets.items():
            chosen.append(self._test(f"bucket {name}", condition, columns, kept))
            kept = kept & ~chosen[-1]
        return dict(zip(self.homes, [*chosen, kept], strict=True))

    def _test(
        self, name: str, condition: Expression, columns: Columns, asked: np.ndarray
    ) -> np.ndarray:
        passed, nulls, read = columns.test(condition, asked)
        if nulls:
            self.nulls[name] += nulls
        if self._observe:
            self._observe(name, condition, read, asked)
        return passed
