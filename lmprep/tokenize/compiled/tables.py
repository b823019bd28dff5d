"""A vocabulary as arrays, and the trie of its pieces."""

from typing import NamedTuple

import numpy as np

from lmprep.tokenize.compiled.machine import MIX, Pointer, inlined, prefetch, wide


class Tables(NamedTuple):
    trie: np.ndarray  # a hash table. [2 * node]: parent << 8 | byte; [2 * node + 1]: id; else -1
    root: int  # the number of other nodes, a power of two
    scores: np.ndarray  # float32[id]; a character's byte pieces add up to the unknown score
    worst: int  # more than the running unigram score can grow by one id
    ranks: np.ndarray  # int32[id]: the lowest merges first
    splits: np.ndarray  # int32[id]: see `Pieces`
    byte_ids: np.ndarray  # int32[byte]
    byte_pairs: np.ndarray  # uint8[first | second << 8]: see `cuts`
    joined: np.ndarray  # uint8[hash of two characters]: 1 if they may be neighbours in a piece
    classes: np.ndarray  # uint8[code point]
    byte_level: bool
    prefix: int  # 1 if a space goes before every text
    # Numba renews cached code only if the entry's own file, or an argument's type, has changed.
    # This array's type is named after the hash of all the files here.
    version: np.ndarray


@inlined
def character_bytes(lead: int) -> int:
    return 1 + (lead >= 0xC0) + (lead >= 0xE0) + (lead >= 0xF0)


@inlined
def _home_slot(tables: Tables, key: int) -> int:
    return key * MIX >> 36 & tables.root - 1


@inlined
def send_for_nodes(tables: Tables, text: Pointer, start: int, size: int) -> None:
    """Fetch the first nodes of the walks from each place all at once, guessing no collisions."""
    for place in range(start, start + min(size, 32)):
        node = tables.root
        for at in range(place, place + 5):
            node = _home_slot(tables, node << 8 | text[at])
            prefetch(tables.trie, 2 * node)


@inlined
def child_slot(tables: Tables, node: int, byte: int) -> int:
    """The slot that holds that child of `node`, or the free one where it would go."""
    key = node << 8 | byte
    slot = _home_slot(tables, key)
    while tables.trie[2 * slot] != key and tables.trie[2 * slot] != -1:
        slot = slot + 1 & tables.root - 1
    return slot


@inlined
def walk(tables: Tables, node: int, text: Pointer, start: int, stop: int) -> int:
    """The node that these bytes lead to from `node`; -1 if no piece goes that way."""
    while start < stop and node >= 0:
        node = child_slot(tables, node, text[start])
        if tables.trie[2 * node] == -1:
            return -1
        start += 1
    return node


@inlined
def piece_at(tables: Tables, node: int) -> int:
    """The id of the piece that ends at `node`, or -1."""
    return wide(tables.trie[2 * node + 1]) if node >= 0 else -1
