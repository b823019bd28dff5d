"""One chunk by BPE: merge the best pair, leftmost first, until none is left.

`symbols` holds the chunk's ids from place 1 on, with `_EDGE` before and after them. A symbol that
has grown over several places keeps its id in the first, and minus its length in the second and in
the last. `ranks` holds the rank of each symbol's merge with the next. `tree` is a tournament among
the best merges of each `_GROUP` places, so a huge chunk takes n log n steps and 9 bytes a byte.
"""

import sys
from typing import NamedTuple

import numpy as np

from lmprep.prep.compiling import called, inlined, unsigned, wide
from lmprep.tokenize.compiled.batch import Work
from lmprep.tokenize.compiled.machine import kernel, mixed, store
from lmprep.tokenize.compiled.pieces import Bpe, Pieces, Spellings
from lmprep.tokenize.compiled.trie import piece_at, root, trie_of, walk
from lmprep.tokenize.compiled.utf8 import character_bytes, code_point
from lmprep.tokenize.compiled.whole_pieces import WholePieces, make_whole_pieces, whole_piece

_GROUP = 32
_EDGE = 2**31 - 1
_NO_RANK = (1 << 26) - 1
_FREE = -1  # as a key; as a value it has `_NO_RANK`


class Merges(NamedTuple):
    table: np.ndarray  # int64 hash table: a key of two ids, then rank << 32 | the joined id
    filter: np.ndarray  # uint8: by a key's hash, a bit that is clear for most pairs with no merge


class BpeTables(NamedTuple):
    merges: Merges
    characters: np.ndarray  # int32[code point]: its id + 1, or 0; empty if merging starts at bytes
    byte_ids: np.ndarray  # int32[byte]
    added: np.ndarray  # the trie of the added tokens
    whole: WholePieces  # the pieces that are taken without merging
    id_bytes: int


def make_bpe_tables(pieces: Pieces, model: Bpe, id_bytes: int) -> BpeTables:
    slots = 1 << (2 * model.merges.shape[1]).bit_length()
    merges = Merges(np.full(2 * slots + 2, _FREE, np.int64), np.zeros(slots, np.uint8))
    _add_merges(merges, np.ascontiguousarray(model.merges, np.int32))
    characters = np.zeros(0 if model.characters is None else sys.maxunicode + 1, np.int32)
    for character, number in (model.characters or {}).items():
        characters[ord(character)] = number + 1
    return BpeTables(
        merges=merges,
        characters=characters,
        byte_ids=pieces.byte_ids,
        added=trie_of({token: n for group in pieces.added for token, n in group.items()}),
        whole=make_whole_pieces(pieces.spellings if model.whole_chunks else Spellings.of([])),
        id_bytes=id_bytes,
    )


@kernel
def _add_merges(merges: Merges, listed: np.ndarray) -> None:
    for number in range(listed.shape[1]):
        key = wide(listed[0, number]) << 32 | listed[1, number]
        home, bit = _hash(merges, key)
        merges.filter[home] |= 1 << bit
        slot = _find(merges, key, 2 * home)
        merges.table[slot] = key
        merges.table[slot + 1] = wide(listed[3, number]) << 32 | listed[2, number]


@inlined
def _hash(merges: Merges, key: int) -> tuple[int, int]:
    return mixed(key) >> 38 & len(merges.filter) - 1, mixed(key) >> 35 & 7


@inlined
def _first_slot(merges: Merges, key: int) -> int:
    """For most pairs with no merge it is a spare slot, which stays in the CPU's cache."""
    home, bit = _hash(merges, key)
    absent = (wide(merges.filter[unsigned(home)]) >> bit & 1) - 1
    return 2 * (home & ~absent | len(merges.filter) & absent)


@inlined
def _find(merges: Merges, key: int, slot: int) -> int:
    """From `slot` on, the one that holds the key, or the free one where it would go."""
    while min(
        unsigned(merges.table[unsigned(slot)] ^ key), unsigned(~merges.table[unsigned(slot)])
    ):
        slot = slot + 2 & 2 * len(merges.filter) - 1
    return slot


