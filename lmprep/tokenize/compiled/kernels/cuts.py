r"""Where chunks end. A table of byte pairs settles most places, and ASK the rest.

SentencePiece: between two characters that stand side by side in no piece.

Byte-level BPE: between the matches of GPT-2's pattern,

    's|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+
"""

from lmprep.tokenize.compiled.kernels.machine import (
    MIX,
    Pointer,
    inlined,
    load,
    load_bytes,
    trailing_zeros,
    wide,
)
from lmprep.tokenize.compiled.kernels.trie import character_bytes
from lmprep.tokenize.compiled.pieces import LETTER, OTHER, WHITESPACE
from lmprep.tokenize.compiled.tables import CUT, QUOTE, SPACE, Tables

_S, _T, _M, _D = b"stmd"
_RE, _VE, _LL = (int.from_bytes(ending, "little") for ending in (b"re", b"ve", b"ll"))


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


@inlined
def unclassified(classes: Pointer, text: Pointer, size: int, found: Pointer) -> int:
    """List in `found` the code points that have no class yet; return their number."""
    count = 0
    for at in range(size):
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
    if before == after or text[start] == SPACE:
        return 0
    if text[start] != QUOTE:
        return at
    if start:
        earlier = _previous(text, start)
        if text[earlier] == SPACE or tables.classes[_code_point(text, earlier)] == OTHER:
            return at  # the quote is in the middle of a match
    one, two = text[at], load(text, at) & 0xFFFF
    size = 1 if one in (_S, _T, _M, _D) else 2 if two in (_RE, _VE, _LL) else 0
    if size and tables.classes[_code_point(text, at + size)] != LETTER:
        return 0
    return at + size


@inlined
def _verdicts(tables: Tables, text: Pointer, start: int, stop: int) -> int:
    """Two bits for each of up to 32 places. A branch or a store for each would be slower."""
    verdicts = 0
    for offset in range(32):
        pair = load(text, start + offset - 1) & 0xFFFF
        verdicts |= wide(tables.byte_pairs[pair]) << 2 * offset
    return verdicts if stop - start >= 32 else verdicts & ~(-1 << 2 * (stop - start))


@inlined
def find_cuts(tables: Tables, text: Pointer, start: int, stop: int, cuts: Pointer) -> int:
    """List the cuts from `start` to `stop`, and return their number. A space follows the text."""
    count = 0
    for first in range(start, stop, 32):
        verdicts = _verdicts(tables, text, first, stop)
        while verdicts:
            bit = trailing_zeros(verdicts)
            verdicts &= verdicts - 1
            cuts[count] = at = first + (bit >> 1)
            if 1 << (bit & 1) == CUT:
                count += 1
            elif tables.byte_level:
                cuts[count] = _pattern_cut(tables, text, at)
                count += cuts[count] != 0
            else:
                count += 1 - tables.joined[pair_hash(text, at)]
    return count
