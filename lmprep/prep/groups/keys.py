"""Which documents of some parts also occur in others, white space at their ends aside.

A document's key is a 64-bit hash. A part's keys wait in the work folder, where its writer leaves
them, so that new text is not read a second time.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from lmprep.prep.corpus import WORK_FOLDER, Part, read_part
from lmprep.prep.texts import text_hashes
from lmprep.storage.files import write_receipt
from lmprep.workers import Runner

KEYS_AT_ONCE = 1 << 23
_FILTER_BITS = 8  # more than it takes to number the keys, so that 1 in 256 others passes


def text_keys(texts: pa.Array) -> np.ndarray:
    return text_hashes(pc.utf8_trim_whitespace(texts))


def _path(folder: Path, part: Part) -> Path:
    return folder / WORK_FOLDER / "keys" / f"{part.file.hash}.trimmed"


def save_keys(folder: Path, part: Part, keys: Sequence[np.ndarray]) -> None:
    """With a checksum in place of a wait for the disk."""
    content = np.concatenate(keys).tobytes()
    write_receipt(_path(folder, part), xxhash.xxh3_64_digest(content) + content)


def _are_saved(folder: Path, part: Part) -> bool:
    path = _path(folder, part)
    saved = path.read_bytes() if path.exists() else b""
    return saved[:8] == xxhash.xxh3_64_digest(saved[8:])


def _make_keys(folder: Path, part: Part) -> None:
    save_keys(folder, part, [text_keys(b["text"]) for b in read_part(folder, part, ["text"])])


def _load(folder: Path, part: Part) -> np.ndarray:
    return np.fromfile(_path(folder, part), np.uint64, offset=8)


def _sorted_keys(folder: Path, parts: Sequence[Part]) -> Iterator[np.ndarray]:
    """The keys of `parts`, about `KEYS_AT_ONCE` at a time."""
    some: list[np.ndarray] = []
    count = 0
    for number, part in enumerate(parts, 1):
        some.append(_load(folder, part))
        count += part.documents
        if count >= KEYS_AT_ONCE or number == len(parts):
            yield np.sort(np.concatenate(some))
            some, count = [], 0


def find_copies(
    folder: Path, parts: Sequence[Part], among: Sequence[Part], runner: Runner
) -> dict[str, np.ndarray]:
    """By the path of each of `parts` that shares a text with `among`: a packed bit a document."""
    if not parts or not among:
        return {}
    if lacking := [part for part in (*parts, *among) if not _are_saved(folder, part)]:
        make = partial(_make_keys, folder)
        runner.map_with_progress(make, lacking, "checking splits", lambda part: part.text_bytes)
    copies: dict[str, np.ndarray] = {}
    for known in _sorted_keys(folder, among):
        bits = min(len(known).bit_length() + _FILTER_BITS, 26)
        maybe = np.zeros(1 << bits, bool)  # spares most keys the binary search
        maybe[known >> (64 - bits)] = True
        for part in parts:
            keys = _load(folder, part)
            found = maybe[keys >> (64 - bits)]
            nearest = np.searchsorted(known, keys[found]).clip(max=len(known) - 1)
            found[found] = known[nearest] == keys[found]
            if found.any():
                copies[part.file.path] = np.packbits(found) | copies.get(part.file.path, 0)
    return copies
