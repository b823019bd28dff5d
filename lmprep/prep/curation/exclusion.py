"""`--exclude`: find the documents that share a long n-gram with an evaluation set."""

import functools
from pathlib import Path

import numpy as np
import pyarrow as pa

from lmprep.errors import LmprepError
from lmprep.prep.cleaning import Cleaner, DropRule
from lmprep.prep.corpus import ReadSettings
from lmprep.prep.curation.ngrams import ngram_hashes
from lmprep.prep.readers.base import FileSection, InputFile
from lmprep.progress import warn
from lmprep.storage.files import new_hash, write_atomic

NGRAM_WORDS = 13
_FILTER_SHIFT = np.uint64(64 - 24)


def save_exclusions(files: list[InputFile], encoding: str | None, work: Path) -> str:
    """Store the n-grams of all the strings in each record, for the workers. Returns their hash."""
    settings = ReadSettings(encoding=encoding)
    found = [np.empty(0, np.uint64)]
    for file in files:
        records = long_enough = 0
        for batch in Cleaner([FileSection(file)], settings, skip_faults=False).batches():
            found.append(ngram_hashes(batch["text"], NGRAM_WORDS, short_too=True)[0])
            records += len(batch)
            _, starts = ngram_hashes(batch["text"], NGRAM_WORDS, short_too=False)
            long_enough += int(np.count_nonzero(np.diff(starts)))
        if long_enough < records:
            warn(
                f"{records - long_enough:,} of {records:,} records in {file.location.shown} have "
                f"under {NGRAM_WORDS} words; they exclude only documents of just those words"
            )
    content = np.unique(np.concatenate(found)).tobytes()
    if not content:
        raise LmprepError(f"--exclude {files[0].location.shown} holds no words; check the path")
    digest = new_hash()
    digest.update(content)
    write_atomic(work / f"exclude-{digest.hexdigest()}", content)
    return digest.hexdigest()


@functools.lru_cache(maxsize=1)
def load_exclusions(work: Path, hash: str) -> DropRule:
    """The rule that drops what overlaps the stored n-grams."""
    known = np.fromfile(work / f"exclude-{hash}", np.uint64)
    maybe = np.zeros(1 << 24, bool)  # spares most n-grams the binary search
    maybe[known >> _FILTER_SHIFT] = True

    def is_excluded(batch: pa.RecordBatch) -> np.ndarray:
        hashes, starts = ngram_hashes(batch["text"], NGRAM_WORDS, short_too=True)
        suspects = np.flatnonzero(maybe[hashes >> _FILTER_SHIFT])
        nearest = np.searchsorted(known, hashes[suspects]).clip(max=len(known) - 1)
        shared = suspects[known[nearest] == hashes[suspects]]
        excluded = np.zeros(len(batch), bool)
        excluded[np.searchsorted(starts, shared, "right") - 1] = True
        return excluded

    return is_excluded
