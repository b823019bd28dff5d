"""The trie of a vocabulary's pieces."""

from lmprep.tokenize.compiled.kernels.machine import MIX, Pointer, inlined, prefetch, wide
from lmprep.tokenize.compiled.tables import Tables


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
