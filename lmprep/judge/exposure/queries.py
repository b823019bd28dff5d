"""What `find` looks for: a text, or the examples of a task."""

import os
import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa

from lmprep.errors import LmprepError
from lmprep.prep.corpus import ReadSettings
from lmprep.prep.curation.exclusion import NGRAM_WORDS, SHORTEST_QUOTE_WORDS, file_phrases
from lmprep.prep.curation.ngrams import PhraseSet, word_places
from lmprep.prep.tasks.files import named_files
from lmprep.shards.stretches import ranges_joined
from lmprep.storage.files import StrPath

MAX_TEXT_CHARACTERS = 20_000


class Hit(NamedTuple):
    document: int  # among those that were searched
    example: int | None
    # Given the document's text, the first and the end byte of each occurrence, in order.
    places: Callable[[bytes], Iterator[tuple[int, int]]]


class Query(ABC):
    @abstractmethod
    def hits(self, texts: pa.Array) -> list[Hit]:
        """One for each document and example, in that order. Threads may call it at once."""


class TextQuery(Query):
    def __init__(self, text: str, *, ignore_case: bool) -> None:
        if not 0 < len(text) <= MAX_TEXT_CHARACTERS:
            size = f"has over {MAX_TEXT_CHARACTERS:,} characters" if text else "is empty"
            raise LmprepError(f"the text to find {size}; give a sentence or two of it")
        if re.search("[\ud800-\udfff]", text):
            raise LmprepError("the text to find is not valid UTF-8; check the terminal's encoding")
        forms = _case_forms(text) if ignore_case else [[letter] for letter in text]

        def pattern(escape: Callable[[str], str]) -> str:
            return "".join(
                f"(?:{'|'.join(map(escape, each))})" if len(each) > 1 else escape(each[0])
                for each in forms
            )

        # polars finds the documents, and Python the places in those few.
        self._quick = pattern(pl.escape_regex)
        self._exact = re.compile(pattern(re.escape).encode())

    def hits(self, texts: pa.Array) -> list[Hit]:
        found = pl.Series(texts).str.contains(self._quick).arg_true()
        return [Hit(document, None, self._places) for document in found.to_list()]

    def _places(self, text: bytes) -> Iterator[tuple[int, int]]:
        """Occurrences may overlap."""
        start = -1
        while found := self._exact.search(text, start + 1):
            start = found.start()
            yield found.span()


def _case_forms(text: str) -> list[list[str]]:
    """For each character, all those that fold to the same case."""
    forms: dict[str, list[str]] = {letter.casefold(): [] for letter in text}
    cased = map(chr, range(0x20000))
    for letter in dict.fromkeys([*text, *(each for each in cased if each.casefold() in forms)]):
        forms[letter.casefold()].append(letter)
    return [forms[letter.casefold()] for letter in text]


class TaskQuery(Query):
    """A document quotes an example if `--exclude` would drop it for that example."""

    def __init__(self, task: StrPath) -> None:
        """Its rows may have any layout."""
        file, *others = named_files(os.fspath(task))[1]
        if others:
            raise LmprepError(f"a task is one file, but {task} holds several; name one of them")
        hashes, rows, _ = found = file_phrases(file, ReadSettings(text_mode="line"))
        known, numbers = np.unique(hashes, return_inverse=True)
        if not len(known):
            raise LmprepError(f"the task {file.location.shown} holds no words; check the path")
        order = numbers.argsort()
        self._phrases, self._rows = PhraseSet(known), rows[order]
        self._firsts = numbers[order].searchsorted(np.arange(len(known) + 1))  # in `_rows`
        self.examples: set[int] = set(rows.tolist())
        self.judged = found.quotable_rows()

    def hits(self, texts: pa.Array) -> list[Hit]:
        quotes = self._phrases.quotes(texts, SHORTEST_QUOTE_WORDS, NGRAM_WORDS)
        which, at = ranges_joined(self._firsts[quotes[:, 3]], self._firsts[quotes[:, 3] + 1])
        words: dict[tuple[int, int], list[list[int]]] = defaultdict(list)
        for document, *span, row in np.c_[quotes[which, :3], self._rows[at]].tolist():
            words[document, row].append(span)
        places_in = lru_cache(maxsize=1)(word_places)  # a document may quote many examples

        def places(spans: list[list[int]], text: bytes) -> Iterator[tuple[int, int]]:
            starts, stops = places_in(text)
            return ((int(starts[first]), int(stops[last])) for first, last in spans)

        return [Hit(*key, partial(places, words[key])) for key in sorted(words)]
