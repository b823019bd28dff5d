r"""Where chunks end. A table of byte pairs settles most places, and ASK the rest.

SentencePiece: between two characters that stand side by side in no piece.

Byte-level BPE: between the matches of GPT-2's pattern,

    's|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+
"""

import numpy as np

from lmprep.tokenize.compiled.machine import MIX, Pointer, entry, inlined, load, load_bytes, wide
from lmprep.tokenize.compiled.pieces import LETTER, OTHER, WHITESPACE
from lmprep.tokenize.compiled.tables import Tables, character_bytes

JOIN, CUT, ASK = 0, 1, 2
_SPACE, _QUOTE = b" '"
_S, _T, _M, _D = b"stmd"
_RE, _VE, _LL = (int.from_bytes(ending, "little") for ending in (b"re", b"ve", b"ll"))


def byte_pairs(classes: np.ndarray | None) -> np.ndarray:
    """The table for GPT-2's pattern; or without `classes`, for SentencePiece before any piece."""
    table = np.full((256, 256), CUT if classes is None else ASK, np.uint8)  # [second, first]
    if classes is not None:
        first, second = classes[None, :128], classes[:128, None]
        plain = table[:128, :128]
        plain[:] = first != second
        plain[:, _SPACE] = JOIN
        plain[(first == WHITESPACE) & (second == WHITESPACE)] = ASK
        plain[[*b"stmdrvl"], _QUOTE] = ASK
    table[0x80:0xC0] = JOIN  # inside a character
    return table.ravel()


@inlined
def _previous(text: Pointer, at: int) -> int:
    """Where the character before `at` starts."""
    start = at - 1
    while text[start] & 0xC0 == 0x80:
        start -= 1
    return start


@inlined
def pair_hash(text: Pointer, at: int) -> int:
    """20 bits from the characters before and after `at`. A collision only forgoes a cut."""
    start = _previous(text, at)
    return load_bytes(text, start, at - start + character_bytes(text[at])) * MIX >> 44 & 0xFFFFF


@inlined
def _code_point(text: Pointer, at: int) -> int:
    point, size = wide(text[at]), character_bytes(text[at])
    if size > 1:
        point &= 0x7F >> size
        for offset in range(1, size):
            point = point << 6 | text[at + offset] & 0x3F
    return point


@entry
def unclassified(classes: np.ndarray, text: np.ndarray, found: np.ndarray) -> int:
    """List in `found` the code points that have no class yet; return their number."""
    count = 0
    for at in range(len(text)):
        if text[at] >= 0xC0:
            found[count] = _code_point(text, at)
            count += classes[found[count]] == 0
    return count


@inlined
def _pattern_cut(tables: Tables, text: Pointer, at: int) -> int:
    """`at` if a match ends there, else 0; but inside "'s" before a letter, the end of "'s"."""
    start = _previous(text, at)
    before, after = tables.classes[_code_point(text, start)], tables.classes[_code_point(text, at)]
    if before == after == WHITESPACE:  # a run gives up its last character to what follows
        following = tables.classes[_code_point(text, at + character_bytes(text[at]))]
        return at if following != WHITESPACE else 0
    if before == after or text[start] == _SPACE:
        return 0
    if text[start] != _QUOTE:
        return at
    if start:
        earlier = _previous(text, start)
        if text[earlier] == _SPACE or tables.classes[_code_point(text, earlier)] == OTHER:
            return at  # the quote is in the middle of a match
    one, two = text[at], load(text, at) & 0xFFFF
    size = 1 if one in (_S, _T, _M, _D) else 2 if two in (_RE, _VE, _LL) else 0
    if size and tables.classes[_code_point(text, at + size)] != LETTER:
        return 0
    return at + size


@inlined
def find_cuts(tables: Tables, text: Pointer, start: int, stop: int, cuts: Pointer) -> int:
    """List the cuts from `start` to `stop`, and return their number. A space follows the text."""
    count = 0
    for at in range(start, stop):
        verdict = wide(tables.byte_pairs[load(text, at - 1) & 0xFFFF])
        cuts[count] = at
        if verdict == ASK:
            if tables.byte_level:
                cuts[count] = _pattern_cut(tables, text, at)
                verdict = CUT if cuts[count] else JOIN
            else:
                verdict = CUT - tables.joined[pair_hash(text, at)]
        count += verdict  # no branch: it would be mispredicted at nearly every word
    return count
