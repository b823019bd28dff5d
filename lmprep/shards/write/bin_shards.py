"""Write documents as a numbered series of shards: `.bin`, `.idx`, `.origins` and any masks."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from pathlib import Path

import numpy as np

from lmprep.shards.formats.megatron import index_blocks
from lmprep.shards.formats.origins import Origins
from lmprep.shards.identity import extend_digest, format_digest
from lmprep.shards.manifest import SourceSegment, TokenFile
from lmprep.shards.masks import MASKS_SUFFIX, Masks
from lmprep.storage.manifests import write_blocks
from lmprep.storage.records import Record

MAX_SHARD_DOCUMENTS = 2_000_000  # a shard's index and origins are held until it is whole


@dataclass(frozen=True)
class EncodedDocuments:
    """Whole documents, back to back."""

    ids: np.ndarray
    lengths: np.ndarray
    origins: Origins
    trained: np.ndarray | None = None  # for conversations, a bool for each id

    def split(self, count: int) -> tuple["EncodedDocuments", "EncodedDocuments"]:
        tokens = self.lengths[:count].sum()
        return (
            self._part(slice(count), slice(tokens)),
            self._part(slice(count, None), slice(tokens, None)),
        )

    def _part(self, documents: slice, tokens: slice) -> "EncodedDocuments":
        trained = None if self.trained is None else self.trained[tokens]
        return EncodedDocuments(
            self.ids[tokens], self.lengths[documents], self.origins[documents], trained
        )


class BinShard(Record):
    file: TokenFile
    segment: SourceSegment


def _by_shard(
    batches: Iterable[EncodedDocuments], shard_tokens: int
) -> Iterator[tuple[int, EncodedDocuments]]:
    """The batches, cut where a shard ends, each with the number of its shard."""
    number = tokens = documents = 0
    for rest in batches:
        while len(rest.lengths):
            fitting = int(rest.lengths.cumsum().searchsorted(shard_tokens - tokens, "right"))
            # A document over the limit gets a shard to itself.
            if count := min(max(fitting, not documents), MAX_SHARD_DOCUMENTS - documents):
                taken, rest = rest.split(count)
                yield number, taken
                tokens, documents = tokens + len(taken.ids), documents + count
            else:
                number, tokens, documents = number + 1, 0, 0


def _write_shard(
    folder: Path, name: str, batches: Iterator[EncodedDocuments], dtype: str, made_from: str | None
) -> BinShard:
    lengths, origins, masks, digest = [], [], [], 0

    def ids() -> Iterator[memoryview]:
        nonlocal digest
        start = 0
        for batch in batches:
            assert batch.ids.dtype == dtype
            lengths.append(batch.lengths)
            origins.append(batch.origins)
            if batch.trained is not None:
                masks.append((start, Masks.of(batch.trained)))
            start += len(batch.ids)
            digest = extend_digest(digest, batch.ids, batch.lengths)
            yield batch.ids.data

    file = write_blocks(folder, f"{name}.bin", ids())
    all_lengths = np.concatenate(lengths)
    segment = SourceSegment(
        tokens=int(all_lengths.sum()),
        digest=format_digest(digest),
        documents=len(all_lengths),
        index=write_blocks(folder, f"{name}.idx", index_blocks(all_lengths, dtype)),
        origins=write_blocks(folder, f"{name}.origins", Origins.join(origins).blocks()),
        made_from=made_from,
    )
    if masks:
        content = Masks.joined(masks).stored()
        segment = segment.changed(masks=write_blocks(folder, name + MASKS_SUFFIX, [content]))
    return BinShard(
        file=TokenFile(**file.plain(), dtype=dtype, tokens=segment.tokens), segment=segment
    )


def write_shards(
    folder: Path,
    stem: str,
    batches: Iterable[EncodedDocuments],
    dtype: str,
    shard_tokens: int,
    made_from: str | None = None,
) -> list[BinShard]:
    """Write STEM-00000.bin and so on. The bytes do not depend on where batches end."""
    return [
        _write_shard(folder, f"{stem}-{number:05}", (batch for _, batch in its), dtype, made_from)
        for number, its in groupby(_by_shard(batches, shard_tokens), itemgetter(0))
    ]
