"""Counts, means, quantiles and commonest values by group, in bounded memory."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NotRequired, TypedDict

import numpy as np
import polars as pl

from lmprep.errors import LmprepError
from lmprep.prep.field_types import as_json

QUANTILES = (0.01, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.99)
MOST_GROUPS = 10_000
MOST_NUMBERS = 2_000_000  # that quantiles are taken from, shared among the groups and columns
MOST_LABELS = 1_000_000  # distinct values that are counted at once
_LEAST_NUMBERS = 200  # of each group and column
_TOP, _LABEL_CHARS = 20, 300
_CELL = ["key", "column"]


class ColumnStats(TypedDict):
    nulls: int
    mean: NotRequired[float | None]  # these two for numbers
    quantiles: NotRequired[dict[str, float | None]]  # "0" is the least, "0.5" the median
    top: NotRequired[dict[str, int]]  # for all else: the commonest values, with their counts


class GroupStats(TypedDict):
    documents: int
    bytes: int
    columns: dict[str, ColumnStats]


def _stack(frames: list[pl.DataFrame]) -> pl.DataFrame:
    return pl.concat(frames, rechunk=False)


def as_text(values: pl.Series) -> pl.Series:
    if values.dtype == pl.Binary:
        return values.bin.encode("hex")
    return values.dt.to_string() if values.dtype == pl.Duration else values.cast(pl.String)


def _labels(frame: pl.DataFrame) -> pl.DataFrame:
    while frame["value"].dtype == pl.List:
        frame = frame.filter(pl.col("value").list.len() > 0).explode("value")
    labels = frame.with_columns(as_text(frame["value"]).str.head(_LABEL_CHARS)).drop_nulls("value")
    return labels.group_by(*_CELL, "value").agg(count=pl.len().cast(pl.Int64))


@dataclass(frozen=True)
class Summary:
    totals: pl.DataFrame  # by key: documents, bytes
    cells: pl.DataFrame  # by key and column: values that are not null; numbers, their sum and range
    numbers: pl.DataFrame  # each with a random rank: those of the lowest ranks are a fair sample
    labels: pl.DataFrame  # by key, column and value: a count
    is_exact: bool = True

    @classmethod
    def of(
        cls,
        keys: pl.Series,
        sizes: np.ndarray,
        columns: Mapping[str, pl.Series],
        chance: np.random.Generator,
    ) -> "Summary":
        """Of one batch. There is at least one column."""
        base = pl.DataFrame({"key": keys, "bytes": sizes, "rank": chance.random(len(keys))})
        totals = base.group_by("key").agg(documents=pl.len().cast(pl.Int64), bytes=pl.sum("bytes"))
        cells, numbers, labels = [], [], []
        for name, values in columns.items():
            frame = base.select("key", "rank", column=pl.lit(name), value=values)
            frame = frame.filter(pl.col("value").is_not_null())
            is_number = values.dtype.is_numeric()
            number = (pl.col("value") if is_number else pl.lit(None)).cast(pl.Float64)
            numeric = frame.with_columns(value=number)
            cells.append(
                numeric.group_by(_CELL).agg(
                    values=pl.len().cast(pl.Int64),
                    numbers=pl.count("value").cast(pl.Int64),
                    sum=pl.sum("value"),
                    least=pl.min("value"),
                    most=pl.max("value"),
                )
            )
            numbers.append(numeric.drop_nulls("value"))
            labels.append(_labels(frame.clear() if is_number else frame))
        return cls(totals, _stack(cells), _stack(numbers), _stack(labels))

    def plus(self, other: "Summary") -> "Summary":
        totals = _stack([self.totals, other.totals]).group_by("key").sum()
        if len(totals) > MOST_GROUPS:
            raise LmprepError(
                f"--by gives over {MOST_GROUPS:,} groups; round or cut it, or use --column for "
                "its commonest values"
            )
        cells = _stack([self.cells, other.cells]).group_by(_CELL)
        added = cells.agg(pl.sum("values", "numbers", "sum"), pl.min("least"), pl.max("most"))
        numbers, labels = _stack([self.numbers, other.numbers]), _stack([self.labels, other.labels])
        both = Summary(totals, added, numbers, labels, self.is_exact and other.is_exact)
        is_large = len(numbers) > 2 * MOST_NUMBERS or len(labels) > 2 * MOST_LABELS
        return both.trimmed() if is_large else both

    def trimmed(self) -> "Summary":
        numbers, labels = self.numbers, self.labels.group_by(*_CELL, "value").sum()
        is_exact = self.is_exact and len(numbers) <= MOST_NUMBERS and len(labels) <= MOST_LABELS
        if len(numbers) > MOST_NUMBERS:
            each = max(MOST_NUMBERS // len(self.cells), _LEAST_NUMBERS)
            numbers = numbers.filter(pl.col("rank").rank("ordinal").over(_CELL) <= each)
        if len(labels) > MOST_LABELS:
            labels = _commonest(labels, max(MOST_LABELS // len(self.cells), _TOP))
        return Summary(self.totals, self.cells, numbers, labels, is_exact)

    def groups(self, names: list[str]) -> dict[str, GroupStats]:
        """Of a summary that is `trimmed`."""
        groups = {
            key: GroupStats(
                documents=count, bytes=size, columns={name: {"nulls": count} for name in names}
            )
            for key, count, size in self.totals.sort("key").iter_rows()
        }
        quantiles = self.numbers.group_by(_CELL).agg(
            pl.col("value").quantile(share, "linear").alias(str(share)) for share in QUANTILES
        )
        for cell in self.cells.join(quantiles, _CELL, "left").iter_rows(named=True):
            found = groups[cell["key"]]["columns"][cell["column"]]
            found["nulls"] -= cell["values"]
            if cell["numbers"]:
                inner = {str(share): cell[str(share)] for share in QUANTILES}
                every = {"0": cell["least"], **inner, "1": cell["most"]}
                found["mean"] = as_json(cell["sum"] / cell["numbers"])
                found["quantiles"] = {share: as_json(value) for share, value in every.items()}
        for key, name, value, count in _commonest(self.labels, _TOP).iter_rows():
            groups[key]["columns"][name].setdefault("top", {})[value] = count
        return groups


def _commonest(labels: pl.DataFrame, most: int) -> pl.DataFrame:
    ranked = labels.sort("count", "value", descending=[True, False])
    return ranked.group_by(_CELL, maintain_order=True).head(most)
