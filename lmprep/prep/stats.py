"""`lmprep stats`: what the columns of a corpus hold."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import TypedDict

import numpy as np
import polars as pl

from lmprep.errors import LmprepError
from lmprep.prep.corpus import CorpusManifest, Part, read_part
from lmprep.prep.curation.columns import Columns, column_names
from lmprep.prep.curation.expressions import Expression
from lmprep.prep.curation.summary import GroupStats, Summary, as_text
from lmprep.prep.inputs.options import all_of, as_list
from lmprep.prep.texts import text_sizes
from lmprep.progress import note, progress
from lmprep.storage.files import StrPath
from lmprep.workers import Engine, task_runner

_WORTH_PROCESSES_BYTES = 64 << 20


class StatsResult(TypedDict):
    groups: dict[str, GroupStats]


@dataclass(frozen=True)
class _Query:
    folder: Path
    columns: dict[str, Expression]
    by: Expression
    where: Expression | None

    def run(self, part: Part) -> tuple[Summary, int]:
        """And how often `where` was null."""
        chance, nulls, summaries = np.random.default_rng(int(part.file.hash[:16], 16)), 0, []
        for batch in read_part(self.folder, part):
            columns = Columns(batch, {"source": part.source, "split": part.split})
            wanted = np.ones(len(batch), bool)
            if self.where:
                wanted, more, _ = columns.test(self.where)
                nulls += more
            values = {name: columns.values(each, wanted) for name, each in self.columns.items()}
            sizes = text_sizes(batch["text"])[wanted]
            summaries.append(Summary.of(self._keys(columns, wanted), sizes, values, chance))
        return reduce(Summary.plus, summaries), nulls

    def _keys(self, columns: Columns, wanted: np.ndarray) -> pl.Series:
        keys = columns.values(self.by, wanted)
        if keys.dtype.is_nested() or keys.dtype == pl.Binary:
            raise LmprepError(f"{self.by.shown} gives {keys.dtype}; group by a single value")
        return as_text(keys).fill_null("null")


def stats(
    corpus: StrPath,
    *,
    column: str | Sequence[str] = (),
    by: str | None = None,
    where: str | Sequence[str] = (),
    workers: int | None = None,
    engine: Engine = "local",
) -> StatsResult:
    """The documents and bytes of each source, or of each value of `by`, and what a `column` holds.

    `column`, `by` and `where` are SQL. The default columns are the stored ones, and `bytes`.
    """
    manifest = CorpusManifest.read(Path(corpus))
    known = column_names(manifest.sources.values())

    def parse(sql: str, flag: str) -> Expression:
        quoted = '"' + sql.replace('"', '""') + '"'  # a column's name need not be a word
        expression = Expression.parse(quoted if sql in known else sql, flag)
        expression.check_names(known)
        return expression

    stored = [name for source in manifest.sources.values() for name in source.columns]
    columns = {name: parse(name, "--column") for name in as_list(column) or [*stored, "bytes"]}
    condition = all_of(as_list(where))
    query = _Query(
        Path(corpus).resolve(),
        columns,
        parse("source" if by is None else by, "--by"),
        parse(condition, "--where") if condition else None,
    )
    summary = reduce(Summary.plus, _summaries(query, manifest.parts, workers, engine)).trimmed()
    if not summary.is_exact:
        note("Quantiles are of a seeded sample, and a count among very many values may be low")
    groups = summary.groups(list(columns))
    if by is None:
        none = GroupStats(documents=0, bytes=0, columns={name: {"nulls": 0} for name in columns})
        groups = {name: groups.get(name, none) for name in manifest.sources}
    return {"groups": dict(sorted(groups.items(), key=lambda group: _rank(group[0])))}


def _summaries(
    query: _Query, parts: list[Part], workers: int | None, engine: Engine
) -> Iterator[Summary]:
    size, nulls = sum(part.text_bytes for part in parts), 0
    is_small = size < _WORTH_PROCESSES_BYTES and engine == "local"
    with (
        task_runner(1 if is_small else workers, engine) as runner,
        progress("stats", size, "bytes") as advance,
    ):
        for part, (summary, more) in zip(parts, runner.map(query.run, parts), strict=True):
            nulls += more
            advance(part.text_bytes)
            yield summary
    if nulls:
        note(f"The condition of --where was null, and so false, {nulls:,} times")


def _rank(key: str) -> tuple[float, str]:
    """Numbers by their size, before names."""
    is_number = key.removeprefix("-").replace(".", "", 1).isdecimal()
    return float(key) if is_number else float("inf"), key
