"""The trie of a vocabulary's pieces, as a hash table.

`trie[2 * node]` is parent << 8 | byte, and `trie[2 * node + 1]` a piece's id; either may be -1.
"""

import numpy as np

from lmprep.prep.compiling import inlined, unsigned, wide
from lmprep.tokenize.compiled.machine import kernel, mixed, prefetch
from lmprep.tokenize.compiled.pieces import Spellings


def make_trie(spellings: Spellings, ids: np.ndarray) -> np.ndarray:
    nodes = 1 << int(len(spellings.data) * 1.1 + 2).bit_length()
    trie = np.full(2 * nodes, -1, np.int32)
    _add_pieces(trie, np.frombuffer(spellings.data, np.uint8), spellings.bounds, ids)
    return trie


def trie_of(ids: dict[bytes, int]) -> np.ndarray:
    return make_trie(Spellings.of(list(ids)), np.array(list(ids.values()), np.int64))


@kernel
def _add_pieces(trie: np.ndarray, text: np.ndarray, bounds: np.ndarray, ids: np.ndarray) -> None:
    for piece in range(len(ids)):
        node = root(trie)
        for at in range(bounds[piece], bounds[piece + 1]):
            parent, node = node, _child_slot(trie, node, text[at])
            trie[2 * node] = parent << 8 | text[at]
        if node != root(trie):
            trie[2 * node + 1] = ids[piece]


@inlined
def root(trie: np.ndarray) -> int:
    """It has no slot: its number is that of all slots, a power of two."""
    return len(trie) >> 1


@inlined
def _home_slot(trie: np.ndarray, key: int) -> int:
    return mixed(key) >> 36 & root(trie) - 1


@inlined
def prefetch_nodes(trie: np.ndarray, text: np.ndarray, start: int, size: int) -> None:
    """Fetch the first nodes of the walks from each place all at once, guessing no collisions."""
    for place in range(start, start + min(size, 32)):
        node = root(trie)
        for at in range(place, place + 5):
            node = _home_slot(trie, node << 8 | text[unsigned(at)])
            prefetch(trie, 2 * node)


@inlined
def _child_slot(trie: np.ndarray, node: int, byte: int) -> int:
    """The slot that holds that child of `node`, or the free one where it would go."""
    key = node << 8 | byte
    slot = _home_slot(trie, key)
    while trie[unsigned(2 * slot)] != key and trie[unsigned(2 * slot)] != -1:
        slot = slot + 1 & root(trie) - 1
    return slot


@inlined
def walk(trie: np.ndarray, node: int, text: np.ndarray, start: int, stop: int) -> int:
    """The node that these bytes lead to from `node`; -1 if no piece goes that way."""
    while start < stop and node >= 0:
        node = _child_slot(trie, node, text[unsigned(start)])
        if trie[unsigned(2 * node)] == -1:
            return -1
        start += 1
    return node


@inlined
def piece_at(trie: np.ndarray, node: int) -> int:
    """The id of the piece that ends at `node`, or -1."""
    return wide(trie[unsigned(2 * node + 1)]) if node >= 0 else -1
