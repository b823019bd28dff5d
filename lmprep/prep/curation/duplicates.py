"""Find later copies of documents, in memory that does not grow with the corpus.

Documents are numbered in arrival order. A task per part writes its keys to disk, sorted. A task
per range of keys then gathers that range from every part, and lists the documents that share a key
with an earlier one. An exact key is a 128-bit hash of the text. Near keys are the bands of a
MinHash signature, and a pair that shares one is a match only if the whole signatures agree.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import xxhash

from lmprep.prep.corpus import WORK_FOLDER, Part, read_part
from lmprep.prep.texts import each_text
from lmprep.storage.files import hash_json, staged
from lmprep.workers import Runner

SHINGLE_WORDS = 5
BANDS = 20  # of 6 values: texts whose shingles overlap by 0.8 share a band 99.8% of the time
SIMILARITY = 0.7
KEYS_PER_TASK = 2_000_000
_PAIRS_AT_ONCE = 200_000


def _save(path: Path, array: np.ndarray) -> None:
    with staged(path) as aside, aside.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(array))
        file.write(array.data)  # np.save would hide a full disk's error number


def _load(path: Path) -> np.ndarray:
    array: np.ndarray = np.load(path, mmap_mode="r")
    return array


def _between(sorted_values: np.ndarray, low: int, high: int) -> slice:
    """Where the values from `low` up to `high` are. `high` may be 2**64."""
    start = np.searchsorted(sorted_values, sorted_values.dtype.type(low))
    stop = np.searchsorted(sorted_values, sorted_values.dtype.type(high - 1), "right")
    return slice(int(start), int(stop))


def _copies(table: np.ndarray) -> np.ndarray:
    """The documents whose hash has come before. `table`: [high half, low half, document]."""
    frame = pl.DataFrame(dict(zip(["high", "low", "document"], table, strict=True)))
    shared = frame.filter(pl.col("high").is_duplicated())  # quick, and leaves few
    later = shared.filter(~pl.struct("high", "low").is_first_distinct())
    return later["document"].cast(pl.Int64).to_numpy()


def _candidates(table: np.ndarray) -> np.ndarray:
    """[document, first, previous] of those that share a band. `table`: [band, document]."""
    frame = pl.DataFrame({"band": table[0], "document": table[1].astype(np.int64)})
    shared = frame.filter(pl.col("band").is_duplicated()).sort("band", maintain_order=True)
    document, is_first = pl.col("document"), pl.col("band").is_first_distinct()
    first = pl.when(is_first).then(document).forward_fill()
    later = shared.with_columns(first=first, previous=document.shift()).filter(~is_first)
    return later.drop("band").to_numpy().T


def _by_key(table: np.ndarray) -> np.ndarray:
    return table.take(table[0].argsort(stable=True), axis=1)


def _sign(texts: pa.Array) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """By text: its band keys, a byte of each signature value, and whether it has shingles."""
    from lmprep.prep.curation.ngrams import minhashes, ngram_hashes  # loads numba

    hashes, starts = ngram_hashes(texts, SHINGLE_WORDS, short_too=False)
    values = minhashes(hashes, starts)
    keys = np.tile(np.arange(1, BANDS + 1, dtype=np.uint64), (len(texts), 1))
    for column in values.reshape(len(texts), BANDS, -1).transpose(2, 0, 1):
        keys = ((keys ^ (keys >> np.uint64(29))) + column) * np.uint64(0xBF58476D1CE4E5B9)
    return keys, values.astype(np.uint8), np.diff(starts) > 0


@dataclass(frozen=True)
class _KeyTask:
    folder: Path
    part: Part
    keys: Path  # the stem of the files to write
    near: bool

    def run(self) -> None:
        if self.keys.with_suffix(".bands" if self.near else ".exact").exists():
            return
        digests, signed = bytearray(), []
        for batch in read_part(self.folder, self.part, ["text"]):
            digests += b"".join(map(xxhash.xxh3_128_digest, each_text(batch["text"])))
            if self.near:
                signed.append(_sign(batch["text"]))
        numbers = np.arange(self.part.documents, dtype=np.uint64)
        table = np.vstack([np.frombuffer(digests, np.uint64).reshape(-1, 2).T, numbers])
        # Settling a part's own repeats here keeps a much-copied text from flooding one range.
        repeated = _copies(table)
        _save(self.keys.with_suffix(".repeats"), repeated)
        _save(self.keys.with_suffix(".exact"), _by_key(np.delete(table, repeated, axis=1)))
        if self.near:
            bands, signatures, wanted = map(np.concatenate, zip(*signed, strict=True))
            wanted[repeated] = False
            bands = np.vstack([bands[wanted].ravel(), numbers[wanted].repeat(BANDS)])
            _save(self.keys.with_suffix(".signatures"), signatures)
            _save(self.keys.with_suffix(".bands"), _by_key(bands))


@dataclass(frozen=True)
class _MatchTask:
    keys: list[Path]  # by part
    firsts: np.ndarray  # by part: the number of its first document
    near: bool
    key_range: tuple[int, int]
    out: Path

    def run(self) -> None:
        if self.out.exists():
            return
        table = np.hstack(list(self._gather()))
        _save(self.out, np.unique(self._near_copies(table) if self.near else _copies(table)))

    def _near_copies(self, table: np.ndarray) -> np.ndarray:
        later, first, previous = _candidates(table)
        alike = self._alike(first, later)
        again = ~alike & (first != previous)
        alike[again] = self._alike(previous[again], later[again])
        return later[alike]

    def _gather(self) -> Iterator[np.ndarray]:
        for keys, first in zip(self.keys, self.firsts, strict=True):
            table = _load(keys.with_suffix(".bands" if self.near else ".exact"))
            table = np.array(table[:, _between(table[0], *self.key_range)])
            table[-1] += np.uint64(first)
            yield table

    def _alike(self, earlier: np.ndarray, later: np.ndarray) -> np.ndarray:
        alike = earlier != later
        for start in range(0, len(later), _PAIRS_AT_ONCE):
            some = slice(start, start + _PAIRS_AT_ONCE)
            agree = self._signatures(earlier[some]) == self._signatures(later[some])
            alike[some] &= agree.sum(axis=1) >= SIMILARITY * agree.shape[1]
        return alike

    def _signatures(self, numbers: np.ndarray) -> np.ndarray:
        wanted, places = np.unique(numbers, return_inverse=True)
        cuts = pairwise([*np.searchsorted(wanted, self.firsts), len(wanted)])
        found = [
            _load(keys.with_suffix(".signatures"))[wanted[start:stop] - first]
            for keys, first, (start, stop) in zip(self.keys, self.firsts, cuts, strict=True)
            if start < stop
        ]
        return np.concatenate(found)[places]


def _group_drops(
    keys: list[Path], bounds: list[int], exact: list[Path], near: list[Path]
) -> dict[str, np.ndarray]:
    """By reason, the positions to drop in the group whose parts start and end at `bounds`."""

    def within(lists: list[Path]) -> list[np.ndarray]:
        loaded = map(_load, lists)
        return [np.array(each[_between(each, bounds[0], bounds[-1])]) for each in loaded]

    none = [np.empty(0, np.int64)]
    repeats = [_load(k.with_suffix(".repeats")) + at for k, at in zip(keys, bounds, strict=False)]
    copies = np.unique(np.concatenate(none + repeats + within(exact)))
    near_copies = np.setdiff1d(np.concatenate(none + within(near)), copies)
    return {"duplicate": copies - bounds[0], "near_duplicate": near_copies - bounds[0]}


def _matchings(keys: list[Path], bounds: np.ndarray, folder: Path, near: bool) -> list[_MatchTask]:
    count = -(-int(bounds[-1]) * (BANDS if near else 1) // KEYS_PER_TASK)
    ranges = [(n * 2**64 // count, (n + 1) * 2**64 // count) for n in range(count)]
    name = "near" if near else "exact"
    return [
        _MatchTask(keys, bounds[:-1], near, key_range, folder / f"{name}-{number}-of-{count}")
        for number, key_range in enumerate(ranges)
    ]


def find_duplicates(
    out: Path, stored: list[Part], new: list[list[Part]], runner: Runner, *, near: bool
) -> tuple[str, list[Callable[[], dict[str, np.ndarray]]]]:
    """A key for the whole outcome, and for each new group a task's way to get its drops.

    `stored` parts lie in `out` and lose nothing; `new` ones lie in its work folder.
    """
    work = out / WORK_FOLDER
    placed = [(out, part) for part in stored] + [(work, part) for group in new for part in group]
    keys = [work / "keys" / part.file.hash for _, part in placed]
    bounds = np.cumsum([0, *(part.documents for _, part in placed)])
    outcome = hash_json([near, [key.name for key in keys]])

    keyings = [_KeyTask(*where, key, near) for where, key in zip(placed, keys, strict=True)]
    runner.map_with_progress(_KeyTask.run, keyings, "hashing", lambda task: task.part.text_bytes)

    exact = _matchings(keys, bounds, work / outcome, near=False)
    similar = _matchings(keys, bounds, work / outcome, near=True) if near else []
    runner.map_with_progress(_MatchTask.run, exact + similar, "matching", lambda _: 1, "ranges")

    lists = [task.out for task in exact], [task.out for task in similar]
    cuts = pairwise(np.cumsum([len(stored), *map(len, new)]).tolist())
    return outcome, [
        partial(_group_drops, keys[start:stop], bounds[start : stop + 1].tolist(), *lists)
        for start, stop in cuts
    ]