@inlined
def _merge_of(merges: Merges, symbols: np.ndarray, left: int, right: int) -> int:
    key = wide(symbols[unsigned(left)]) << 32 | symbols[unsigned(right)]
    return wide(merges.table[unsigned(_find(merges, key, _first_slot(merges, key)) + 1)])


@inlined
def _offer(merges: Merges, work: Work, left: int, right: int) -> None:
    """The place goes in the low bits, so that a group's least number names its best merge."""
    rank = _merge_of(merges, work.symbols, left, right) >> 32 & _NO_RANK
    work.ranks[unsigned(left)] = rank * _GROUP | left & _GROUP - 1


@inlined
def _after(symbols: np.ndarray, place: int) -> int:
    return place + max(1, -wide(symbols[unsigned(place + 1)]))


@inlined
def _enter(work: Work, end: int, group: int) -> None:
    """Carry a group's best merge up the tree, as rank << 32 | place."""
    first, least = group * _GROUP, np.int32(_EDGE)
    for place in range(first, min(first + _GROUP, end)):
        least = min(least, work.ranks[unsigned(place)])
    merge, index = wide(least) >> 5 << 32 | first | least & _GROUP - 1, (end >> 5) + 1 + group
    work.tree[unsigned(index)] = merge
    while index > 1:
        merge, index = min(merge, work.tree[unsigned(index ^ 1)]), index >> 1
        work.tree[unsigned(index)] = merge


@inlined
def _first_symbols(tables: BpeTables, work: Work, start: int, stop: int) -> int:
    """Fill `symbols` with the ids of characters or else of bytes; return the last edge's place."""
    text, symbols, place = work.text, work.symbols, wide(1)
    while start < stop:
        byte = text[unsigned(start)]
        symbol, size = wide(tables.byte_ids[byte]), 1
        if len(tables.characters) and byte & 0xC0 != 0x80:
            known = tables.characters[unsigned(code_point(text, start))]
            symbol, size = (known - 1, character_bytes(byte)) if known else (symbol, size)
        symbols[unsigned(place)] = symbol
        start, place = start + size, place + (symbol >= 0)
    symbols[0] = symbols[place] = _EDGE
    return place


@inlined
def _merge_all(merges: Merges, work: Work, end: int) -> None:
    symbols, groups = work.symbols, (end >> 5) + 1
    work.ranks[0] = work.ranks[end - 1] = _EDGE
    for place in range(1, end - 1):
        _offer(merges, work, place, place + 1)
    for group in range(groups):
        work.tree[group] = work.tree[groups + group] = _NO_RANK << 32
    for group in range(groups):
        _enter(work, end, group)
    while work.tree[1] < _NO_RANK << 32:
        place = work.tree[1] & 0xFFFFFFFF
        gone = _after(symbols, place)
        before, after = place - max(1, -wide(symbols[unsigned(place - 1)])), _after(symbols, gone)
        symbols[unsigned(place)] = _merge_of(merges, symbols, place, gone) & 0xFFFFFFFF
        symbols[unsigned(place + 1)] = symbols[unsigned(after - 1)] = place - after
        work.ranks[unsigned(gone)] = _EDGE
        _offer(merges, work, before, place)
        _offer(merges, work, place, after)
        for group in range(before >> 5, (gone >> 5) + 1):
            _enter(work, end, group)


@called
def merge_chunk(tables: BpeTables, work: Work, start: int, size: int, at: int) -> int:
    """Write the ids of `size` bytes of text from `at` on; return the next place."""
    node = walk(tables.added, root(tables.added), work.text, start, start + size)
    piece = piece_at(tables.added, node)
    if piece < 0:
        piece = whole_piece(tables.whole, work.text, start, size)
    if piece >= 0:
        store(work.ids, at, piece)
        return at + tables.id_bytes
    end, place = _first_symbols(tables, work, start, start + size), wide(1)
    _merge_all(tables.merges, work, end)
    while place < end:
        store(work.ids, at, wide(work.symbols[unsigned(place)]))
        at, place = at + tables.id_bytes, _after(work.symbols, place)
    return at
