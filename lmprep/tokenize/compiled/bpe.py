"""One chunk by BPE: merge the best pair, leftmost first, until none is left.

A symbol is known by the place p of its first byte. `links[3p]` is its node in the trie, and the
next two links are the places of its neighbours. `tree` is a tournament among the merges of each
symbol with the next, so a huge chunk takes n log n steps.
"""

import numpy as np

from lmprep.tokenize.compiled.batch import Work
from lmprep.tokenize.compiled.machine import called, inlined, unsigned, wide
from lmprep.tokenize.compiled.tables import Tables, put_piece
from lmprep.tokenize.compiled.trie import piece_at, prefetch_nodes, root, walk
from lmprep.tokenize.compiled.utf8 import character_bytes

_NO_MERGE = 2**63 - 1


@inlined
def _enter(tree: np.ndarray, size: int, place: int, merge: int) -> None:
    index = size + place
    while index and tree[unsigned(index)] != merge:
        tree[unsigned(index)] = merge
        merge, index = min(merge, tree[unsigned(index ^ 1)]), index >> 1


@inlined
def _offer(tables: Tables, work: Work, start: int, size: int, left: int) -> None:
    """Enter the merge of the symbol at `left` with the next, as rank << 32 | left."""
    trie, merge, right = tables.trie, _NO_MERGE, work.links[unsigned(3 * left + 2)]
    if right < size:
        node, stop = wide(work.links[unsigned(3 * left)]), work.links[unsigned(3 * right + 2)]
        piece = piece_at(trie, walk(trie, node, work.text, start + right, start + stop))
        # SentencePiece joins any two parts of a piece; a list of merges names one pair.
        if piece >= 0 and (not tables.byte_level or tables.splits[piece] == right - left):
            merge = wide(tables.ranks[piece]) << 32 | left
    _enter(work.tree, size, left, merge)


@called
def merge_chunk(tables: Tables, work: Work, start: int, size: int, at: int) -> int:
    """Write the ids of `size` bytes of text from `at` on; return the next place."""
    trie, text, links = tables.trie, work.text, work.links
    prefetch_nodes(trie, text, start, size)
    for index in range(2 * size):
        work.tree[index] = _NO_MERGE
    left, place = wide(-1), wide(0)
    while place < size:
        right = place + (1 if tables.byte_level else character_bytes(text[start + place]))
        links[3 * place] = walk(trie, root(trie), text, start + place, start + right)
        links[3 * place + 1], links[3 * place + 2] = left, right
        if place:
            _offer(tables, work, start, size, left)
        left, place = place, right
    while work.tree[1] != _NO_MERGE:
        left = work.tree[1] & 0xFFFFFFFF
        gone = wide(links[3 * left + 2])
        right = links[3 * left + 2] = wide(links[3 * gone + 2])
        links[3 * left] = walk(trie, wide(links[3 * left]), text, start + gone, start + right)
        links[3 * right + 1] = left
        _enter(work.tree, size, gone, wide(_NO_MERGE))
        _offer(tables, work, start, size, left)
        if left:
            _offer(tables, work, start, size, wide(links[3 * left + 1]))
    place = 0
    while place < size:
        piece, right = piece_at(trie, wide(links[3 * place])), links[3 * place + 2]
        at, place = put_piece(tables, work, piece, start + place, start + right, at), right
    return at
