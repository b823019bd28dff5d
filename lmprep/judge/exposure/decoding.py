"""Decodes whole shards with a table of each token's bytes, many times faster than a tokenizer."""

from pathlib import Path

import numpy as np
import pyarrow as pa

from lmprep.errors import LmprepError
from lmprep.prep.compiling import kernels_of, unsigned
from lmprep.shards.reader import Shards

_WORD = 8  # bytes that are copied at once
_PROBE = "The cat sat on it, twice"

_kernel = kernels_of(Path(__file__).parent)


def _words(data: np.ndarray) -> np.ndarray:
    """A view of the word that starts at each byte."""
    return np.ndarray(len(data) - _WORD + 1, np.uint64, data, strides=(1,))


@_kernel
def _size(ids: np.ndarray, sizes: np.ndarray) -> int:
    total = 0
    for token in ids:
        total += sizes[unsigned(token)]
    return total


@_kernel
def _spell(
    ids: np.ndarray,
    bounds: np.ndarray,
    table: np.ndarray,
    places: np.ndarray,
    first_places: np.ndarray,
    text: np.ndarray,
    ends: np.ndarray,
) -> None:
    """Two words are copied whatever a token's size, which needs no branch for most tokens."""
    at = 0
    for document in range(len(bounds) - 1):
        begun = False
        for number in range(bounds[document], bounds[document + 1]):
            token = unsigned(ids[unsigned(number)])
            start = places[token] if begun else first_places[token]
            size = places[token + unsigned(1)] - start
            text[unsigned(at)] = table[unsigned(start)]
            text[unsigned(at + _WORD)] = table[unsigned(start + _WORD)]
            for offset in range(2 * _WORD, size, _WORD):
                text[at + offset] = table[start + offset]
            begun |= places[token] < start + size
            at += size
        ends[document + 1] = at


class TableDecoder:
    """Gives what `cat` does. Several threads may use it at once."""

    def __init__(self, shards: Shards) -> None:
        tokenizer = shards.tokenizer()
        spelled = tokenizer.spellings()
        spelled += [b""] * (shards.vocab_size - len(spelled))
        table = np.frombuffer(b"".join(spelled) + bytes(2 * _WORD), np.uint8)
        self._table, self._sizes = _words(table), np.array([len(each) for each in spelled])
        self._places = np.append(0, self._sizes.cumsum())
        self._folder, self._imported = shards.folder, shards.manifest.format == "imported"
        ids = tokenizer.encode(_PROBE)
        joined, decoded = b"".join(spelled[n] for n in ids), tokenizer.decode(ids).encode()
        strips = joined.startswith(b" ") and not decoded.startswith(b" ")
        # Where each token's bytes start when it is a document's first with any.
        self._first_places = self._places[:-1] + [strips and s.startswith(b" ") for s in spelled]
        if joined.strip() != decoded.strip():
            raise LmprepError(
                f"the tokenizer of {shards.folder} decodes a token by its neighbours, which `find` "
                "cannot follow; search the corpus instead, and pass a match to `lmprep trace`"
            )

    def texts(self, ids: np.ndarray, bounds: np.ndarray) -> pa.Array:
        """Of the documents that lie between `bounds` in `ids`."""
        if ids.view(f"u{ids.itemsize}").max(initial=0) >= len(self._sizes):
            raise LmprepError(f"{self._folder} has ids outside its vocabulary; see `lmprep verify`")
        text = np.empty(_size(ids, self._sizes) + 2 * _WORD, np.uint8)
        ends = np.zeros(len(bounds), np.int64)
        _spell(ids, bounds, self._table, self._places, self._first_places, _words(text), ends)
        data = pa.py_buffer(text[: ends[-1]])
        if self._imported:  # another tool may have cut a character; each stray byte becomes "?"
            data = pa.py_buffer(str(data, errors="surrogateescape").encode(errors="replace"))
        return pa.LargeStringArray.from_buffers(len(ends) - 1, pa.py_buffer(ends), data)

    def tokens_of(self, ids: np.ndarray, size: int, places: np.ndarray) -> np.ndarray:
        """The ranges of a document's `ids` that spell these ranges of its `size` bytes."""
        ends = self._sizes[ids].cumsum()
        ends += size - ends[-1]  # less a first space that was stripped
        return np.c_[ends.searchsorted(places[:, 0], "right"), ends.searchsorted(places[:, 1]) + 1]
