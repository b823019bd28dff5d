"""Every column of some documents: those that are stored, and signals once they are asked for."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa

from lmprep.prep.corpus import OWN_COLUMNS, CorpusSource
from lmprep.prep.curation.expressions import Expression
from lmprep.prep.curation.signals.registry import SIGNALS, Signals


class Verdict(NamedTuple):
    passed: np.ndarray  # by document; false for those that were not asked about
    nulls: int  # how often the condition was null, which counts as false
    read: dict[str, pl.Series]  # the columns that it named, for the documents asked about


def column_names(sources: Iterable[CorpusSource]) -> set[str]:
    """What an expression may name in a corpus of these sources."""
    return {*OWN_COLUMNS, *SIGNALS, *(name for source in sources for name in source.columns)}


class Columns:
    """A stored column wins over a signal, and one that only other sources have is null.

    `wanted` says which documents are asked about. Signals are computed for no others.
    """

    def __init__(self, batch: pa.RecordBatch, constants: Mapping[str, str]) -> None:
        self.batch, self._constants = batch, constants

    @cached_property
    def _signals(self) -> Signals:
        return Signals(self.batch["text"])

    def get(self, name: str, wanted: np.ndarray | None = None) -> pl.Series:
        """The values of the wanted documents."""
        if name in self.batch.schema.names:
            series = pl.Series(name, self.batch[name])
        elif name in SIGNALS:
            return self._signals.column(name, wanted)
        else:
            series = pl.repeat(self._constants.get(name), len(self.batch), eager=True)
        return series if wanted is None or wanted.all() else series.filter(wanted)

    def values(self, expression: Expression, wanted: np.ndarray | None = None) -> pl.Series:
        columns = {name: self.get(name, wanted) for name in expression.columns}
        return expression.values(columns, len(self.batch) if wanted is None else int(wanted.sum()))

    def test(self, condition: Expression, wanted: np.ndarray | None = None) -> Verdict:
        asked = np.ones(len(self.batch), bool) if wanted is None else wanted
        passed = np.zeros(len(asked), bool)
        if not asked.any():
            return Verdict(passed, 0, {})
        columns = {name: self.get(name, wanted) for name in condition.columns}
        truth = condition.truth(columns, int(asked.sum()))
        passed[asked] = (truth.fill_null(False) if truth.has_nulls() else truth).to_numpy()
        return Verdict(passed, truth.null_count(), columns)
