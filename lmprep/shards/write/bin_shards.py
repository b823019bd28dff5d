"""Write documents as a numbered series of shards: `.bin`, `.idx` and `.origins`."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lmprep.shards.formats.megatron import index_blocks
from lmprep.shards.formats.origins import Origins
from lmprep.shards.identity import extend_digest, format_digest
from lmprep.shards.manifest import SourceSegment, TokenFile
from lmprep.storage.manifests import write_blocks
from lmprep.storage.records import Record

DEFAULT_SHARD_TOKENS = 2_000_000_000
MAX_SHARD_DOCUMENTS = 2_000_000  # a shard's index and origins are held until it is whole


@dataclass(frozen=True)
class EncodedDocuments:
    """Whole documents, back to back."""

    ids: np.ndarray
    lengths: np.ndarray
    origins: Origins

    def split(self, count: int) -> tuple["EncodedDocuments", "EncodedDocuments"]:
        tokens = self.lengths[:count].sum()
        return (
            EncodedDocuments(self.ids[:tokens], self.lengths[:count], self.origins[:count]),
            EncodedDocuments(self.ids[tokens:], self.lengths[count:], self.origins[count:]),
        )


class BinShard(Record):
    file: TokenFile
    segment: SourceSegment


class _Series:
    """Hands out documents a shard at a time. `_next` is None when there are no more."""

    def __init__(self, batches: Iterable[EncodedDocuments], shard_tokens: int) -> None:
        self._batches = (batch for batch in batches if len(batch.lengths))
        self._next = next(self._batches, None)
        self._shard_tokens = shard_tokens

    def __bool__(self) -> bool:
        return self._next is not None

    def one_shard(self) -> Iterator[EncodedDocuments]:
        tokens = documents = 0
        while self._next is not None:
            ends = self._next.lengths.cumsum()
            fitting = int(ends.searchsorted(self._shard_tokens - tokens, "right"))
            # A document over the limit gets a shard to itself.
            count = min(max(fitting, not documents), MAX_SHARD_DOCUMENTS - documents)
            if not count:
                return
            taken, rest = self._next.split(count)
            yield taken
            tokens, documents = tokens + len(taken.ids), documents + count
            self._next = rest if len(rest.lengths) else next(self._batches, None)


def _write_shard(
    folder: Path, name: str, batches: Iterator[EncodedDocuments], dtype: str, made_from: str | None
) -> BinShard:
    lengths, origins, digest = [], [], 0

    def ids() -> Iterator[memoryview]:
        nonlocal digest
        for batch in batches:
            assert batch.ids.dtype == dtype
            lengths.append(batch.lengths)
            origins.append(batch.origins)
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
    series = _Series(batches, shard_tokens)
    shards: list[BinShard] = []
    while series:
        name = f"{stem}-{len(shards):05}"
        shards.append(_write_shard(folder, name, series.one_shard(), dtype, made_from))
    return shards
