"""What a tokenizer does to a text before it splits it. Most texts need nothing."""

import re
import sys
import unicodedata
from collections.abc import Callable, Collection

import numpy as np
import pyarrow as pa

from lmprep.prep.texts import each_text, text_buffers, text_sizes
from lmprep.tokenize.compiled.pieces import Prepared
from lmprep.tokenize.compiled.utf8 import find_unlisted
from lmprep.tokenize.spelling import any_of

SPACE_MARK = "\u2581"  # how SentencePiece writes a space


def unchanged(texts: pa.Array) -> Prepared:
    return texts, np.zeros(len(texts), bool)


def with_prefix(texts: pa.Array) -> Prepared:
    return texts, text_sizes(texts) > 0


def _replaced(texts: pa.Array, changes: dict[int, str]) -> pa.Array:
    parts, done = [], 0
    for number, text in sorted(changes.items()):
        parts += [texts[done:number], pa.array([text], texts.type)]
        done = number + 1
    return pa.concat_arrays([*parts, texts[done:]]) if changes else texts


class Nfc:
    """Only lines that may change go to the library, whose version of Unicode decides.

    Text that is in NFC by one version is so by all, if that version has all its characters.
    `tokens` are matched before normalising, and stay as they are.
    """

    def __init__(self, normalise: Callable[[str], str], tokens: Collection[str]) -> None:
        self._normalise = normalise
        self._tokens = re.compile(any_of(tokens))
        self._inert = np.zeros(sys.maxunicode + 1, np.uint8)

    def __call__(self, texts: pa.Array) -> Prepared:
        points, documents = find_unlisted(self._inert, *text_buffers(texts))
        if inert := [point for point in points.tolist() if _is_inert(chr(point))]:
            self._inert[inert] = 1
            points, documents = find_unlisted(self._inert, *text_buffers(texts))
        unknown = {each for each in map(chr, points.tolist()) if unicodedata.category(each) == "Cn"}

        def may_change(text: str) -> bool:
            return not unicodedata.is_normalized("NFC", text) or bool(unknown and unknown & {*text})

        def rewrite(stretch: str) -> str:
            lines = stretch.split("\n")
            return "\n".join(
                [self._normalise(each) if may_change(each) else each for each in lines]
            )

        changes = {}
        for number in documents.tolist():
            if may_change(text := texts[number].as_py()):
                parts = self._tokens.split(text)
                parts[::2] = map(rewrite, parts[::2])
                changes[number] = "".join(parts)
        return unchanged(_replaced(texts, changes))


def _is_inert(character: str) -> bool:
    """Whether NFC keeps the character, and never joins it to the one before.

    Apart from marks, only Hangul's vowels and last consonants, and a few rare letters, are joined.
    """
    category, point = unicodedata.category(character), ord(character)
    joining = category == "Lo" and (0x1100 <= point < 0x1200 or point > 0xFFFF)
    kept = unicodedata.is_normalized("NFC", character)
    return kept and not joining and category not in ("Cn", "Mn", "Mc", "Me")


class MarkedSpaces:
    """For a `tokenizer.json` that writes spaces as U+2581, and so reads that as a space.

    A space goes before the first stretch of text between `tokens` if `first`, and before the others
    if `later`; but before one that starts with a space only if `doubled`.
    """

    def __init__(self, tokens: Collection[str], *, first: bool, later: bool, doubled: bool) -> None:
        self._first, self._later, self._doubled = first, later, doubled
        self._tokens = re.compile(any_of(tokens))
        self._in_bytes = re.compile(any_of(tokens).encode()) if tokens and first else None
        self._others = np.ones(sys.maxunicode + 1, np.uint8)
        self._others[ord(SPACE_MARK)] = 0

    def __call__(self, texts: pa.Array) -> Prepared:
        data, bounds = text_buffers(texts)
        prefixed = (bounds[:-1] < bounds[1:]) & self._first
        if not self._doubled:
            prefixed[prefixed] = data[bounds[:-1][prefixed]] != ord(" ")
        rare = set(find_unlisted(self._others, data, bounds)[1].tolist())
        if self._in_bytes:
            rare.update(n for n, text in enumerate(each_text(texts)) if self._in_bytes.search(text))
        prefixed[list(rare)] = False
        return _replaced(texts, {n: self._rewrite(texts[n].as_py()) for n in rare}), prefixed

    def _rewrite(self, text: str) -> str:
        parts = self._tokens.split(text.replace(SPACE_MARK, " "))
        for number in range(0, len(parts), 2):
            wanted = self._later if number else self._first
            if wanted and parts[number] and (self._doubled or parts[number][0] != " "):
                parts[number] = " " + parts[number]
        return "".join(parts)
