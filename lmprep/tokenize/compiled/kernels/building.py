"""Enter a vocabulary's pieces in its tables."""

from lmprep.tokenize.compiled.kernels.cuts import pair_hash
from lmprep.tokenize.compiled.kernels.machine import Pointer, inlined, load
from lmprep.tokenize.compiled.kernels.trie import child_slot
from lmprep.tokenize.compiled.tables import ASK, JOIN, Tables


@inlined
def add_pieces(tables: Tables, text: Pointer, bounds: Pointer, ids: Pointer, count: int) -> int:
    for piece in range(count):
        node = tables.root
        for at in range(bounds[piece], bounds[piece + 1]):
            parent, node = node, child_slot(tables, node, text[at])
            tables.trie[2 * node] = parent << 8 | text[at]
            if not tables.byte_level and at > bounds[piece] and text[at] & 0xC0 != 0x80:
                pair = load(text, at - 1) & 0xFFFF
                tables.byte_pairs[pair] = ASK if pair & 0x8080 else JOIN
                tables.joined[pair_hash(text, at)] = 1
        tables.trie[2 * node + 1] = ids[piece]
    return count
