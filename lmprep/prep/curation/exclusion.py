"""`--exclude`: find the documents that quote an evaluation set. The corpus keeps the set."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lmprep.errors import LmprepError
from lmprep.prep.cleaning import Cleaner, DropRule
from lmprep.prep.corpus import ReadSettings
from lmprep.prep.curation.ngrams import PhraseSet, ngram_hashes
from lmprep.prep.inputs.archives import unpacked
from lmprep.prep.readers.base import FileSection, InputFile
from lmprep.prep.readers.fields import STRING_END
from lmprep.progress import warn
from lmprep.storage.manifests import FileRecord, write_blocks

NGRAM_WORDS = 13
SHORTEST_QUOTE_WORDS = 8
SET_NAME = "excluded.ngrams"  # in the work folder


class Phrases(NamedTuple):
    """Each one's hash, the row of the record that it is from, and its number of words."""

    hashes: np.ndarray
    rows: np.ndarray
    words: np.ndarray

    def quotable_rows(self) -> set[int]:
        """The other records are found only where one of their strings is a whole document."""
        return set(self.rows[self.words >= SHORTEST_QUOTE_WORDS].tolist())


def _ngrams(texts: pa.Array, rows: np.ndarray, *, only_whole: bool = False) -> Phrases:
    hashes, starts = ngram_hashes(texts, NGRAM_WORDS, short_too=True)
    counts, words = np.diff(starts), np.diff(ngram_hashes(texts, 0, short_too=False)[1])
    kept = (counts == 1).repeat(counts) if only_whole else slice(None)
    words = np.minimum(words, NGRAM_WORDS)
    return Phrases(hashes[kept], rows.repeat(counts)[kept], words.repeat(counts)[kept])


def _batch_phrases(file: InputFile, settings: ReadSettings) -> Iterator[Phrases]:
    records = 0
    for member in unpacked(file, []):
        are_records = member.format != "text"
        for batch in Cleaner([FileSection(member)], settings, skip_faults=False).batches():
            rows = batch["row"].to_numpy()
            strings = pc.split_pattern(batch["text"], STRING_END if are_records else "\n")
            yield _ngrams(strings.flatten(), rows[pc.list_parent_indices(strings)])
            yield _ngrams(batch["text"], rows, only_whole=are_records)
            records += len(batch)
    if not records:
        raise LmprepError(f"{file.location.shown} holds no text; check the path")


def file_phrases(file: InputFile, settings: ReadSettings) -> Phrases:
    """The n-grams of each string by itself; of a short string or record, all its words."""
    return Phrases(*map(np.concatenate, zip(*_batch_phrases(file, settings), strict=True)))


def _hashes(file: InputFile, encoding: str | None) -> np.ndarray:
    found = file_phrases(file, ReadSettings(encoding=encoding))
    records = len(np.unique(found.rows))
    if short := records - len(found.quotable_rows()):
        warn(
            f"{short:,} of {records:,} records in {file.location.shown} have under "
            f"{SHORTEST_QUOTE_WORDS} words; they exclude only documents of just those words"
        )
    return found.hashes


def save_exclusions(
    files: list[InputFile], encoding: str | None, earlier: Path | None, work: Path
) -> FileRecord:
    """Put the phrases of `files`, and those of an `earlier` set, where the workers find them."""
    found = [_hashes(file, encoding) for file in files]
    found += [np.fromfile(earlier, np.uint64)] if earlier else []
    phrases = np.unique(np.concatenate(found))
    if not len(phrases):
        raise LmprepError(f"--exclude {files[0].location.shown} holds no words; check the path")
    return write_blocks(work, SET_NAME, [phrases.tobytes()])


@functools.lru_cache(maxsize=1)
def load_exclusions(work: Path, hash: str) -> DropRule:
    """The rule that drops what quotes the saved set. Its `hash` tells cached sets apart."""
    phrases = PhraseSet(np.fromfile(work / SET_NAME, np.uint64))

    def quoting(batch: pa.RecordBatch) -> np.ndarray:
        quotes = phrases.quotes(batch["text"], SHORTEST_QUOTE_WORDS, NGRAM_WORDS)
        return np.bincount(quotes[:, 0], minlength=len(batch)) > 0

    return quoting
