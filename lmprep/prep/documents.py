"""The documents of a corpus in arrival order, and those that were dropped, for `cat`."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, NotRequired, TypedDict, cast

import numpy as np
import pyarrow as pa

from lmprep.errors import LmprepError, suggest
from lmprep.prep.corpus import SPLITS, CorpusManifest, Group, Split, read_part
from lmprep.prep.drops import read_list
from lmprep.prep.field_types import as_json
from lmprep.progress import note
from lmprep.storage.files import StrPath

_ROW_BITS = 40
_FEW_ROWS = 64


class CorpusDocument(TypedDict):
    source: str
    split: Split
    file: str
    row: int
    text: str
    fields: NotRequired[dict[str, Any]]  # kept fields and scores, if its source has any


class DroppedDocument(TypedDict):
    source: str
    file: str
    row: int
    reason: str


def _split_batches(folder: Path, group: Group, split: str) -> Iterator[pa.RecordBatch]:
    for part in (part for part in group.parts if part.split == split):
        for batch in read_part(folder, part):
            yield batch.append_column("split", pa.repeat(split, len(batch)))


def _arrival_keys(inputs: dict[str, int], batches: Sequence[pa.RecordBatch]) -> list[np.ndarray]:
    """A rising number for each document. A member comes where its archive does, and by name."""

    def place(file: str) -> tuple[int, str]:
        holders = (name for name in inputs if file.startswith(f"{name}/"))
        return inputs.get(file if file in inputs else next(holders, ""), len(inputs)), file

    files = [batch["file"].dictionary_encode() for batch in batches]
    names = sorted({name for each in files for name in each.dictionary.to_pylist()}, key=place)
    ranks = {name: rank for rank, name in enumerate(names)}
    keys = []
    for each, batch in zip(files, batches, strict=True):
        rank = np.array([ranks[name] for name in each.dictionary.to_pylist()])[each.indices]
        keys.append(np.maximum.accumulate((rank << _ROW_BITS) + batch["row"].to_numpy()))
    return keys


def _interleaved(batches: list[pa.RecordBatch], keys: list[np.ndarray]) -> pa.RecordBatch:
    """Two batches as one, in the order of their keys."""
    if len(keys[1]) > _FEW_ROWS:
        return pa.concat_batches(batches).take(np.argsort(np.concatenate(keys), stable=True))
    edges = pairwise([0, *np.searchsorted(keys[0], keys[1], side="right"), len(keys[0])])
    pieces = [(batches[0][a:b], batches[1][n : n + 1]) for n, (a, b) in enumerate(edges)]
    return pa.concat_batches(list(chain.from_iterable(pieces)))  # copies the text once, not twice


def group_batches(
    folder: Path, group: Group, splits: Sequence[str] = SPLITS
) -> Iterator[pa.RecordBatch]:
    """A group's documents as they arrived, with the further column `split`."""
    inputs = {each.file: number for number, each in enumerate(group.inputs)}
    streams = [_split_batches(folder, group, split) for split in splits]
    heads = {stream: head for stream in streams if (head := next(stream, None))}
    while len(heads) > 1:
        keys = _arrival_keys(inputs, list(heads.values()))
        last = min(key[-1] for key in keys)
        keys = [key[key <= last] for key in keys]
        due = [head.slice(0, len(key)) for head, key in zip(heads.values(), keys, strict=True)]
        yield _interleaved(due, keys)
        rests = zip(heads.items(), map(len, due), strict=True)
        heads = {s: rest for (s, head), n in rests if (rest := head.slice(n) or next(s, None))}
    for stream, head in heads.items():
        yield head
        yield from stream


def _manifest(folder: StrPath, source: str | None) -> CorpusManifest:
    manifest = CorpusManifest.read(Path(folder))
    if source is not None and source not in manifest.sources:
        raise LmprepError(f"{folder} has no source {source!r}; {suggest(source, manifest.sources)}")
    return manifest


def _selector(
    where: str | None, manifest: CorpusManifest | None
) -> Callable[[pa.RecordBatch, str], pa.RecordBatch]:
    """Takes the rows of a source's batch that meet `where`. With no corpus, they are drops."""
    if where is None:
        return lambda batch, source: batch
    from lmprep.prep.curation.columns import Columns, column_names  # loads polars
    from lmprep.prep.curation.expressions import Expression

    condition, of_drops = Expression.parse(where, "--where"), DroppedDocument.__annotations__
    condition.check_names(column_names(manifest.sources.values()) if manifest else of_drops)
    return lambda batch, source: batch.filter(
        Columns(batch, {"source": source}).test(condition).passed
    )


def iter_documents(
    folder: StrPath, source: str | None = None, split: str | None = None, where: str | None = None
) -> Iterator[CorpusDocument]:
    if split not in (None, *SPLITS):
        raise LmprepError(f"unknown split {split!r}; {suggest(str(split), SPLITS)}")
    manifest = _manifest(folder, source)
    select = _selector(where, manifest)
    for group in (group for group in manifest.groups if source in (None, group.source)):
        fields = manifest.sources[group.source].columns
        for batch in group_batches(Path(folder), group, [split] if split else SPLITS):
            chosen = select(batch, group.source).select(["split", "file", "row", "text", *fields])
            for document in chosen.to_pylist():
                if fields:
                    document["fields"] = {name: as_json(document.pop(name)) for name in fields}
                yield cast(CorpusDocument, {"source": group.source} | document)


def iter_dropped(
    folder: StrPath, source: str | None = None, where: str | None = None
) -> Iterator[DroppedDocument]:
    """What `ingest` dropped; or, for a curated corpus, what every `curate` since then did."""
    manifest = _manifest(folder, source)
    select, listed = _selector(where, None), 0
    for group in manifest.groups:
        for batch in read_list(Path(folder), group.dropped):
            listed += len(batch)
            found = select(batch, group.source).to_pylist()
            yield from (each for each in found if source in (None, each["source"]))
    total = sum(sum(counts["dropped"].values()) for counts in manifest.counts().values())
    if total > listed:
        why = "its corpus lists them" if manifest.curation else "an earlier lmprep kept no list"
        note(f"`lmprep ingest` dropped {total - listed:,} more records; {why}")
