"""One chunk by BPE: merge the best pair, leftmost first, until none is left.

A symbol is known by the place p of its first byte. `links[3p]` is its node in the trie, and the
next two links are the places of its neighbours. `tree` is a tournament among the merges of each
symbol with the next, so a huge chunk takes n log n steps.
"""

from lmprep.tokenize.compiled.batch import Batch
from lmprep.tokenize.compiled.kernels.documents import put_piece
from lmprep.tokenize.compiled.kernels.machine import compiled, inlined, wide
from lmprep.tokenize.compiled.kernels.trie import character_bytes, piece_at, send_for_nodes, walk
from lmprep.tokenize.compiled.tables import Tables

_NO_MERGE = 2**63 - 1


@inlined
def _enter(batch: Batch, size: int, place: int, merge: int) -> None:
    index = size + place
    while index and batch.tree[index] != merge:
        batch.tree[index] = merge
        merge, index = min(merge, batch.tree[index ^ 1]), index >> 1


@inlined
def _offer(tables: Tables, batch: Batch, start: int, size: int, left: int) -> None:
    """Enter the merge of the symbol at `left` with the next, as rank << 32 | left."""
    merge, right = _NO_MERGE, batch.links[3 * left + 2]
    if right < size:
        node, stop = wide(batch.links[3 * left]), batch.links[3 * right + 2]
        piece = piece_at(tables, walk(tables, node, batch.text, start + right, start + stop))
        # SentencePiece joins any two parts of a piece; a list of merges names one pair.
        if piece >= 0 and (not tables.byte_level or tables.splits[piece] == right - left):
            merge = wide(tables.ranks[piece]) << 32 | left
    _enter(batch, size, left, merge)


@compiled
def merge_chunk(tables: Tables, batch: Batch, start: int, size: int, at: int) -> int:
    """Write the ids of `size` bytes of text from `at` on; return the next place."""
    text, links = batch.text, batch.links
    send_for_nodes(tables, text, start, size)
    for index in range(2 * size):
        batch.tree[index] = _NO_MERGE
    left, place = wide(-1), wide(0)
    while place < size:
        right = place + (1 if tables.byte_level else character_bytes(text[start + place]))
        links[3 * place] = walk(tables, tables.root, text, start + place, start + right)
        links[3 * place + 1], links[3 * place + 2] = left, right
        if place:
            _offer(tables, batch, start, size, left)
        left, place = place, right
    while batch.tree[1] != _NO_MERGE:
        left = batch.tree[1] & 0xFFFFFFFF
        gone = wide(links[3 * left + 2])
        right = links[3 * left + 2] = wide(links[3 * gone + 2])
        links[3 * left] = walk(tables, wide(links[3 * left]), text, start + gone, start + right)
        links[3 * right + 1] = left
        _enter(batch, size, gone, wide(_NO_MERGE))
        _offer(tables, batch, start, size, left)
        if left:
            _offer(tables, batch, start, size, wide(links[3 * left + 1]))
    place = 0
    while place < size:
        piece, right = piece_at(tables, wide(links[3 * place])), links[3 * place + 2]
        at, place = put_piece(tables, batch, piece, start + place, start + right, at), right
    return at
