"""The letters in which a byte-level `tokenizer.json` spells bytes."""

from collections.abc import Sequence

import numpy as np

from lmprep.tokenize.compiled.pieces import Spellings

_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_MOVED = [byte for byte in range(256) if byte not in _PRINTABLE]
LETTERS = [chr(0x100 + _MOVED.index(byte) if byte in _MOVED else byte) for byte in range(256)]


def spelled_bytes(tokens: Sequence[str]) -> Spellings:
    """A token with any other letter is one that text cannot give."""
    by_letter = np.full(0x200, -1, np.int16)
    by_letter[list(map(ord, LETTERS))] = range(256)
    letters = np.frombuffer("".join(tokens).encode("utf-32-le"), np.uint32)
    data, sizes = by_letter.take(letters, mode="clip"), np.fromiter(map(len, tokens), np.int64)
    kept = np.ones(len(tokens), bool)
    kept[np.searchsorted(np.cumsum(sizes), np.flatnonzero(data < 0), "right")] = False
    data = data[np.repeat(kept, sizes)].astype(np.uint8)
    return Spellings(data.tobytes(), np.concatenate([[0], np.cumsum(sizes * kept)]))
