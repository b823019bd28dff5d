"""Formats that hold lists of ids, `.pt` and Parquet. Each list becomes a document."""

import re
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
from lmprep.shards.interchange.companions import masks_error

_USUAL_COLUMNS = ("tokenized", "input_ids")
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
_MASK_COLUMN = re.compile(r"(labels|loss_weights?|(?<!special_tokens_)masks?)$")
_PADDING_COLUMN = "attention_mask"
_PT_SHAPES = "a 2-D integer tensor, a 1-D one, or a list of integer sequences"


class Rows(NamedTuple):
    """Consecutive rows of a file, with their ids as stored. A null row has length 0."""

    ids: np.ndarray
    lengths: np.ndarray
    nulls: int = 0
    padding: int = 0  # the ids that were left out, as the file marks them as padding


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
        if isinstance(field.type, _LISTS) and pa.types.is_integer(field.type.value_type)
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


def _mask_columns(schema: pa.Schema, tokens: str) -> list[str]:
    """The masks and labels of the column `tokens`: `chosen_input_ids` has `chosen_labels`."""
    lists = [field.name for field in schema if isinstance(field.type, _LISTS)]
    prefixes = {name.removesuffix("input_ids") for name in lists if name.endswith("input_ids")}
    own = tokens.removesuffix("input_ids") if tokens.endswith("input_ids") else ""
    return [
        name
        for name in lists
        if name != tokens
        and _MASK_COLUMN.search(name)
        and max(filter(name.startswith, prefixes | {""}), key=len) in (own, "")
    ]


def _values(lists: pa.Array, path: Path, first: int) -> tuple[np.ndarray, np.ndarray]:
    """The values of consecutive rows, from row `first` on, and the length of each."""
    values, lengths = lists.flatten(), lists.value_lengths().fill_null(0).to_numpy()
    if values.null_count:
        place = values.is_null().index(True).as_py()
        row = first + int(lengths.cumsum().searchsorted(place, "right"))
        raise LmprepError(f"row {row} of {path} has a null in a list; correct it")
    return values.to_numpy(zero_copy_only=False), lengths.astype(np.int64)


def _unpadded(batch: pa.RecordBatch, tokens: str, path: Path, first: int) -> Rows:
    """The rows without padding. Any other column of `batch` must ask for every token."""
    ids, lengths = _values(batch[tokens], path, first)
    rows, kept = np.repeat(np.arange(len(lengths)), lengths), np.ones(len(ids), bool)
    others = [name for name in batch.schema.names if name != tokens]
    for name in sorted(others, key=lambda name: not name.endswith(_PADDING_COLUMN)):
        values, its_lengths = _values(batch[name], path, first)
        if not np.array_equal(lengths, its_lengths):
            unequal = f"{name!r} and {tokens!r} in {path} differ in length"
            if name.endswith(_PADDING_COLUMN):
                raise LmprepError(f"{unequal}; correct or remove that column")
            raise masks_error(unequal)
        if name.endswith(_PADDING_COLUMN):
            kept &= values != 0
            continue
        differs = kept & (values != (ids if name.endswith("labels") else 1))
        if differs.any():
            row = first + rows[differs.argmax()]
            raise masks_error(f"{name!r} in row {row} of {path} masks or changes some targets")
    lengths = np.bincount(rows[kept], minlength=len(lengths))
    return Rows(ids[kept], lengths, batch[tokens].null_count, len(ids) - int(kept.sum()))


def parquet_rows(path: Path, column: str | None, ignore_masks: bool) -> Iterator[Rows]:
    try:
        with pq.ParquetFile(path, pre_buffer=False, page_checksum_verification=True) as file:
            tokens = _token_column(path, file.schema_arrow, column)
            masks = _mask_columns(file.schema_arrow, tokens)
            masks = [name for name in masks if name.endswith(_PADDING_COLUMN) or not ignore_masks]
            first = 0
            for batch in file.iter_batches(1024, columns=[tokens, *masks]):
                if masks:
                    yield _unpadded(batch, tokens, path, first)
                else:
                    yield Rows(*_values(batch[tokens], path, first), batch[tokens].null_count)
                first += len(batch)
    except (pa.ArrowException, OSError) as error:
        raise LmprepError(f"cannot read {path} ({error}); restore or remake it") from None


def count_rows(counts: Counter[str], lengths: np.ndarray, nulls: int = 0) -> None:
    kept = int(np.count_nonzero(lengths))
    counts.update(kept=kept, null=nulls, empty=len(lengths) - kept - nulls)
