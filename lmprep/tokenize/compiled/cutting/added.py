"""Added tokens, which are cut out before anything else: the leftmost first, then the longest.

A chunk that spells such a token is always that token, so `bpe` needs no mark to know one.
"""

import numpy as np

from lmprep.prep.compiling import inlined, unsigned
from lmprep.tokenize.compiled.batch import Text
from lmprep.tokenize.compiled.cutting.pairs import CUT, JOIN, verdicts
from lmprep.tokenize.compiled.machine import kernel, trailing_zeros, without_lowest
from lmprep.tokenize.compiled.trie import piece_at, root, trie_of, walk


class AddedTokenRule:
    def __init__(self, tokens: dict[bytes, int]) -> None:
        self._trie = trie_of(tokens)
        openings = np.full((256, 256), JOIN, np.uint16)  # [second byte, first byte]
        for token in tokens:
            openings[token[1] if token[1:] else slice(None), token[0]] = CUT
        self._openings = openings.ravel()

    def cut(self, text: Text, covered: np.ndarray) -> None:
        """`covered` is laid out like `text.cuts`, and gains the bits of the tokens' bytes."""
        _cut(self._openings, self._trie, text.data, text.cuts, covered)


@inlined
def _longest(trie: np.ndarray, text: np.ndarray, cuts: np.ndarray, start: int) -> int:
    """The end of the longest token from `start` that spans no cut; else `start`."""
    node, at, stop = root(trie), start, start
    while node >= 0 and at < len(text) - 1:
        node, at = walk(trie, node, text, at, at + 1), at + 1
        stop = at if piece_at(trie, node) >= 0 else stop
        if cuts[unsigned(at >> 6)] >> (at & 63) & 1:
            break
    return stop


@kernel
def _cut(
    openings: np.ndarray, trie: np.ndarray, text: np.ndarray, cuts: np.ndarray, covered: np.ndarray
) -> None:
    for word in range(len(cuts) - 1):
        found, _ = verdicts(openings, text, 64 * word + 1)
        while found := found & ~covered[word]:
            start = 64 * word + trailing_zeros(found)
            found = without_lowest(found)
            stop = _longest(trie, text, cuts, start)
            if stop > start:
                cuts[word] |= 1 << (start & 63)
                cuts[unsigned(stop >> 6)] |= 1 << (stop & 63)
            while start < stop:
                count = min(stop - start, 64 - (start & 63))
                covered[unsigned(start >> 6)] |= ~(-2 << count - 1) << (start & 63)
                start += count
