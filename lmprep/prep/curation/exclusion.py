"""`--exclude`: find the documents that quote an evaluation set. The corpus keeps the set."""

import functools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lmprep.errors import LmprepError
from lmprep.prep.cleaning import Cleaner, DropRule
from lmprep.prep.corpus import ReadSettings
from lmprep.prep.curation.ngrams import PhraseSet, ngram_hashes
from lmprep.prep.readers.base import FileSection, InputFile
from lmprep.prep.readers.fields import STRING_END
from lmprep.progress import warn
from lmprep.storage.manifests import FileRecord, write_blocks

NGRAM_WORDS = 13
SHORTEST_QUOTE_WORDS = 8
SET_NAME = "excluded.ngrams"  # in the work folder


def _phrases(texts: pa.Array, *, are_records: bool) -> Iterator[np.ndarray]:
    """The n-grams of each string by itself; of a short string or record, all its words."""
    strings = pc.split_pattern(texts, STRING_END if are_records else "\n").flatten()
    yield ngram_hashes(strings, NGRAM_WORDS, short_too=True)[0]
    hashes, starts = ngram_hashes(texts, NGRAM_WORDS, short_too=True)
    yield hashes[starts[:-1][np.diff(starts) == 1]] if are_records else hashes


def _file_phrases(file: InputFile, settings: ReadSettings) -> Iterator[np.ndarray]:
    records = quotable = 0
    for batch in Cleaner([FileSection(file)], settings, skip_faults=False).batches():
        yield from _phrases(batch["text"], are_records=file.format != "text")
        _, starts = ngram_hashes(batch["text"], SHORTEST_QUOTE_WORDS, short_too=False)
        records += len(batch)
        quotable += int(np.count_nonzero(np.diff(starts)))
    if not records:
        raise LmprepError(f"--exclude {file.location.shown} holds no text; check the path")
    if quotable < records:
        warn(
            f"{records - quotable:,} of {records:,} records in {file.location.shown} have under "
            f"{SHORTEST_QUOTE_WORDS} words; they exclude only documents of just those words"
        )


def save_exclusions(
    files: list[InputFile], encoding: str | None, earlier: Path | None, work: Path
) -> FileRecord:
    """Put the phrases of `files`, and those of an `earlier` set, where the workers find them."""
    settings = ReadSettings(encoding=encoding)
    found = [phrases for file in files for phrases in _file_phrases(file, settings)]
    found += [np.fromfile(earlier, np.uint64)] if earlier else []
    phrases = np.unique(np.concatenate(found))
    if not len(phrases):
        raise LmprepError(f"--exclude {files[0].location.shown} holds no words; check the path")
    return write_blocks(work, SET_NAME, [phrases.tobytes()])


@functools.lru_cache(maxsize=1)
def load_exclusions(work: Path, hash: str) -> DropRule:
    """The rule that drops what quotes the saved set. Its `hash` tells cached sets apart."""
    phrases = PhraseSet(np.fromfile(work / SET_NAME, np.uint64))
    return lambda batch: phrases.found_in(batch["text"], SHORTEST_QUOTE_WORDS, NGRAM_WORDS)
