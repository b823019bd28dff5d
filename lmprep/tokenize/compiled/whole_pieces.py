"""Find the piece that a whole chunk spells. A trie would wait for memory at every byte."""

from typing import NamedTuple

import numpy as np

from lmprep.prep.compiling import inlined, wide
from lmprep.tokenize.compiled.machine import hash_bytes, kernel, load_bytes
from lmprep.tokenize.compiled.pieces import Spellings


class WholePieces(NamedTuple):
    table: np.ndarray  # int32 hash table of ids; -1 is free
    data: np.ndarray  # those of `Spellings`, with spare bytes at the end
    bounds: np.ndarray


def make_whole_pieces(spellings: Spellings) -> WholePieces:
    table = np.full(1 << (3 * len(spellings.bounds)).bit_length(), -1, np.int32)
    data = np.frombuffer(bytearray(spellings.data + bytes(8)), np.uint8)
    _add_pieces(whole := WholePieces(table, data, spellings.bounds))
    return whole


@kernel
def _add_pieces(whole: WholePieces) -> None:
    for piece in range(len(whole.bounds) - 1):
        start, stop = whole.bounds[piece], whole.bounds[piece + 1]
        if stop > start:
            whole.table[_slot(whole, whole.data, start, stop - start)] = piece


@inlined
def _spells(whole: WholePieces, piece: int, text: np.ndarray, start: int, size: int) -> bool:
    first = whole.bounds[piece]
    if whole.bounds[piece + 1] - first != size:
        return False
    difference = 0
    for offset in range(0, size, 8):
        stored = load_bytes(whole.data, first + offset, size - offset)
        difference |= stored ^ load_bytes(text, start + offset, size - offset)
    return difference == 0


@inlined
def _slot(whole: WholePieces, text: np.ndarray, start: int, size: int) -> int:
    """The one that holds the piece with these bytes, or the free one where it would go."""
    slot = hash_bytes(text, start, size) >> 40 & len(whole.table) - 1
    while whole.table[slot] >= 0 and not _spells(whole, whole.table[slot], text, start, size):
        slot = slot + 1 & len(whole.table) - 1
    return slot


@inlined
def whole_piece(whole: WholePieces, text: np.ndarray, start: int, size: int) -> int:
    """Its id, or -1."""
    return wide(whole.table[_slot(whole, text, start, size)])
