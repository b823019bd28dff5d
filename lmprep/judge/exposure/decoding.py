"""Decodes whole shards with a table of each token's bytes, many times faster than a tokenizer."""

import numpy as np
import pyarrow as pa

from lmprep.errors import LmprepError
from lmprep.prep.compiling import compiled, unsigned
from lmprep.shards.reader import Shards

_COPIED = 16  # bytes for each token, whatever its size: a fixed copy needs no branch
_SPACE = ord(" ")
_PROBE = "The cat sat on it, twice"


@compiled
def _spell(
    ids: np.ndarray, bounds: np.ndarray, table: np.ndarray, places: np.ndarray, strips: bool
) -> tuple[np.ndarray, np.ndarray]:
    total = 0
    for token in ids:
        total += places[unsigned(token + 1)] - places[unsigned(token)]
    text, ends, at = np.empty(total + _COPIED, np.uint8), np.zeros(len(bounds), np.int64), 0
    for document in range(len(bounds) - 1):
        first = strips
        for token in ids[bounds[document] : bounds[document + 1]]:
            start, stop = places[unsigned(token)], places[unsigned(token + 1)]
            if first and start < stop:
                start, first = start + (table[start] == _SPACE), False
            for offset in range(_COPIED):
                text[unsigned(at + offset)] = table[unsigned(start + offset)]
            for offset in range(_COPIED, stop - start):
                text[at + offset] = table[start + offset]
            at += stop - start
        ends[document + 1] = at
    return text[:at], ends


class TableDecoder:
    """Gives what `cat` does. Several threads may use it at once."""

    def __init__(self, shards: Shards) -> None:
        tokenizer = shards.tokenizer()
        spelled = tokenizer.spellings()
        spelled += [b""] * (shards.vocab_size - len(spelled))
        self._table = np.frombuffer(b"".join(spelled) + bytes(_COPIED + 1), np.uint8)
        self._sizes = np.array([len(each) for each in spelled], np.int64)
        self._places = np.append(0, self._sizes.cumsum())
        self._imported = shards.manifest.format == "imported"
        ids = tokenizer.encode(_PROBE)
        joined, decoded = b"".join(spelled[n] for n in ids), tokenizer.decode(ids).encode()
        self._strips = joined.startswith(b" ") and not decoded.startswith(b" ")
        if joined.strip() != decoded.strip():
            raise LmprepError(
                f"the tokenizer of {shards.folder} decodes a token by its neighbours, which `find` "
                "cannot follow; search the corpus instead, and pass a match to `lmprep trace`"
            )

    def texts(self, ids: np.ndarray, bounds: np.ndarray) -> pa.Array:
        """Of the documents that lie between `bounds` in `ids`."""
        text, ends = _spell(ids, bounds, self._table, self._places, self._strips)
        data = pa.py_buffer(text)
        if self._imported:  # another tool may have cut a character; each stray byte becomes "?"
            data = pa.py_buffer(str(data, errors="surrogateescape").encode(errors="replace"))
        return pa.LargeStringArray.from_buffers(len(ends) - 1, pa.py_buffer(ends), data)

    def tokens_of(self, ids: np.ndarray, size: int, places: np.ndarray) -> np.ndarray:
        """The ranges of a document's `ids` that spell these ranges of its `size` bytes."""
        ends = self._sizes[ids].cumsum()
        ends += size - ends[-1]  # less a first space that was stripped
        return np.c_[ends.searchsorted(places[:, 0], "right"), ends.searchsorted(places[:, 1]) + 1]
