"""Formats that hold lists of ids, `.pt` and Parquet. Each list becomes a document."""

import zipfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from lmprep.errors import LmprepError, suggest
from lmprep.shards.flat_tokens import CHUNK_TOKENS

_USUAL_COLUMNS = ("tokenized", "input_ids")
_PT_SHAPES = "a 2-D integer tensor, a 1-D one, or a list of integer sequences"


class Rows(NamedTuple):
    """Consecutive rows of a file, with their ids as stored. A null row has length 0."""

    ids: np.ndarray
    lengths: np.ndarray
    nulls: int = 0


def _load_pt(path: Path) -> Any:
    import torch

    try:
        # `weights_only` lets no code run; `mmap` needs the zip format of torch 1.6 and later.
        return torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # torch raises many types, with advice to turn the guard off
        raise LmprepError(
            f"cannot read {path} ({type(error).__name__}): it is damaged, or holds objects other "
            f"than tensors and lists, which could run code. Save it as {_PT_SHAPES}"
        ) from None


def _integers(value: Any, where: str, dimensions: tuple[int, ...]) -> np.ndarray:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError):
        array = np.asarray(None)
    if array.ndim not in dimensions or (array.size and array.dtype.kind not in "iu"):
        found = type(value).__name__
        if array.ndim:
            found = f"{array.ndim}-D {found} of {array.dtype}"
        raise LmprepError(f"{where} is a {found}; a shard must be {_PT_SHAPES}")
    return array


def pt_rows(path: Path) -> Iterator[Rows]:
    stored = _load_pt(path)
    if isinstance(stored, list | tuple) and not (stored and type(stored[0]) is int):
        samples = [_integers(s, f"row {row} of {path}", (1,)) for row, s in enumerate(stored)]
        for first in range(0, len(samples), 1024):
            some = samples[first : first + 1024]
            ids = np.concatenate(some, dtype=np.int64, casting="unsafe")
            yield Rows(ids, np.array([len(sample) for sample in some]))
        return
    table = np.atleast_2d(_integers(stored, str(path), (1, 2)))
    at_once = max(1, CHUNK_TOKENS // max(1, table.shape[1]))
    for first in range(0, len(table), at_once):
        rows = table[first : first + at_once]
        yield Rows(rows.ravel(), np.full(len(rows), table.shape[1]))


def _token_column(path: Path, schema: pa.Schema, column: str | None) -> str:
    lists = [
        field.name
        for field in schema
        if isinstance(field.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
        and pa.types.is_integer(field.type.value_type)
    ]
    if not lists:
        raise LmprepError(
            f"{path} has no column of integer lists (it has {', '.join(schema.names)}); "
            "for text, use `lmprep ingest`"
        )
    if column is not None and column not in lists:
        raise LmprepError(f"{path} has no integer lists in {column!r}; {suggest(column, lists)}")
    likely = [column] if column else [name for name in lists if name in _USUAL_COLUMNS] or lists
    if len(likely) > 1:
        raise LmprepError(f"{path} has the lists {', '.join(lists)}; choose one with --column")
    return str(likely[0])


def parquet_rows(path: Path, column: str | None) -> Iterator[Rows]:
    try:
        with pq.ParquetFile(path, pre_buffer=False, page_checksum_verification=True) as file:
            name = _token_column(path, file.schema_arrow, column)
            first = 0
            for batch in file.iter_batches(1024, columns=[name]):
                lists = batch.column(0)
                ids, lengths = lists.flatten(), lists.value_lengths().fill_null(0).to_numpy()
                if ids.null_count:
                    place = ids.is_null().index(True).as_py()
                    row = first + int(lengths.cumsum().searchsorted(place, "right"))
                    raise LmprepError(f"row {row} of {path} has a null among its ids; correct it")
                yield Rows(ids.to_numpy(), lengths.astype(np.int64), lists.null_count)
                first += len(lists)
    except (pa.ArrowException, OSError) as error:
        raise LmprepError(f"cannot read {path} ({error}); restore or remake it") from None


def count_rows(counts: Counter[str], lengths: np.ndarray, nulls: int = 0) -> None:
    kept = int(np.count_nonzero(lengths))
    counts.update(kept=kept, null=nulls, empty=len(lengths) - kept - nulls)
