r"""GPT-2's chunks: the matches of

's|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+
"""

import sys
from collections.abc import Callable

import numpy as np

from lmprep.tokenize.compiled.batch import Text
from lmprep.tokenize.compiled.cutting.pairs import ASK, CUT, JOIN, pair_table, verdicts
from lmprep.tokenize.compiled.machine import inlined, kernel, load, trailing_zeros, unsigned
from lmprep.tokenize.compiled.pieces import LETTER, OTHER, WHITESPACE
from lmprep.tokenize.compiled.utf8 import character_bytes, code_point, previous

_SPACE, _QUOTE, _S, _T, _M, _D = b" 'stmd"
_RE, _VE, _LL = (int.from_bytes(ending, "little") for ending in (b"re", b"ve", b"ll"))


class Gpt2Rule:
    """`classify` is asked for the class of each character when it is first met."""

    def __init__(self, classify: Callable[[np.ndarray], np.ndarray]) -> None:
        self._classify = classify
        self._classes = np.zeros(sys.maxunicode + 1, np.uint8)
        self._classes[:128] = classify(np.arange(128))
        first, second = self._classes[None, :128], self._classes[:128, None]
        pairs = pair_table(ASK)
        plain = pairs[:128, :128]
        plain[:] = np.where(first == second, JOIN, CUT)
        plain[:, _SPACE] = JOIN
        plain[(first == WHITESPACE) & (second == WHITESPACE)] = ASK
        plain[[*b"stmdrvl"], _QUOTE] = ASK
        self._pairs = pairs.ravel()

    def cut(self, text: Text) -> None:
        found = np.empty(len(text.data) // 2, np.int32)
        points = np.unique(found[: _list_unclassified(self._classes, text.data, found)])
        self._classes[points] = self._classify(points)
        _cut(self._pairs, self._classes, text.data, text.cuts)


@kernel
def _list_unclassified(classes: np.ndarray, text: np.ndarray, found: np.ndarray) -> int:
    """List in `found` the code points that have no class yet; return their number."""
    count = 0
    for start in range(0, len(text), 8):
        word = load(text, start)
        leads = word >> 7 & word >> 6 & 0x0101010101010101  # of characters beyond ASCII
        while leads:
            found[count] = point = code_point(text, start + (trailing_zeros(leads) >> 3))
            count += classes[point] == 0
            leads &= leads - 1
    return count


@inlined
def _class_at(classes: np.ndarray, text: np.ndarray, at: int) -> int:
    return classes[unsigned(code_point(text, at))]


@inlined
def _match_end(classes: np.ndarray, text: np.ndarray, at: int) -> int:
    """`at` if a match ends there, else 0; but inside "'s" before a letter, the end of "'s"."""
    start = previous(text, at)
    before, after = _class_at(classes, text, start), _class_at(classes, text, at)
    if before == after == WHITESPACE:  # a run gives up its last character to what follows
        following = _class_at(classes, text, at + character_bytes(text[at]))
        return at if following != WHITESPACE else 0
    if before == after or text[start] == _SPACE:
        return 0
    if text[start] != _QUOTE:
        return at
    earlier = previous(text, start)
    if text[earlier] == _SPACE or _class_at(classes, text, earlier) == OTHER:
        return at  # the quote is in the middle of a match
    one, two = text[at], load(text, at) & 0xFFFF
    size = 1 if one in (_S, _T, _M, _D) else 2 if two in (_RE, _VE, _LL) else 0
    if size and _class_at(classes, text, at + size) != LETTER:
        return 0
    return at + size


@kernel
def _cut(pairs: np.ndarray, classes: np.ndarray, text: np.ndarray, cuts: np.ndarray) -> None:
    for word in range(1, len(cuts) - 1):
        found, asks = verdicts(pairs, text, 64 * word)
        cuts[word] |= found
        while asks:
            end = _match_end(classes, text, 64 * word + trailing_zeros(asks))
            cuts[unsigned(end >> 6)] |= (end != 0) << (end & 63)
            asks &= asks - 1
