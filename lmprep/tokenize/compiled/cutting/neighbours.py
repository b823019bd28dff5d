"""SentencePiece's chunks: cut between two characters that stand side by side in no piece."""

import numpy as np

from lmprep.prep.compiling import inlined
from lmprep.tokenize.compiled.batch import MARGIN, Text
from lmprep.tokenize.compiled.cutting.pairs import ASK, CUT, JOIN, pair_table, verdicts
from lmprep.tokenize.compiled.machine import (
    kernel,
    load,
    load_bytes,
    mixed,
    trailing_zeros,
    without_lowest,
)
from lmprep.tokenize.compiled.pieces import Spellings
from lmprep.tokenize.compiled.utf8 import character_bytes, previous


class NeighbourRule:
    def __init__(self, spellings: Spellings) -> None:
        self._pairs = pair_table(CUT).ravel()
        self._joined = np.zeros(1 << 20, np.uint8)  # by `_pair_hash`: 1 if they may be neighbours
        padded = np.frombuffer(bytearray(spellings.data + bytes(MARGIN)), np.uint8)
        _add_neighbours(self._pairs, self._joined, padded, spellings.bounds)

    def cut(self, text: Text) -> None:
        _cut(self._pairs, self._joined, text.data, text.cuts)


@inlined
def _pair_hash(text: np.ndarray, at: int) -> int:
    """20 bits from the characters before and after `at`. A collision only forgoes a cut."""
    start = previous(text, at)
    return mixed(load_bytes(text, start, at - start + character_bytes(text[at]))) >> 44 & 0xFFFFF


@kernel
def _add_neighbours(
    pairs: np.ndarray, joined: np.ndarray, spellings: np.ndarray, bounds: np.ndarray
) -> None:
    for piece in range(len(bounds) - 1):
        for at in range(bounds[piece] + 1, bounds[piece + 1]):
            if spellings[at] & 0xC0 != 0x80:
                pair = load(spellings, at - 1) & 0xFFFF
                pairs[pair] = ASK if pair & 0x8080 else JOIN
                joined[_pair_hash(spellings, at)] = 1


@kernel
def _cut(pairs: np.ndarray, joined: np.ndarray, text: np.ndarray, cuts: np.ndarray) -> None:
    for word in range(1, len(cuts) - 1):
        found, asks = verdicts(pairs, text, 64 * word)
        while asks:
            bit = trailing_zeros(asks)
            found |= (1 - joined[_pair_hash(text, 64 * word + bit)]) << bit
            asks = without_lowest(asks)
        cuts[word] |= found
